//! Reads a task's files, each with the reader of the task's format.

use super::answer_key::AnswerKeyResolver;
use super::common::SplitFile;
use super::{chat, qa, rewards};
use crate::config::{Config, MethodKind, TaskSettings};
use crate::data::{Row, Table};
use crate::task::splits::{Split, Splits};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

#[derive(Clone, Copy)]
enum Format {
    Qa,
    Chat,
    Rewards,
}

impl Format {
    fn new(config: &Config) -> Self {
        if config.settings.task.kind.has_inputs() {
            Self::Qa
        } else if config.settings.method.kind == MethodKind::Ilql {
            Self::Rewards
        } else {
            Self::Chat
        }
    }

    /// Returns every column that may be read: those that `settings` name, and then those that the format knows.
    fn columns(self, settings: &TaskSettings) -> Vec<&str> {
        let configured = [&settings.input, &settings.target, &settings.reward];
        let mut columns: Vec<&str> = configured.into_iter().filter_map(Option::as_deref).collect();
        columns.extend(match self {
            Self::Qa => qa::known_columns(),
            Self::Chat => chat::known_columns(),
            Self::Rewards => rewards::known_columns(),
        });
        columns
    }
}

/// Reads the examples of the `wanted` splits as their files have them, with no duplicates removed.
///
/// The columns that are found are written to `settings`, and so is the kind of the task if the rows change it.
pub fn read_splits(
    config: &Config,
    settings: &mut TaskSettings,
    wanted: &[Split],
    monitor: &dyn Monitor,
) -> Result<Splits> {
    let format = Format::new(config);
    let id_ranges = settings.ids.unwrap_or_default();
    let mut answer_keys = AnswerKeyResolver::default();
    let mut splits = Splits::default();
    let mut num_files_read = 0;
    for &split in wanted {
        let (path, id_range) = match split {
            Split::Train => (&settings.train, id_ranges.train),
            Split::Validation => (&settings.validation, id_ranges.validation),
            Split::Test => (&settings.test, id_ranges.test),
        };
        let Some(path) = path else { continue };
        let key = format!("task.{split}");
        let mut table = Table::read_for_setting(Some(&key), path, &format.columns(settings), monitor)?;
        if let Some([first_id, last_id]) = id_range {
            table = filter_by_task_id(table, first_id, last_id, config)?;
        }
        let file = SplitFile { table, split, is_first: num_files_read == 0 };
        *splits.get_mut(split) = match format {
            Format::Qa => qa::read(file.table, settings, &mut answer_keys)?,
            Format::Chat => chat::read(file, settings, monitor)?,
            Format::Rewards => rewards::read(file, settings, monitor)?,
        };
        num_files_read += 1;
    }
    if num_files_read == 0 {
        let help = "set this key to a JSONL, JSON, CSV or Parquet file";
        return Err(config.error("task.train", "the task has no data", help));
    }
    Ok(splits)
}

/// Keeps the rows whose `task_id` ends in a number from `first_id` to `last_id`, both included.
fn filter_by_task_id(table: Table, first_id: u64, last_id: u64, config: &Config) -> Result<Table> {
    let mut rows = Vec::new();
    for row in table.rows {
        if (first_id..=last_id).contains(&task_number(&row)?) {
            rows.push(row);
        }
    }
    if rows.is_empty() {
        let problem = format!("no row has a `task_id` from {first_id} to {last_id}");
        return Err(config.error("task.ids", problem, "correct the range"));
    }
    Ok(Table { rows })
}

/// Returns the number at the end of a `task_id` such as "HumanEval/12".
fn task_number(row: &Row) -> Result<u64> {
    let task_id = row.text("task_id")?;
    let digits = task_id.rsplit(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    digits.parse().map_err(|_| {
        Error::input(&row.location, "`task_id` does not end in a number", "correct it, or remove `task.ids`")
    })
}
