//! What the values of one column look like.

use std::collections::BTreeSet;

use crate::data::Row;
use crate::task::label_key;
use crate::util::text::fold_name;

/// A column with more distinct values than this holds no labels.
const MAX_LABELS: usize = 200;
/// The most characters in a label or a short answer.
pub const MAX_SHORT_CHARS: usize = 60;

/// A column in which most rows have a plain value, and not a list or an object.
pub struct ColumnProfile<'a> {
    pub name: &'a str,
    /// The values that are not blank, trimmed.
    values: Vec<String>,
    /// The number of distinct values, counted as training counts labels.
    pub num_distinct: usize,
}

impl<'a> ColumnProfile<'a> {
    /// Profiles the column `name`. It returns `None` unless more than half of the rows have a plain value there.
    pub fn new(name: &'a str, rows: &[Row]) -> Option<Self> {
        let values: Vec<String> =
            rows.iter().filter_map(|row| row.non_blank_text(name).ok()).map(|value| value.trim().to_owned()).collect();
        if 2 * values.len() <= rows.len() {
            return None;
        }
        let distinct: BTreeSet<_> = values.iter().map(|value| label_key(value)).collect();
        Some(Self { name, num_distinct: distinct.len(), values })
    }

    /// Returns whether at least nine values in ten satisfy `predicate`.
    pub fn mostly(&self, predicate: impl Fn(&str) -> bool) -> bool {
        10 * self.values.iter().filter(|value| predicate(value)).count() >= 9 * self.values.len()
    }

    /// Returns whether the column has this name, in upper or lower case.
    pub fn is_named(&self, name: &str) -> bool {
        fold_name(self.name) == fold_name(name)
    }

    pub fn mean_bytes(&self) -> usize {
        self.values.iter().map(String::len).sum::<usize>() / self.values.len()
    }

    pub fn is_short(&self) -> bool {
        self.mostly(|value| value.chars().count() <= MAX_SHORT_CHARS)
    }

    /// Returns whether the values are numbers, with a decimal point or a decimal comma.
    pub fn is_numeric(&self) -> bool {
        self.mostly(|value| value.replace(',', ".").parse::<f64>().is_ok())
    }

    /// Returns whether the values are short, and few enough that each occurs twice on average.
    pub fn holds_labels(&self) -> bool {
        let max_labels = MAX_LABELS.min(self.values.len() / 2);
        self.is_short() && (2..=max_labels).contains(&self.num_distinct)
    }

    /// Returns whether the column's name says that it only identifies or dates its rows.
    pub fn is_identifier(&self) -> bool {
        let name = fold_name(self.name);
        ["", "id", "idx", "index", "url", "date", "time"].contains(&name.as_str())
            || name.ends_with("_id")
            || name.starts_with("unnamed")
    }
}
