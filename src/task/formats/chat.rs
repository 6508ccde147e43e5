//! Reads the examples of `chat` and `text` tasks. The layout of a file is recognised by its columns.

use std::sync::Arc;

use rayon::prelude::*;
use serde_json::Value;

use super::common::{SplitFile, candidate_columns, has_column};
use super::conversation::{TurnColumns, content_before, read_conversation};
use super::user_prompt::UserPrompt;
use crate::config::{TaskKind, TaskSettings};
use crate::data::{MESSAGE_COLUMNS, PackedRow, Row, Table};
use crate::task::example::Example;
use crate::util::error::Result;
use crate::util::monitor::Monitor;
use crate::util::text::to_nfc;

// These columns are tried in order when the config names none.
pub const PROMPT_COLUMNS: &[&str] = &["instruction", "prompt", "question", "query", "problem", "input", "user", "text"];
pub const REPLY_COLUMNS: &[&str] =
    &["completion", "response", "output", "answer", "reply", "assistant", "target", "solution", "summary", "label"];
const TEXT_COLUMNS: &[&str] = &["text", "content", "document"];

/// Returns the columns by which a file in this format is recognised.
pub fn known_columns() -> Vec<&'static str> {
    [&MESSAGE_COLUMNS[..], PROMPT_COLUMNS, REPLY_COLUMNS, TEXT_COLUMNS].concat()
}

/// Reads a file's examples. A `chat` task whose first file has nothing but text becomes a `text` task.
pub fn read(
    file: SplitFile,
    settings: &mut TaskSettings,
    prompt: &UserPrompt,
    monitor: &dyn Monitor,
) -> Result<Vec<Example>> {
    let has_chat_settings = settings.input.is_some() || settings.target.is_some() || settings.system.is_some();
    if file.is_first && !has_chat_settings && !file.allows_bare_prompts && has_only_text(&file.table) {
        settings.kind = TaskKind::Text;
        monitor.note("The rows have no replies, so they are learned as plain text; `task.input` and `task.target` name other columns");
    }
    warn_of_decomposed_accents(&file.table, monitor);
    if settings.kind == TaskKind::Text {
        read_documents(file, settings)
    } else {
        read_conversations(file, settings, prompt, monitor)
    }
}

/// Returns whether the table has a column of text, and none that is only used for messages, prompts or replies.
fn has_only_text(table: &Table) -> bool {
    let prompt_columns: Vec<&str> =
        PROMPT_COLUMNS.iter().copied().filter(|name| !TEXT_COLUMNS.contains(name)).collect();
    has_column(table, TEXT_COLUMNS)
        && !has_messages(table)
        && !has_column(table, REPLY_COLUMNS)
        && !has_column(table, &prompt_columns)
}

pub fn has_messages(table: &Table) -> bool {
    has_column(table, &MESSAGE_COLUMNS)
}

fn read_documents(file: SplitFile, settings: &TaskSettings) -> Result<Vec<Example>> {
    let column = file.table.find_column(&candidate_columns(&settings.input, TEXT_COLUMNS), "`task.input`")?;
    let is_blank = |row: &Row| row.text(column).is_ok_and(|text| text.trim().is_empty());
    // A text that was split at its lines has many blank rows, which are skipped. Only blank rows are an error.
    let skips_blank_rows = !file.table.rows.iter().all(|row| is_blank(&row.unpack()));
    let read_row = |row: &Row, packed| {
        if skips_blank_rows && is_blank(row) {
            return Ok(None);
        }
        Ok(Some(Example::new(row.non_blank_text(column)?, String::new(), packed)))
    };
    Ok(file.read_rows(read_row).examples)
}

fn read_conversations(
    file: SplitFile,
    settings: &TaskSettings,
    prompt: &UserPrompt,
    monitor: &dyn Monitor,
) -> Result<Vec<Example>> {
    let columns = TurnColumns {
        prompt: find_optional_column(&file.table, &settings.input, PROMPT_COLUMNS, "`task.input`")?,
        reply: find_optional_column(&file.table, &settings.target, REPLY_COLUMNS, "`task.target`")?,
        template: prompt.input_template.as_ref(),
        allows_bare_prompts: file.allows_bare_prompts,
    };
    let default_system: Option<Arc<str>> = settings.system.as_deref().map(Arc::from);
    let read_row = |row: &Row, packed| {
        let conversation = read_conversation(row, columns, settings)?;
        let Some(reply_index) = conversation.last_trained_reply() else {
            let input = content_before(&conversation, conversation.messages.len());
            let prompt =
                Example::new(input, String::new(), packed).with_conversation(conversation, default_system.as_ref());
            return Ok(columns.allows_bare_prompts.then_some(prompt));
        };
        let input = content_before(&conversation, reply_index);
        let target = conversation.messages[reply_index].content_with_tool_calls().trim().to_owned();
        Ok(Some(Example::new(input, target, packed).with_conversation(conversation, default_system.as_ref())))
    };
    file.read_rows(read_row).report_rows_without_reply(monitor)
}

/// Returns the `configured` column, which must exist, or else the first of the `defaults` that the table has.
pub fn find_optional_column<'a>(
    table: &Table,
    configured: &'a Option<String>,
    defaults: &[&'a str],
    config_key: &str,
) -> Result<Option<&'a str>> {
    match configured {
        Some(name) => Ok(Some(table.find_column(&[name], config_key)?)),
        None => Ok(table.first_column(defaults)),
    }
}

/// Warns of text that is not in NFC. It is not normalised, so that it reaches the model as it does through other tools.
pub fn warn_of_decomposed_accents(table: &Table, monitor: &dyn Monitor) {
    let is_decomposed =
        |row: &&PackedRow| !row.json().is_ascii() && row.unpack().fields().values().any(has_decomposed_accents);
    if let Some(row) = table.rows.par_iter().find_first(is_decomposed) {
        monitor.warning(&format!(
            "{}: accents are stored apart from their letters, which gives other tokens than typing does; \
             convert the file to Unicode NFC unless that is meant",
            row.location
        ));
    }
}

fn has_decomposed_accents(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.is_ascii() && to_nfc(text).chars().count() < text.chars().count(),
        Value::Array(items) => items.iter().any(has_decomposed_accents),
        Value::Object(fields) => fields.values().any(has_decomposed_accents),
        _ => false,
    }
}
