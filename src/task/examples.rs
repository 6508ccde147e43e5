//! From a task's files to its examples.

use super::holdout::Splits;
use super::{Split, layout, rated, talk};
use crate::config::{Config, MethodKind, TaskSettings};
use crate::data::{Row, Table};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The rows of the `wanted` splits, as their files have them. The columns that were found are written to `settings`.
pub fn read(config: &Config, settings: &mut TaskSettings, wanted: &[Split], monitor: &dyn Monitor) -> Result<Splits> {
    let is_rated = config.settings.method.kind == MethodKind::Ilql;
    let ids = settings.ids.unwrap_or_default();
    let (mut splits, mut is_first) = (Splits::default(), true);
    for &split in wanted {
        let (path, ids) = match split {
            Split::Train => (&settings.train, ids.train),
            Split::Validation => (&settings.validation, ids.validation),
            Split::Test => (&settings.test, ids.test),
        };
        let Some(path) = path else { continue };
        let table = Table::read_for_setting(
            Some(&format!("task.{split}")),
            path,
            &layout::columns(settings, is_rated),
            monitor,
        )?;
        let table = within(table, ids, config)?;
        *splits.get_mut(split) = match settings.kind.has_inputs() {
            true => layout::read(table, settings)?,
            false if is_rated => rated::read(table, settings, is_first, split == Split::Train, monitor)?,
            false => talk::read(table, settings, is_first, monitor)?,
        };
        is_first = false;
    }
    if is_first {
        return Err(config.error(
            "task.train",
            "the task has no data",
            "set this key to a JSONL, JSON, CSV or Parquet file",
        ));
    }
    Ok(splits)
}

/// The rows whose `task_id` ends in a number within `ids`.
fn within(table: Table, ids: Option<[u64; 2]>, config: &Config) -> Result<Table> {
    let Some([first, last]) = ids else { return Ok(table) };
    let id = |row: &Row| {
        let id = row.text("task_id")?;
        let number = id.rsplit(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse::<u64>().ok());
        number.ok_or_else(|| {
            Error::input(&row.location, "`task_id` does not end in a number", "correct it, or remove `task.ids`")
        })
    };
    let mut rows = Vec::new();
    for row in table.rows {
        if (first..=last).contains(&id(&row)?) {
            rows.push(row);
        }
    }
    if rows.is_empty() {
        return Err(config.error(
            "task.ids",
            format!("no row has a `task_id` from {first} to {last}"),
            "correct the range",
        ));
    }
    Ok(Table { rows })
}
