//! What a config must know of all the rows, and not only of a sample.

use std::collections::HashSet;

use rayon::prelude::*;

use super::setup::Setup;
use crate::config::TaskKind;
use crate::data::{PackedRow, Row, Table};
use crate::task::{label_key, listed_answers, parse_label_list, separator_in};

/// The columns that a task adds to its prompts by itself.
const ADDED_TO_PROMPTS: [&str; 4] = ["choices", "options", "endings", "test_list"];

/// Returns the number of labels that training will find, or 0 if the task has none.
pub fn count_labels(table: &Table, setup: &Setup) -> usize {
    let Some(target) = setup.target.as_deref().filter(|_| setup.kind.has_labels()) else { return 0 };
    if setup.kind == TaskKind::MultiLabel {
        let separator = separator_in(table, target);
        let lists = table.rows.iter().filter_map(|row| parse_label_list(row.unpack().get(target)?, separator));
        return lists.flatten().map(|label| label_key(&label)).collect::<HashSet<String>>().len();
    }
    let key_of = |row: Row| {
        let listed = row.get(target).and_then(listed_answers).and_then(|mut labels| labels.pop());
        let label = listed.or_else(|| row.non_blank_text(target).ok())?;
        setup.inputs.iter().any(|input| row.has_value(input)).then(|| label_key(&label))
    };
    let add = |mut keys: HashSet<String>, key| {
        keys.insert(key);
        keys
    };
    let keys_by_thread = table.rows.par_iter().map(PackedRow::unpack).filter_map(key_of).fold(HashSet::new, add);
    keys_by_thread.flatten_iter().collect::<HashSet<String>>().len()
}

/// Returns all that the model reads or writes of the row that has the most bytes of it.
pub fn longest_text(table: &Table, setup: &Setup) -> String {
    let text_of =
        |row: Row| setup.columns().chain(ADDED_TO_PROMPTS).filter_map(|column| row.text_or_json(column).ok()).collect();
    table.rows.par_iter().map(PackedRow::unpack).map(text_of).max_by_key(String::len).unwrap_or_default()
}

/// Returns the task's first input or its target, if no row of a held-out table has a value there.
///
/// Benchmarks that keep their test labels secret write -1 for them.
pub fn find_missing_column<'a>(table: &Table, setup: &'a Setup) -> Option<&'a str> {
    let is_secret =
        |row: &Row, column: &str| setup.kind == TaskKind::Choice && row.text(column).is_ok_and(|text| text == "-1");
    let is_given = |column: &str| {
        table.rows.iter().map(PackedRow::unpack).any(|row| row.has_value(column) && !is_secret(&row, column))
    };
    setup.inputs.iter().take(1).chain(&setup.target).map(String::as_str).find(|column| !is_given(column))
}
