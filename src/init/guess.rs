//! Guessing what kind of task a file's rows are for, from the names and the values of their columns.

use super::profile::{ColumnProfile, MAX_SHORT_CHARS};
use crate::data::{MESSAGE_COLUMNS, Table};
use crate::task::{INPUT_COLUMNS, TARGET_COLUMNS};
use crate::util::error::{Error, Result, did_you_mean};

/// The names of columns of numbers that are always ratings.
const REWARD_COLUMNS: &[&str] = &["reward", "rewards"];
/// The names of columns of numbers that are ratings of replies, or else labels of texts.
const RATING_COLUMNS: &[&str] = &["rating", "score", "return", "stars"];
const REPLY_COLUMNS: &[&str] = &["completion", "response", "output", "reply", "generation", "dialogue"];
/// A rating of a plain text with more distinct values than this is no label.
const MAX_RATING_LABELS: usize = 11;

#[derive(Clone, Copy)]
pub enum GuessedTask {
    Choice {
        num_labels: usize,
    },
    Exact,
    Number,
    Math,
    MultipleChoice,
    Code,
    Chat,
    Text,
    /// Logged outputs with ratings, for ILQL.
    Rated,
}

impl GuessedTask {
    /// Returns the value of `task.kind`.
    pub fn kind_name(self) -> &'static str {
        match self {
            Self::Choice { .. } => "choice",
            Self::Exact => "exact",
            Self::Number => "number",
            Self::Math => "math",
            Self::MultipleChoice => "multiple_choice",
            Self::Code => "code",
            Self::Chat => "chat",
            Self::Text | Self::Rated => "text",
        }
    }

    /// Returns the words that complete "600 rows of".
    pub fn describe(self) -> String {
        match self {
            Self::Choice { num_labels } => format!("a choice among {num_labels} labels"),
            Self::Exact => "short answers that must match".into(),
            Self::Number => "problems whose answer is a number".into(),
            Self::Math => "problems whose answer is a formula".into(),
            Self::MultipleChoice => "questions with options".into(),
            Self::Code => "exercises in Python with their tests".into(),
            Self::Chat => "replies to imitate".into(),
            Self::Text => "text to imitate".into(),
            Self::Rated => "logged outputs with their ratings".into(),
        }
    }
}

/// The columns to name in the config. Those that are `None` are found by the task itself.
#[derive(Default)]
pub struct Columns {
    pub input: Option<String>,
    pub target: Option<String>,
    pub reward: Option<String>,
}

pub struct Guess {
    pub task: GuessedTask,
    pub columns: Columns,
}

/// Guesses the task of `table`, and its columns. `given` are the columns that the user has named.
pub fn guess_task(table: &Table, given: Columns) -> Result<Guess> {
    let profile = TableProfile::new(table);
    let first_row = &table.rows[0];
    let input_holds_turns =
        given.input.as_ref().is_some_and(|name| first_row.get(name).is_some_and(|value| value.is_array()));
    let input = if input_holds_turns { None } else { profile.find_given(given.input.as_deref(), "--input")? };
    let target = profile.find_given(given.target.as_deref(), "--target")?;

    // First come the formats that are known by their columns.
    if let Some(rating) = profile.find_rating(target) {
        let columns = Columns { reward: Some(rating.name.to_owned()), ..given };
        return Ok(Guess { task: GuessedTask::Rated, columns });
    }
    if profile.has_any(&["test_list", "entry_point"]) {
        return Ok(Guess { task: GuessedTask::Code, columns: given });
    }
    let has_nested_choices = first_row.get("question").is_some_and(|question| question["choices"].is_array());
    if profile.has_any(&["choices", "options"]) || has_nested_choices {
        return Ok(Guess { task: GuessedTask::MultipleChoice, columns: given });
    }
    let has_conversations = input_holds_turns || profile.has_any(&MESSAGE_COLUMNS) || profile.has_any(&["instruction"]);
    if has_conversations && input.is_none() && target.is_none() {
        return Ok(Guess { task: GuessedTask::Chat, columns: given });
    }

    // Any other table has an input and perhaps a target, which are found by their names or else by their values.
    let target = target.or_else(|| profile.find_target_by_name(input));
    let Some(input) = input.or_else(|| profile.find_input(target)) else {
        let problem = "no column looks like a text for the model to read";
        return Err(Error::input(&first_row.location, problem, "name one with --input"));
    };
    let target = target.or_else(|| profile.find_target_by_values(input));
    let task = target.map_or(GuessedTask::Text, |target| task_for_target(input, target));
    let target = target.map(|target| target.name.to_owned());
    Ok(Guess { task, columns: Columns { input: Some(input.name.to_owned()), target, reward: None } })
}

