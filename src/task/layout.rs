//! How each kind of task reads an example from a row, the published layouts of the usual data sets among them.

mod choices;

use serde_json::Value;

pub use choices::options;

use super::graders::letter;
use super::{rated, talk};
use crate::config::{TaskKind, TaskSettings};
use crate::data::{Conversation, MESSAGE_COLUMNS, Row, Table};
use crate::util::error::{Error, Result};
use crate::util::text::to_nfc;

/// The columns that are tried, in order, when the config names none.
pub const INPUT_COLUMNS: &[&str] = &["text", "input", "question", "prompt", "sentence", "problem"];
pub const TARGET_COLUMNS: &[&str] = &["label", "target", "answer", "output", "completion", "solution"];

#[derive(Debug, Clone)]
pub struct Example {
    /// Of a conversation, the turn that its last reply answers.
    pub input: String,
    /// Empty where the task needs none and the row has none.
    pub target: String,
    pub conversation: Option<Box<Conversation>>,
    /// Of a logged reply.
    pub rating: Option<f64>,
    pub row: Row,
}

impl Example {
    /// All that the model is given before its reply. Examples that share it are the same question. Logs have many
    /// replies to one prompt, so there the reply counts too.
    pub fn question(&self) -> String {
        let Some(talk) = &self.conversation else { return self.input.trim().to_owned() };
        let turns = &talk.messages
            [..talk.last_trained_reply().filter(|_| self.rating.is_none()).unwrap_or(talk.messages.len())];
        Vec::from_iter(turns.iter().map(|turn| turn.content.trim())).join("\0")
    }

    /// The user's first turn. Branches of one conversation share it.
    pub fn first_user_turn(&self) -> String {
        let first = self.conversation.iter().flat_map(|talk| &talk.messages).find(|turn| turn.role == "user");
        first.map_or(&self.input, |turn| &turn.content).trim().to_owned()
    }
}

/// The columns that may be read.
pub fn columns(settings: &TaskSettings, is_rated: bool) -> Vec<&str> {
    let usual = match settings.kind.has_inputs() {
        true => [INPUT_COLUMNS, TARGET_COLUMNS].concat(),
        false if is_rated => rated::columns(),
        false => talk::columns(),
    };
    [&settings.input, &settings.target, &settings.reward]
        .into_iter()
        .flatten()
        .map(String::as_str)
        .chain(usual)
        .collect()
}

/// The columns that were found are written to `settings`.
pub fn read(table: Table, settings: &mut TaskSettings) -> Result<Vec<Example>> {
    if settings.input.is_none()
        && table.find_column(INPUT_COLUMNS, "").is_err()
        && table.find_column(&[&MESSAGE_COLUMNS[..], &["instruction"]].concat(), "").is_ok()
    {
        let remedy = "set `task.kind = \"chat\"`, or name the column of the input with `task.input`";
        return Err(Error::input(&table.rows[0].location, "the rows look like conversations", remedy));
    }
    let needs_target = !matches!(settings.kind, TaskKind::Code | TaskKind::Command);
    let targets = match settings.kind {
        TaskKind::MultipleChoice => &["answerKey", "answer", "label", "target"],
        TaskKind::Code => &["canonical_solution", "code", "solution"][..],
        _ => TARGET_COLUMNS,
    };
    let column = |name: &mut Option<String>, usual: &[&str], key| {
        let found =
            table.find_column(&name.as_deref().map_or_else(|| usual.to_vec(), |name| vec![name]), key)?.to_owned();
        Ok(name.insert(found).clone())
    };
    let input = column(&mut settings.input, INPUT_COLUMNS, "`task.input`")?;
    let is_required = needs_target || settings.target.is_some();
    let target: Option<String> = match column(&mut settings.target, targets, "`task.target`") {
        Err(error) if is_required => return Err(error),
        found => found.ok(),
    };
    let right_options = match (settings.kind, &target) {
        (TaskKind::MultipleChoice, Some(target)) => choices::right_options(&table, target, settings)?,
        _ => Vec::new(),
    };
    let example = |(index, row): (usize, Row)| {
        let (input, target) = match (settings.kind, &target) {
            (TaskKind::MultipleChoice, _) => (choices::question(&row, &input)?, letter::at(right_options[index])),
            (TaskKind::Code, _) => exercise(&row, &input, target.as_deref())?,
            (_, Some(target)) if needs_target => (row.non_blank_text(&input)?, row.non_blank_text(target)?),
            (_, target) => (row.non_blank_text(&input)?, optional(&row, target.as_deref())),
        };
        // Stray spaces and the way an accent was typed mean nothing, except in code.
        let [input, target] =
            [input, target].map(|text| if settings.kind == TaskKind::Code { text } else { to_nfc(text.trim()) });
        Ok(Example { input, target, conversation: None, rating: None, row })
    };
    table.rows.into_iter().enumerate().map(example).collect()
}

fn optional(row: &Row, column: Option<&str>) -> String {
    column.and_then(|column| row.text(column).ok()).unwrap_or_default()
}

fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// What surrounds a reply to make a program that fails unless the reply is right.
pub struct Scaffold {
    /// A function's head and docstring. A reply may be its body, or define it anew.
    pub stub: String,
    pub tests: String,
}

/// From HumanEval's `test` and `entry_point`, or MBPP's `test_list`.
pub fn scaffold(row: &Row, input: &str) -> Result<Scaffold> {
    if row.get("entry_point").is_some() && row.get("test_list").is_none() {
        let tests = format!("{}\ncheck({})", row.non_blank_text("test")?, row.non_blank_text("entry_point")?);
        return Ok(Scaffold { stub: format!("{}\n", input.trim_end()), tests });
    }
    let tests = lines(row, "test_list");
    if tests.iter().all(|test| test.is_empty()) {
        let remedy = "give it a list of assertions in `test_list`, or `test` and `entry_point` as HumanEval does";
        return Err(Error::input(&row.location, "the row has no tests", remedy));
    }
    let tests = [lines(row, "test_imports"), lines(row, "test_setup_code"), tests].concat().join("\n");
    Ok(Scaffold { stub: String::new(), tests })
}

/// A column that holds code, as one text or a list of them.
fn lines(row: &Row, column: &str) -> Vec<String> {
    match row.get(column) {
        Some(Value::Array(items)) => items.iter().filter_map(as_text).collect(),
        other => other.and_then(as_text).into_iter().collect(),
    }
}

/// The task as the model sees it, and the whole reference solution if there is one.
fn exercise(row: &Row, input: &str, target: Option<&str>) -> Result<(String, String)> {
    let (input, solution) = (row.non_blank_text(input)?, optional(row, target));
    let Scaffold { stub, .. } = scaffold(row, &input)?;
    Ok(match lines(row, "test_list").first() {
        // Only a test tells the function's name.
        Some(test) => (format!("{input}\nYour code should pass this test:\n{test}"), solution),
        None if solution.is_empty() => (input, solution),
        None => (input, stub + &solution),
    })
}
