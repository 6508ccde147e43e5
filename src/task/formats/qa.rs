//! Reads rows that have an input and a target: classification, question answering, maths, multiple choice and code.
//!
//! The default columns cover the published layouts of the usual data sets.

use serde_json::Value;

use super::answer_key::AnswerKeyResolver;
use super::code::{self, CodeProblem};
use super::common::{SplitFile, candidate_columns, has_column, scalar_text};
use super::multiple_choice::{format_question, option_letter};
use super::user_prompt::UserPrompt;
use super::{json_targets, label_lists};
use crate::config::{TaskKind, TaskSettings};
use crate::data::{MESSAGE_COLUMNS, PackedRow, Row, Table};
use crate::task::example::Example;
use crate::task::splits::Split;
use crate::util::error::{Error, Result};
use crate::util::text::to_nfc;

/// The columns that are tried for the input, in order, when the config names none.
pub const INPUT_COLUMNS: &[&str] = &["text", "input", "question", "prompt", "sentence", "problem"];
/// The columns that are tried for the target, in order, when the config names none.
pub const TARGET_COLUMNS: &[&str] = &["label", "target", "answer", "output", "completion", "solution", "answers"];
const MULTIPLE_CHOICE_TARGET_COLUMNS: &[&str] = &["answerKey", "answer", "label", "target"];
const MULTI_LABEL_TARGET_COLUMNS: &[&str] = &["labels", "label", "tags", "intents", "target"];
const CODE_TARGET_COLUMNS: &[&str] = &["canonical_solution", "code", "solution"];

/// Returns the columns by which a file in this format is recognised.
pub(super) fn known_columns() -> Vec<&'static str> {
    [INPUT_COLUMNS, TARGET_COLUMNS].concat()
}

/// Returns the columns that are tried for the target of a task of this kind, in order.
pub fn target_names(kind: TaskKind) -> &'static [&'static str] {
    match kind {
        TaskKind::MultipleChoice => MULTIPLE_CHOICE_TARGET_COLUMNS,
        TaskKind::Code => CODE_TARGET_COLUMNS,
        TaskKind::MultiLabel => MULTI_LABEL_TARGET_COLUMNS,
        _ => TARGET_COLUMNS,
    }
}

/// Reads one example from each row. The columns that are found are written to `settings`.
pub(super) fn read(
    file: SplitFile,
    settings: &mut TaskSettings,
    prompt: &UserPrompt,
    answer_keys: &mut AnswerKeyResolver,
) -> Result<Vec<Example>> {
    let table = &file.table;
    if settings.input.is_none() && looks_like_conversations(table) {
        let help = "set `task.kind = \"chat\"`, or name the column of the input with `task.input`";
        return Err(Error::input(&table.rows[0].location, "the rows look like conversations", help));
    }
    let input_column =
        table.find_column(&candidate_columns(&settings.input, INPUT_COLUMNS), "`task.input`")?.to_owned();
    let allows_bare_prompts = file.allows_bare_prompts;
    let target_column = match find_target_column(table, settings) {
        // A column that the config names is a promise for the held-out rows.
        Err(_) if allows_bare_prompts && (settings.target.is_none() || file.split == Split::Train) => None,
        found => found?,
    };
    settings.input = Some(input_column.clone());
    settings.target = target_column.clone().or(settings.target.take());

    let kind = settings.kind;
    if kind == TaskKind::MultipleChoice
        && let Some(target_column) = &target_column
    {
        let conventions = answer_keys.conventions(&file, target_column, settings)?;
        let read_row = |row: &Row, packed| {
            let target = option_letter(conventions.correct_option(row, target_column)?);
            Ok(Some(Example::new(normalize(&format_question(row, &input_column)?), target, packed)))
        };
        return Ok(file.read_rows(read_row).examples);
    }
    // A template without `{input}` makes the whole input itself.
    let needs_input = prompt.input_template.as_ref().is_none_or(|template| template.has_input());
    let separator = match &target_column {
        Some(column) if kind == TaskKind::MultiLabel => label_lists::separator_in(table, column),
        _ => None,
    };
    let read_row = |row: &Row, packed| {
        let input = if needs_input { row.non_blank_text(&input_column)? } else { String::new() };
        let target_column = target_column.as_deref().filter(|column| !allows_bare_prompts || row.has_value(column));
        let target = match (kind, target_column) {
            (TaskKind::MultipleChoice, _) => {
                return Ok(Some(Example::new(assembled_input(row, kind, &input_column)?, String::new(), packed)));
            }
            (TaskKind::MultiLabel, Some(column)) => label_lists::read_target(row, column, separator)?,
            (TaskKind::Json, Some(column)) => json_targets::read_target(row, column)?,
            _ => return read_example(row, packed, kind, input, target_column).map(Some),
        };
        Ok(Some(Example::new(normalize(&input), target, packed)))
    };
    Ok(file.read_rows(read_row).examples)
}

