//! What the readers of all formats share.

use rayon::prelude::*;
use serde_json::Value;

use crate::data::{BadRows, PackedRow, Row, RowLocation, Table};
use crate::task::example::Example;
use crate::task::splits::Split;
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;

/// How many rows are read in parallel before their examples are gathered.
const ROWS_PER_BLOCK: usize = 8192;

/// The rows of one of a task's splits.
pub struct SplitFile<'a> {
    pub table: Table,
    pub split: Split,
    /// Whether it is the first file that is read. Only that one may change the kind of the task.
    pub is_first: bool,
    /// Whether a row may be a prompt alone, as in a distillation.
    pub allows_bare_prompts: bool,
    pub bad_rows: &'a mut BadRows,
}

/// The examples of a file.
pub struct FileExamples {
    pub examples: Vec<Example>,
    /// The rows that are not bad, but have nothing to learn from.
    skipped: Vec<RowLocation>,
}

impl SplitFile<'_> {
    /// Makes an example of each row with `read`, which gets the row in both forms, and may skip it.
    pub fn read_rows(self, read: impl Fn(&Row, PackedRow) -> Result<Option<Example>> + Sync) -> FileExamples {
        let mut examples = Vec::with_capacity(self.table.rows.len());
        let mut skipped = Vec::new();
        let mut rows = self.table.rows.into_iter();
        while rows.len() > 0 {
            let block: Vec<PackedRow> = rows.by_ref().take(ROWS_PER_BLOCK).collect();
            let read_row = |packed: PackedRow| {
                let row = packed.unpack();
                let result = read(&row, packed);
                (row.location, result)
            };
            for (location, result) in block.into_par_iter().map(read_row).collect::<Vec<_>>() {
                match result {
                    Ok(Some(example)) => examples.push(example),
                    Ok(None) => skipped.push(location),
                    Err(error) => self.bad_rows.push(error),
                }
            }
        }
        FileExamples { examples, skipped }
    }
}

impl FileExamples {
    /// Returns the examples, with a warning if pairs were skipped because their replies are equal. It is an error if all were.
    pub fn report_equal_pairs(self, monitor: &dyn Monitor) -> Result<Vec<Example>> {
        let Some(first) = self.skipped.first() else { return Ok(self.examples) };
        if self.examples.is_empty() {
            let help = "name two different columns with `task.target` and `task.rejected`";
            return Err(Error::input(first, "in every row the chosen reply equals the rejected one", help));
        }
        let count = self.skipped.len();
        monitor.warning(&format!("{count} rows have two equal replies, and are left out; the first is {first}"));
        Ok(self.examples)
    }

    /// Returns the examples, with a warning if rows were skipped for lack of a reply. It is an error if all were.
    pub fn report_rows_without_reply(self, monitor: &dyn Monitor) -> Result<Vec<Example>> {
        let Some(first) = self.skipped.first() else { return Ok(self.examples) };
        if self.examples.is_empty() {
            return Err(Error::input(first, "no row has a reply to learn from", "add an unmasked turn by `assistant`"));
        }
        let count = self.skipped.len();
        monitor.warning(&format!("{count} rows have no reply to learn from, and are left out; the first is {first}"));
        Ok(self.examples)
    }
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
    table.first_column(names).is_some()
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
