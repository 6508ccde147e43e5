//! What `init` has made of a table: the kind of task, and the use of each column.

use serde::Serialize;

use crate::config::TaskKind;

/// A task, with the columns that the config names.
pub struct Setup {
    pub kind: TaskKind,
    pub inputs: Vec<String>,
    pub target: Option<String>,
    /// The column of ratings, which makes the method ILQL.
    pub reward: Option<String>,
    /// Why the target was chosen over other columns, if its values decided that.
    pub target_reason: Option<String>,
    /// Whether the task's reader joins the inputs by itself, so that they need no `task.prompt`.
    pub reader_joins_inputs: bool,
}

impl Setup {
    pub fn new(kind: TaskKind, inputs: Vec<String>, target: Option<String>) -> Self {
        Self { kind, inputs, target, reward: None, target_reason: None, reader_joins_inputs: false }
    }

    /// Returns the inputs, the target and the reward.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().chain(&self.target).chain(&self.reward).map(String::as_str)
    }

    /// Returns the words that complete "600 rows of".
    pub fn describe(&self, num_labels: usize) -> String {
        match self.kind {
            _ if self.reward.is_some() => "logged outputs with their ratings".into(),
            TaskKind::Choice => format!("a choice among {num_labels} labels"),
            TaskKind::MultiLabel => format!("any number of {num_labels} labels"),
            TaskKind::Json => "fields to fill in as JSON".into(),
            TaskKind::Exact => "short answers that must match".into(),
            TaskKind::Number => "problems whose answer is a number".into(),
            TaskKind::Math => "problems whose answer is a formula".into(),
            TaskKind::MultipleChoice => "questions with options".into(),
            TaskKind::Code => "exercises in Python with their tests".into(),
            TaskKind::Command => "prompts for a grader".into(),
            TaskKind::Chat => "replies to imitate".into(),
            TaskKind::Preference => "a chosen and a rejected reply".into(),
            TaskKind::Text => "text to imitate".into(),
        }
    }
}

/// What becomes of one column.
#[derive(Debug, Serialize)]
pub struct ColumnUse {
    pub column: String,
    /// One of `input`, `target`, `reward`, `also read` and `left out`.
    pub role: &'static str,
    /// What the column holds, or why it is left out.
    pub reason: String,
}
