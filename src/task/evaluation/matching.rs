//! Pairs the rows of a file of predictions or outputs with the examples that they answer.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;

use crate::data::Row;
use crate::task::definition::Task;
use crate::task::example::Example;
use crate::task::splits::Split;
use crate::util::error::{Error, Result};
use crate::util::text::{fold_name, to_nfc};

/// The columns that may identify a row, besides its input.
const ID_COLUMNS: [&str; 2] = ["task_id", "id"];

/// What a row has in common with the example that it answers.
#[derive(Clone, Copy)]
enum JoinKey<'a> {
    /// They have the same value in this column.
    Column(&'a str),
    /// The row's column `input` holds the example's input.
    Input,
}

impl<'a> JoinKey<'a> {
    /// Returns the column that holds the key in the file of predictions.
    fn column(self) -> &'a str {
        match self {
            Self::Column(column) => column,
            Self::Input => "input",
        }
    }

    fn value_in_row(self, row: &Row) -> Result<String> {
        Ok(to_nfc(row.text(self.column())?.trim()))
    }

    fn value_in_example(self, example: &Example) -> Result<String> {
        match self {
            Self::Column(_) => self.value_in_row(&example.row.unpack()),
            Self::Input => Ok(to_nfc(example.input.trim())),
        }
    }
}

impl Task<'_> {
    /// Returns, for each example of `split`, its row among the `rows` of the file at `path`.
    ///
    /// Rows with the same key are taken in order, and so are all rows if they have no key. Rows may be left over only
    /// for test examples that the task has removed as duplicates. `help` goes into any error.
    pub fn match_rows<'r>(&self, split: Split, rows: &'r [Row], path: &Path, help: &str) -> Result<Vec<&'r Row>> {
        let examples = self.require_examples(split)?;
        let join_key = self.find_join_key(rows, examples);
        let num_removed = if split == Split::Test && join_key.is_some() { self.repeated_rows().test } else { 0 };
        if rows.len() != examples.len() && rows.len() != examples.len() + num_removed {
            let problem = format!("it has {} rows, but the {split} split has {}", rows.len(), examples.len());
            return Err(Error::input(path.display(), problem, help));
        }
        let Some(join_key) = join_key else { return Ok(rows.iter().collect()) };

        let mut unmatched: HashMap<String, VecDeque<&Row>> = HashMap::new();
        for row in rows {
            unmatched.entry(join_key.value_in_row(row)?).or_default().push_back(row);
        }
        let mut matched = Vec::with_capacity(examples.len());
        for example in examples {
            let Some(row) = unmatched.get_mut(&join_key.value_in_example(example)?).and_then(VecDeque::pop_front)
            else {
                let problem = format!("no row of it has the `{}` of {}", join_key.column(), example.row.location);
                return Err(Error::input(path.display(), problem, help));
            };
            matched.push(row);
        }
        Ok(matched)
    }

    /// Returns the best key that the rows share with the examples, or `None` if only their order can match them.
    fn find_join_key(&self, rows: &[Row], examples: &[Example]) -> Option<JoinKey<'_>> {
        let rows_have = |column: &str| rows.iter().any(|row| row.get(column).is_some());
        let both_have = |column: &str| {
            rows_have(column) && examples.iter().all(|example| example.row.unpack().text(column).is_ok())
        };
        for column in ID_COLUMNS {
            if both_have(column) && is_unique(examples, column) {
                return Some(JoinKey::Column(column));
            }
        }
        if rows_have("input") {
            return Some(JoinKey::Input);
        }
        // In a file of predictions, `text` is the reply, even if the task's inputs are in a column of that name.
        let input_column = self.settings.input.as_deref()?;
        if fold_name(input_column) != "text" && both_have(input_column) {
            return Some(JoinKey::Column(input_column));
        }
        None
    }
}

/// Returns whether every example has a different value in `column`.
fn is_unique(examples: &[Example], column: &str) -> bool {
    let values: HashSet<String> =
        examples.iter().filter_map(|example| example.row.unpack().text(column).ok()).collect();
    values.len() == examples.len()
}