/// Returns the problem in a row of a `multiple_choice` or a `code` task, with its options or its test.
pub fn assembled_input(row: &Row, kind: TaskKind, column: &str) -> Result<String> {
    if kind == TaskKind::MultipleChoice {
        return Ok(normalize(&format_question(row, column)?));
    }
    Ok(code::read_problem(row, row.non_blank_text(column)?, String::new())?.prompt)
}

fn looks_like_conversations(table: &Table) -> bool {
    !has_column(table, INPUT_COLUMNS) && has_column(table, &[&MESSAGE_COLUMNS[..], &["instruction"]].concat())
}

/// Returns whether every row needs a target. Tests or a user's program can grade a reply without one.
fn needs_target(kind: TaskKind) -> bool {
    !matches!(kind, TaskKind::Code | TaskKind::Command)
}

/// Returns the column of the target. It may be missing only if the task needs none and `settings` name none.
fn find_target_column(table: &Table, settings: &TaskSettings) -> Result<Option<String>> {
    match table.find_column(&candidate_columns(&settings.target, target_names(settings.kind)), "`task.target`") {
        Ok(column) => Ok(Some(column.to_owned())),
        Err(error) if needs_target(settings.kind) || settings.target.is_some() => Err(error),
        Err(_) => Ok(None),
    }
}

fn read_example(
    row: &Row,
    packed: PackedRow,
    kind: TaskKind,
    input: String,
    target_column: Option<&str>,
) -> Result<Example> {
    let mut targets = match target_column {
        Some(column) if needs_target(kind) => read_targets(row, column, kind)?,
        Some(column) => vec![row.text_or_json(column).unwrap_or_default()],
        None => vec![String::new()],
    };
    let target = targets.remove(0);
    if kind == TaskKind::Code {
        // Whitespace matters in code, so it is not normalised.
        let CodeProblem { prompt, solution } = code::read_problem(row, input, target)?;
        return Ok(Example::new(prompt, solution, packed));
    }
    let mut example = Example::new(normalize(&input), normalize(&target), packed);
    example.other_targets = targets.iter().map(|target| normalize(target)).collect();
    Ok(example)
}

/// Returns the right answers in a row's `column`, of which there is at least one.
fn read_targets(row: &Row, column: &str, kind: TaskKind) -> Result<Vec<String>> {
    let Some(value @ (Value::Array(_) | Value::Object(_))) = row.get(column) else {
        return Ok(vec![row.non_blank_text(column)?]);
    };
    let refuse = |problem: &str, help: &str| Err(Error::input(&row.location, format!("`{column}` {problem}"), help));
    match listed_answers(value) {
        Some(answers) if answers.is_empty() => refuse("lists no answer", "give it one, or remove the row"),
        Some(answers) if kind != TaskKind::Choice || answers.len() == 1 => Ok(answers),
        None if kind == TaskKind::Exact => Ok(vec![row.text_or_json(column)?]),
        _ => refuse(
            "holds a list or an object",
            "make it text or a number, or set `task.kind` to \"multi_label\" or \"json\"",
        ),
    }
}

/// Returns the distinct answers in a list, or in an object as SQuAD and TriviaQA write them. Returns `None` for any
/// other list or object.
pub fn listed_answers(value: &Value) -> Option<Vec<String>> {
    let items: Vec<&Value> = match value {
        Value::Array(items) => {
            items.iter().map(|item| if item.get("answer_start").is_some() { &item["text"] } else { item }).collect()
        }
        _ if value["aliases"].is_array() => {
            value.get("value").into_iter().chain(value["aliases"].as_array()?).collect()
        }
        _ => value["text"].as_array()?.iter().collect(),
    };
    let mut answers = indexmap::IndexSet::new();
    for item in items {
        answers.insert(scalar_text(item)?);
    }
    Some(answers.into_iter().filter(|answer| !answer.is_empty()).collect())
}

/// Trims a text and brings it to NFC, since stray spaces and the way an accent was typed mean nothing.
pub(in crate::task) fn normalize(text: &str) -> String {
    to_nfc(text.trim())
}
