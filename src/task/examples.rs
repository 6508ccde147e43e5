//! From a task's files to its three splits.

use std::collections::{HashMap, HashSet};

use rand::RngExt;

use super::layout::{self, Example};
use crate::config::{Config, Ids, TaskKind, TaskSettings};
use crate::data::{Row, Table};
use crate::error::{Error, Result, excerpt, suggest};
use crate::monitor::Monitor;
use crate::random::stream;

/// One in ten training rows becomes validation data when there is none, up to this many.
const MOST_HELD_OUT: usize = 500;

/// Train, validation and test. The columns and labels that were found are written to `settings`.
pub fn load(config: &Config, settings: &mut TaskSettings, monitor: &dyn Monitor) -> Result<[Vec<Example>; 3]> {
    let mut splits: [Vec<Example>; 3] = Default::default();
    let Ids { train, validation, test } = settings.ids.unwrap_or_default();
    let sources = [(&settings.train, train), (&settings.validation, validation), (&settings.test, test)]
        .map(|(path, ids)| (path.clone(), ids));
    for (examples, (path, ids)) in splits.iter_mut().zip(sources) {
        if let Some(path) = path {
            *examples = layout::read(within(Table::read(&path)?, ids, config)?, settings)?;
        }
    }
    if splits.iter().all(Vec::is_empty) {
        return Err(config.fault("task.train", "the task has no data", "set this key to a JSONL, JSON or CSV file"));
    }
    if settings.kind == TaskKind::Choice {
        settings.labels = Some(settle_labels(config, &mut splits, monitor)?);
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
    let trained: HashSet<&str> = train.iter().map(|example| example.input.trim()).collect();
    let seen: Vec<&Example> = test.iter().filter(|example| trained.contains(example.input.trim())).collect();
    if let Some(first) = seen.first() {
        monitor.warning(&format!(
            "{} of the {} test rows also stand in the training rows; the first is {}",
            seen.len(),
            test.len(),
            first.row.place
        ));
    }
    Ok(splits)
}

/// The labels, with every target rewritten to its label's spelling. Letter case alone does not make a new label.
fn settle_labels(config: &Config, splits: &mut [Vec<Example>; 3], monitor: &dyn Monitor) -> Result<Vec<String>> {
    let labels = config.settings.task.labels.clone().unwrap_or_else(|| {
        let examples = splits.iter().find(|examples| !examples.is_empty()).map_or(&[][..], Vec::as_slice);
        let labels = commonest_spellings(examples);
        if labels.len() > 20 && 2 * labels.len() > examples.len() {
            monitor.warning(&format!(
                "{} rows have {} different labels; if the targets are free text, set `task.kind` to \"exact\" or \"number\"",
                examples.len(),
                labels.len()
            ));
        }
        labels
    });
    if labels.len() < 2 {
        let remedy = "list the labels with this key, or add rows with other labels";
        return Err(config.fault(
            "task.labels",
            format!("a choice needs at least two labels, and there are {labels:?}"),
            remedy,
        ));
    }
    let mut by_lowercase = HashMap::new();
    for label in &labels {
        if by_lowercase.insert(label.to_lowercase(), label).is_some() {
            return Err(config.fault(
                "task.labels",
                format!("{} is listed twice, letter case aside", excerpt(label)),
                "list each label once",
            ));
        }
    }
    for example in splits.iter_mut().flatten() {
        let label = by_lowercase.get(&example.target.to_lowercase()).ok_or_else(|| {
            let remedy = format!("list it in `task.labels`, or correct the row: {}", suggest(&example.target, &labels));
            Error::input(
                &example.row.place,
                format!("{} is not one of the task's labels", excerpt(&example.target)),
                remedy,
            )
        })?;
        example.target.clone_from(label);
    }
    Ok(labels)
}

fn commonest_spellings(examples: &[Example]) -> Vec<String> {
    let mut counts: HashMap<&str, usize> = HashMap::new();
    examples.iter().for_each(|example| *counts.entry(&example.target).or_default() += 1);
    let mut spellings: Vec<_> = counts.into_iter().map(|(label, count)| (label.to_lowercase(), count, label)).collect();
    spellings.sort_unstable_by(|a, b| a.0.cmp(&b.0).then((b.1, b.2).cmp(&(a.1, a.2))));
    spellings.dedup_by(|a, b| a.0 == b.0);
    spellings.into_iter().map(|(_, _, label)| label.to_owned()).collect()
}

/// At least `count` rows if there are so many, and the rest. Rows with the same input stay on the same side.
fn draw(examples: Vec<Example>, count: usize, seed: u64) -> (Vec<Example>, Vec<Example>) {
    let rank = |example: &Example| stream(seed, example.input.trim(), &[]).random::<u64>();
    let mut ranks: Vec<u64> = examples.iter().map(rank).collect();
    ranks.sort_unstable();
    let last = ranks.get(count - 1).copied().unwrap_or(u64::MAX);
    examples.into_iter().partition(|example| rank(example) <= last)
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
