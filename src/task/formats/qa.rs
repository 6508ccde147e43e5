//! Reads rows that have an input and a target: classification, question answering, maths, multiple choice and code.
//!
//! The default columns cover the published layouts of the usual data sets.

use super::answer_key::AnswerKeyResolver;
use super::code::{self, CodeProblem};
use super::common::{candidate_columns, has_column};
use super::multiple_choice::{format_question, option_letter};
use crate::config::{TaskKind, TaskSettings};
use crate::data::{MESSAGE_COLUMNS, Row, Table};
use crate::task::example::Example;
use crate::util::error::{Error, Result};
use crate::util::text::to_nfc;

/// The columns that are tried for the input, in order, when the config names none.
pub const INPUT_COLUMNS: &[&str] = &["text", "input", "question", "prompt", "sentence", "problem"];
/// The columns that are tried for the target, in order, when the config names none.
pub const TARGET_COLUMNS: &[&str] = &["label", "target", "answer", "output", "completion", "solution"];
const MULTIPLE_CHOICE_TARGET_COLUMNS: &[&str] = &["answerKey", "answer", "label", "target"];
const CODE_TARGET_COLUMNS: &[&str] = &["canonical_solution", "code", "solution"];

/// Returns the columns by which a file in this format is recognised.
pub(super) fn known_columns() -> Vec<&'static str> {
    [INPUT_COLUMNS, TARGET_COLUMNS].concat()
}

/// Reads one example from each row. The columns that are found are written to `settings`.
pub(super) fn read(
    table: Table,
    settings: &mut TaskSettings,
    answer_keys: &mut AnswerKeyResolver,
) -> Result<Vec<Example>> {
    if settings.input.is_none() && looks_like_conversations(&table) {
        let help = "set `task.kind = \"chat\"`, or name the column of the input with `task.input`";
        return Err(Error::input(&table.rows[0].location, "the rows look like conversations", help));
    }
    let input_column =
        table.find_column(&candidate_columns(&settings.input, INPUT_COLUMNS), "`task.input`")?.to_owned();
    let target_column = find_target_column(&table, settings)?;
    settings.input = Some(input_column.clone());
    settings.target.clone_from(&target_column);

    if settings.kind == TaskKind::MultipleChoice
        && let Some(target_column) = &target_column
    {
        let correct_options = answer_keys.correct_options(&table, target_column, settings)?;
        let read_row = |(row, correct_option): (Row, usize)| {
            Ok(normalized_example(&format_question(&row, &input_column)?, &option_letter(correct_option), row))
        };
        return table.rows.into_iter().zip(correct_options).map(read_row).collect();
    }
    table.rows.into_iter().map(|row| read_row(row, settings.kind, &input_column, target_column.as_deref())).collect()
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
    let defaults = match settings.kind {
        TaskKind::MultipleChoice => MULTIPLE_CHOICE_TARGET_COLUMNS,
        TaskKind::Code => CODE_TARGET_COLUMNS,
        _ => TARGET_COLUMNS,
    };
    match table.find_column(&candidate_columns(&settings.target, defaults), "`task.target`") {
        Ok(column) => Ok(Some(column.to_owned())),
        Err(error) if needs_target(settings.kind) || settings.target.is_some() => Err(error),
        Err(_) => Ok(None),
    }
}

fn read_row(row: Row, kind: TaskKind, input_column: &str, target_column: Option<&str>) -> Result<Example> {
    let input = row.non_blank_text(input_column)?;
    let target = match target_column {
        Some(column) if needs_target(kind) => row.non_blank_text(column)?,
        Some(column) => row.text(column).unwrap_or_default(),
        None => String::new(),
    };
    if kind == TaskKind::Code {
        // Whitespace matters in code, so it is not normalised.
        let CodeProblem { prompt, solution } = code::read_problem(&row, input, target)?;
        return Ok(Example::new(prompt, solution, row));
    }
    Ok(normalized_example(&input, &target, row))
}

/// Trims the texts and brings them to NFC, since stray spaces and the way an accent was typed mean nothing.
fn normalized_example(input: &str, target: &str, row: Row) -> Example {
    Example::new(to_nfc(input.trim()), to_nfc(target.trim()), row)
}
