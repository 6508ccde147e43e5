//! Leaves out the rows that a column marks as not to be trained.

use rayon::prelude::*;
use serde_json::Value;

use crate::config::{TaskKind, TaskSettings};
use crate::data::{MASK_FLAGS, PackedRow, TRAIN_FLAGS, Table, parse_flag};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::text::is_same_name;

/// The marks that count in every task. In a graded task, a column such as `mask` or `loss` may well describe the row.
const GRADED_TRAIN_FLAGS: [&str; 5] = ["train", "trainable", "loss_mask", "weight", "kto_tag"];
const EXCLUDE_FLAGS: [&str; 3] = ["skip", "exclude", "ignore"];
/// In data for KTO, this column tells a good reply from a bad one. Elsewhere it holds a class.
const KTO_LABEL: &str = "label";

/// A column of true and false, or 1 and 0, that says which rows to train.
pub struct MarkColumn {
    pub name: String,
    /// The value with which it marks a row as not to be trained.
    left_out_value: bool,
}

/// Returns the columns that mark rows in a task of this kind, apart from those that are `used` otherwise.
pub fn mark_columns(table: &Table, kind: TaskKind, used: &[&str]) -> Vec<MarkColumn> {
    let mut train_flags = GRADED_TRAIN_FLAGS.to_vec();
    let mut exclude_flags = EXCLUDE_FLAGS.to_vec();
    if !kind.has_inputs() {
        train_flags.extend(TRAIN_FLAGS);
        exclude_flags.extend(MASK_FLAGS);
    }
    let has_replies = kind == TaskKind::Chat || used.iter().any(|name| is_same_name(name, "completion"));
    let mut marks = Vec::new();
    for name in &table.columns {
        let is_among = |names: &[&str]| names.iter().any(|other| is_same_name(name, other));
        let is_kto_label = has_replies && is_same_name(name, KTO_LABEL);
        let is_mark = match is_among(&train_flags) || is_among(&exclude_flags) {
            _ if is_among(used) => false,
            true => all_values(table, name, |value| parse_flag(value).is_some()),
            false => is_kto_label && all_values(table, name, is_boolean),
        };
        if is_mark {
            marks.push(MarkColumn { name: name.clone(), left_out_value: is_among(&exclude_flags) });
        }
    }
    marks
}

/// Removes the marked rows from a table, with a note. `task.train_flag` takes the place of the usual columns.
pub(super) fn remove_marked_rows(
    table: &mut Table,
    settings: &TaskSettings,
    used: &[&str],
    monitor: &dyn Monitor,
) -> Result<()> {
    let marks = match settings.train_flag.as_deref() {
        Some("") => Vec::new(),
        Some(name) => vec![configured_mark(table, name)?],
        None => {
            let marks = mark_columns(table, settings.kind, used);
            if marks.is_empty() && settings.kind == TaskKind::Chat {
                warn_of_numeric_kto_label(table, used, monitor);
            }
            marks
        }
    };
    for MarkColumn { name, left_out_value } in marks {
        let first_location = table.rows[0].location.clone();
        let is_marked = |row: &mut PackedRow| row.unpack().get(&name).and_then(parse_flag) == Some(left_out_value);
        let count = table.rows.extract_if(.., is_marked).count();
        if table.rows.is_empty() {
            let help = "if the column means something else, set `task.train_flag = \"\"`";
            return Err(Error::input(first_location, format!("`{name}` marks every row as not to be trained"), help));
        }
        if count > 0 {
            monitor.note(&format!("Left out: {count} rows that `{name}` marks as not to be trained."));
        }
    }
    Ok(())
}

fn configured_mark(table: &Table, name: &str) -> Result<MarkColumn> {
    table.find_column(&[name], "`task.train_flag`")?;
    let is_wrong = |row: &&PackedRow| {
        let row = row.unpack();
        row.has_value(name) && row.get(name).and_then(parse_flag).is_none()
    };
    if let Some(row) = table.rows.iter().find(is_wrong) {
        let help = "write true or false, or name another column with `task.train_flag`";
        return Err(Error::input(&row.location, format!("`{name}` is neither true nor false"), help));
    }
    Ok(MarkColumn { name: name.to_owned(), left_out_value: false })
}

/// A `label` of 0 and 1 beside a reply may be a mark or a class, and nothing in the file tells which.
fn warn_of_numeric_kto_label(table: &Table, used: &[&str], monitor: &dyn Monitor) {
    let is_unused = table.has_column(KTO_LABEL) && !used.iter().any(|name| is_same_name(name, KTO_LABEL));
    if is_unused && all_values(table, KTO_LABEL, |value| parse_flag(value).is_some()) {
        monitor.warning(&format!(
            "{}: all rows are trained, whatever their `label`; if it marks bad replies, set `task.train_flag = \"label\"`, \
             and if not, set it to \"\"",
            table.rows[0].location
        ));
    }
}

/// Returns whether `is_valid` holds for every value that a column has.
fn all_values(table: &Table, column: &str, is_valid: impl Fn(&Value) -> bool + Sync) -> bool {
    table
        .rows
        .par_iter()
        .map(PackedRow::unpack)
        .all(|row| !row.has_value(column) || row.get(column).is_some_and(&is_valid))
}

fn is_boolean(value: &Value) -> bool {
    value.is_boolean() || value.as_str().is_some_and(|text| text.trim().to_lowercase().parse::<bool>().is_ok())
}
