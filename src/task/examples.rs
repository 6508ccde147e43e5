//! From a task's files to its three splits.

use std::cell::LazyCell;
use std::collections::HashSet;

use rand::RngExt;
use rayon::prelude::*;

use super::layout::{self, Example};
use super::{Split, labels, rated, talk};
use crate::config::{Config, Ids, MethodKind, TaskKind, TaskSettings};
use crate::data::{Row, Table};
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::random::stream;

/// One in ten training rows becomes validation data when there is none, up to this many.
const MOST_HELD_OUT: usize = 500;

/// Train, validation and test. The columns and labels that were found are written to `settings`.
pub fn load(config: &Config, settings: &mut TaskSettings, monitor: &dyn Monitor) -> Result<[Vec<Example>; 3]> {
    let mut splits: [Vec<Example>; 3] = Default::default();
    let is_rated = config.settings.method.kind == MethodKind::Ilql;
    let Ids { train, validation, test } = settings.ids.unwrap_or_default();
    let sources = [(&settings.train, train), (&settings.validation, validation), (&settings.test, test)]
        .map(|(path, ids)| (path.clone(), ids));
    for (index, (path, ids)) in sources.into_iter().enumerate() {
        let Some(path) = path else { continue };
        let table = within(Table::read(&path, &layout::columns(settings, is_rated), monitor)?, ids, config)?;
        let is_first = splits.iter().all(Vec::is_empty);
        splits[index] = match settings.kind.has_inputs() {
            true => layout::read(table, settings)?,
            false if is_rated => rated::read(table, settings, is_first, index == Split::Train as usize, monitor)?,
            false => talk::read(table, settings, is_first, monitor)?,
        };
    }
    if splits.iter().all(Vec::is_empty) {
        return Err(config.fault(
            "task.train",
            "the task has no data",
            "set this key to a JSONL, JSON, CSV or Parquet file",
        ));
    }
    if settings.kind == TaskKind::Choice {
        settings.labels = Some(labels::settle(config, &mut splits, monitor)?);
    }

    let [train, validation, test] = &mut splits;
    if let Some(shots) = settings.shots {
        let from_test = train.is_empty();
        let source = if from_test { &mut *test } else { &mut *train };
        let available = source.len();
        let (chosen, rest) = draw(std::mem::take(source), shots, config.settings.seed);
        if shots > available || (from_test && rest.is_empty()) {
            let remedy = "ask for fewer; shots come from the training rows, or else from the test rows, of which some must remain";
            return Err(config.fault("task.shots", format!("there are only {available} rows to draw from"), remedy));
        }
        if from_test {
            *test = rest;
        }
        *train = chosen.into_iter().take(shots).collect();
        if validation.is_empty() {
            validation.clone_from(train);
        }
    }
    if validation.is_empty() && !train.is_empty() {
        let count = (train.len() / 10).clamp(1, MOST_HELD_OUT);
        (*validation, *train) = draw(std::mem::take(train), count, config.settings.seed);
        if train.is_empty() {
            let remedy = "add rows with other inputs, or set `task.validation`";
            return Err(config.fault("task.train", "there are too few rows to split validation rows off", remedy));
        }
    }
    let validation = if settings.validation.is_some() { &validation[..] } else { &[] };
    warn_of_repeats(train, [(Split::Validation, validation), (Split::Test, test)], monitor);
    Ok(splits)
}

fn warn_of_repeats(train: &[Example], others: [(Split, &[Example]); 2], monitor: &dyn Monitor) {
    let trained = LazyCell::new(|| HashSet::<String>::from_iter(train.iter().map(Example::question)));
    for (split, examples) in others {
        let mut seen = examples.iter().filter(|example| trained.contains(&example.question()));
        if let Some(first) = seen.next() {
            let (count, rows, place) = (1 + seen.count(), examples.len(), &first.row.place);
            monitor.warning(&format!(
                "{count} of the {rows} {split} rows also stand in the training rows; the first is {place}"
            ));
        }
    }
}

/// At least `count` rows if there are so many, and the rest. Rows with the same input stay on the same side, and so do
/// conversations with the same opening, unless that is as common as a greeting.
fn draw(examples: Vec<Example>, count: usize, seed: u64) -> (Vec<Example>, Vec<Example>) {
    let drawn_by = |key: fn(&Example) -> String| {
        let ranks: Vec<u64> = examples.par_iter().map(|example| stream(seed, &key(example), &[]).random()).collect();
        let mut sorted = ranks.clone();
        sorted.sort_unstable();
        let last = sorted.get(count - 1).copied().unwrap_or(u64::MAX);
        Vec::from_iter(ranks.into_iter().map(|rank| rank <= last))
    };
    let is_modest = |drawn: &Vec<bool>| drawn.iter().filter(|&&is_drawn| is_drawn).count() <= 3 * count;
    let mut drawn =
        Some(drawn_by(Example::opening)).filter(is_modest).unwrap_or_else(|| drawn_by(Example::question)).into_iter();
    examples.into_iter().partition(|_| drawn.next() == Some(true))
}

/// The rows whose `task_id` ends in a number within `ids`.
fn within(table: Table, ids: Option<[u64; 2]>, config: &Config) -> Result<Table> {
    let Some([first, last]) = ids else { return Ok(table) };
    let id = |row: &Row| {
        let id = row.text("task_id")?;
        let number = id.rsplit(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse::<u64>().ok());
        number.ok_or_else(|| {
            Error::input(&row.place, "`task_id` does not end in a number", "correct it, or remove `task.ids`")
        })
    };
    let mut rows = Vec::new();
    for row in table.rows {
        if (first..=last).contains(&id(&row)?) {
            rows.push(row);
        }
    }
    if rows.is_empty() {
        return Err(config.fault(
            "task.ids",
            format!("no row has a `task_id` from {first} to {last}"),
            "correct the range",
        ));
    }
    Ok(Table { rows })
}
