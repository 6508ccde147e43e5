//! Pairing the rows of a file of predictions or outputs with the examples that they answer.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;

use super::{Example, Split, Task};
use crate::data::Row;
use crate::util::error::{Error, Result};
use crate::util::text::{fold_name, to_nfc};

/// Columns that name a row, besides its input.
const ID_COLUMNS: [&str; 2] = ["task_id", "id"];

/// What tells which example a row answers.
enum Link<'a> {
    /// A column that the examples' rows have too.
    Column(&'a str),
    /// The row's `input`, which is the example's.
    Input,
    /// Nothing but the order.
    Position,
}

impl Task<'_> {
    /// For each example of `split`, its row among the `rows` of the file at `path`. Rows that name the same example are
    /// taken in order. Rows may be left over only for examples that the task has left out as repeats.
    pub fn match_rows<'r>(&self, split: Split, rows: &'r [Row], path: &Path, remedy: &str) -> Result<Vec<&'r Row>> {
        let examples = self.require_examples(split)?;
        let link = self.link(rows, examples);
        let left_out =
            if split == Split::Test && !matches!(link, Link::Position) { self.repeated_rows().test } else { 0 };
        if rows.len() != examples.len() && rows.len() != examples.len() + left_out {
            let problem = format!("it has {} rows, but the {split} split has {}", rows.len(), examples.len());
            return Err(Error::input(path.display(), problem, remedy));
        }
        let column = match link {
            Link::Position => return Ok(rows.iter().collect()),
            Link::Column(column) => column,
            Link::Input => "input",
        };
        let tidy = |text: &str| to_nfc(text.trim());
        let mut waiting: HashMap<String, VecDeque<&Row>> = HashMap::new();
        for row in rows {
            waiting.entry(tidy(&row.text(column)?)).or_default().push_back(row);
        }
        let mut matched = Vec::with_capacity(examples.len());
        for example in examples {
            let name = if let Link::Input = link { tidy(&example.input) } else { tidy(&example.row.text(column)?) };
            let Some(row) = waiting.get_mut(&name).and_then(VecDeque::pop_front) else {
                let problem = format!("no row of it has the `{column}` of {}", example.row.location);
                return Err(Error::input(path.display(), problem, remedy));
            };
            matched.push(row);
        }
        Ok(matched)
    }

    fn link<'c>(&'c self, rows: &[Row], examples: &[Example]) -> Link<'c> {
        let has = |column: &str| rows.iter().any(|row| row.get(column).is_some());
        let is_shared = |column: &&str| has(column) && examples.iter().all(|example| example.row.text(column).is_ok());
        let is_unique = |column: &&str| {
            let ids = HashSet::<String>::from_iter(examples.iter().filter_map(|example| example.row.text(column).ok()));
            ids.len() == examples.len()
        };
        if let Some(column) = ID_COLUMNS.into_iter().filter(is_shared).find(is_unique) {
            return Link::Column(column);
        }
        if has("input") {
            return Link::Input;
        }
        // In these files `text` is the reply.
        let input_column = self.settings.input.as_deref().filter(|column| fold_name(column) != "text");
        input_column.filter(is_shared).map_or(Link::Position, Link::Column)
    }
}
