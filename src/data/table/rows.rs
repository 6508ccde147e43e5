//! The [`Table`] type: rows, with the names of their columns.

use std::path::PathBuf;

use indexmap::IndexSet;

use super::header::Header;
use super::row::PackedRow;
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::text::is_same_name;

/// How many rows are searched for a field within an object, such as `fields.text`.
const ROWS_SEARCHED_FOR_FIELD: usize = 100;

/// The rows of one or more files. Once it is read, it has at least one.
#[derive(Default)]
pub struct Table {
    pub rows: Vec<PackedRow>,
    /// The columns that any row has, in the order in which they first occur.
    pub columns: IndexSet<String>,
    pub files: Vec<PathBuf>,
    /// Whether the names of the columns came from the first row of a CSV file or a sheet.
    pub header: Header,
    /// The sheets or lists that have rows, if the file has several.
    pub parts: Vec<String>,
    /// Which of the `parts` was read. It is `None` if the first was taken for lack of a better choice.
    pub chosen_part: Option<String>,
}

impl Table {
    pub fn has_column(&self, name: &str) -> bool {
        if self.columns.iter().any(|column| is_same_name(column, name)) {
            return true;
        }
        let mut first_rows = self.rows.iter().take(ROWS_SEARCHED_FOR_FIELD);
        name.contains('.') && first_rows.any(|row| row.unpack().get(name).is_some())
    }

    /// Returns the first of the `candidates` that is a column.
    pub fn first_column<'a>(&self, candidates: &[&'a str]) -> Option<&'a str> {
        candidates.iter().copied().find(|candidate| self.has_column(candidate))
    }

    /// Returns the first of the `candidates` that is a column. If there is none, the error says that the user can name
    /// the column with `setting`.
    pub fn find_column<'a>(&self, candidates: &[&'a str], setting: &str) -> Result<&'a str> {
        if let Some(column) = self.first_column(candidates) {
            return Ok(column);
        }
        let mut problem = format!("there is no column `{}`", candidates.join("` or `"));
        if self.header == Header::Absent {
            problem += "; the table has no header, so its columns go by number";
        }
        let columns: Vec<&String> = self.columns.iter().collect();
        let help = format!("name the column with {setting}: {}", did_you_mean(candidates[0], &columns));
        Err(Error::input(&self.rows[0].location, problem, help))
    }
}