fn task_for_target(input: &ColumnProfile, target: &ColumnProfile) -> GuessedTask {
    // GSM8K puts its result after `####`, and MATH in `\boxed`.
    if target.mostly(|value| value.contains("####")) {
        return GuessedTask::Number;
    }
    if target.mostly(|value| value.contains("\\boxed")) || input.is_named("problem") {
        return GuessedTask::Math;
    }
    let is_numeric_answer = target.is_numeric() && target.is_named("answer");
    if target.holds_labels() && !is_numeric_answer {
        GuessedTask::Choice { num_labels: target.num_distinct }
    } else if target.is_numeric() {
        GuessedTask::Number
    } else if target.is_short() && target.mean_bytes() < MAX_SHORT_CHARS / 3 {
        GuessedTask::Exact
    } else {
        GuessedTask::Chat
    }
}

/// A table with the profiles of its columns of plain values.
struct TableProfile<'a> {
    table: &'a Table,
    columns: Vec<ColumnProfile<'a>>,
}

impl<'a> TableProfile<'a> {
    fn new(table: &'a Table) -> Self {
        let names = table.rows[0].fields().keys();
        Self { table, columns: names.filter_map(|name| ColumnProfile::new(name, &table.rows)).collect() }
    }

    /// Returns whether the table has a column with one of `names`, whatever its values.
    fn has_any(&self, names: &[&str]) -> bool {
        self.table.find_column(names, "").is_ok()
    }

    /// Returns the column of plain values that has the earliest of `names`.
    fn find(&self, names: &[&str]) -> Option<&ColumnProfile<'a>> {
        names.iter().find_map(|name| self.columns.iter().find(|column| column.is_named(name)))
    }

    /// Returns the column that the user has named with `flag`, if they have.
    fn find_given(&self, name: Option<&str>, flag: &str) -> Result<Option<&ColumnProfile<'a>>> {
        let Some(name) = name else { return Ok(None) };
        if let Some(column) = self.find(&[name]) {
            return Ok(Some(column));
        }
        let names: Vec<&str> = self.columns.iter().map(|column| column.name).collect();
        Err(Error::input(flag, format!("most rows have no text in a column `{name}`"), did_you_mean(name, &names)))
    }

    /// Returns the column that rates the rows' replies, unless its numbers are rather labels, or the user's `target`
    /// is.
    fn find_rating(&self, target: Option<&ColumnProfile>) -> Option<&ColumnProfile<'a>> {
        let rating = self.find(REWARD_COLUMNS).or_else(|| self.find(RATING_COLUMNS))?;
        if !rating.is_numeric() || is_same(rating, target) || target.is_some_and(ColumnProfile::holds_labels) {
            return None;
        }
        let has_replies = self.has_any(REPLY_COLUMNS) || self.has_any(&MESSAGE_COLUMNS);
        let is_no_label = rating.num_distinct > MAX_RATING_LABELS || has_replies || self.has_any(REWARD_COLUMNS);
        is_no_label.then_some(rating)
    }

    fn find_target_by_name(&self, input: Option<&ColumnProfile>) -> Option<&ColumnProfile<'a>> {
        self.find(TARGET_COLUMNS).or_else(|| self.find(REPLY_COLUMNS)).filter(|column| !is_same(column, input))
    }

    /// Returns the column with the name of an input, or else the first that holds sentences, or else the longest text.
    fn find_input(&self, target: Option<&ColumnProfile>) -> Option<&ColumnProfile<'a>> {
        if let Some(column) = self.find(INPUT_COLUMNS)
            && !is_same(column, target)
        {
            return Some(column);
        }
        let mut texts = self.candidates(target);
        texts.retain(|column| !column.is_numeric() && !column.holds_labels());
        let with_sentences = texts.iter().find(|column| column.mostly(|value| value.contains(' ')));
        with_sentences.or_else(|| texts.iter().max_by_key(|column| column.mean_bytes())).copied()
    }

    /// Returns the last column of labels, or else the last column if its values differ.
    fn find_target_by_values(&self, input: &ColumnProfile) -> Option<&ColumnProfile<'a>> {
        let candidates = self.candidates(Some(input));
        let with_labels = candidates.iter().rfind(|column| column.holds_labels());
        with_labels.or(candidates.last().filter(|column| column.num_distinct > 1)).copied()
    }

    /// Returns the columns that are neither `taken` nor identifiers.
    fn candidates(&self, taken: Option<&ColumnProfile>) -> Vec<&ColumnProfile<'a>> {
        self.columns.iter().filter(|column| !column.is_identifier() && !is_same(column, taken)).collect()
    }
}

fn is_same(column: &ColumnProfile, other: Option<&ColumnProfile>) -> bool {
    other.is_some_and(|other| other.name == column.name)
}
