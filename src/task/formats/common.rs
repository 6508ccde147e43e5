//! What the readers of all formats share.

use serde_json::Value;

use crate::data::{Row, Table};
use crate::task::splits::Split;
use crate::util::error::excerpt;

/// The rows of one of a task's files.
pub struct SplitFile {
    pub table: Table,
    pub split: Split,
    /// Whether it is the first file that is read. Only that one may change the kind of the task.
    pub is_first: bool,
}

/// Returns the column names to try: the one that the config names, or else the `defaults`.
pub fn candidate_columns<'a>(configured: &'a Option<String>, defaults: &[&'a str]) -> Vec<&'a str> {
    match configured {
        Some(name) => vec![name],
        None => defaults.to_vec(),
    }
}

/// Returns whether `table` has a column with one of these names.
pub fn has_column(table: &Table, names: &[&str]) -> bool {
    table.find_column(names, "").is_ok()
}

/// Returns a string, a number or a boolean as trimmed text, and `None` for any other value.
pub fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Returns the names of a row's columns, as an error message lists them.
pub fn list_columns(row: &Row) -> String {
    row.fields().keys().map(|name| excerpt(name)).collect::<Vec<_>>().join(", ")
}
