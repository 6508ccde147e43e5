//! From a task's files to its three splits.

use std::collections::{HashMap, HashSet};

use rand::RngExt;

use crate::config::{Config, TaskKind, TaskSettings};
use crate::data::{Place, Table};
use crate::error::{Error, Result, excerpt, suggest};
use crate::monitor::Monitor;
use crate::random::stream;

/// The columns that are tried, in order, when the config names none.
const INPUTS: [&str; 5] = ["text", "input", "question", "prompt", "sentence"];
const TARGETS: [&str; 5] = ["label", "target", "answer", "output", "completion"];

/// One in ten training rows becomes validation data when there is none, up to this many.
const MOST_HELD_OUT: usize = 500;

#[derive(Debug, Clone)]
pub struct Example {
    pub input: String,
    pub target: String,
    pub place: Place,
}

/// Train, validation and test. The columns and labels that were found are written to `settings`.
pub fn load(config: &Config, settings: &mut TaskSettings, monitor: &dyn Monitor) -> Result<[Vec<Example>; 3]> {
    let mut splits: [Vec<Example>; 3] = Default::default();
    for (examples, path) in splits.iter_mut().zip([&settings.train, &settings.validation, &settings.test]) {
        let Some(path) = path else { continue };
        let table = Table::read(path)?;
        let column = |name: &mut Option<String>, usual: &[&str], key| {
            let found =
                table.column(&name.as_deref().map_or_else(|| usual.to_vec(), |name| vec![name]), key)?.to_owned();
            Ok(name.insert(found).clone())
        };
        let input = column(&mut settings.input, &INPUTS, "`task.input`")?;
        let target = column(&mut settings.target, &TARGETS, "`task.target`")?;
        for row in &table.rows {
            examples.push(Example {
                input: row.filled(&input)?,
                target: row.filled(&target)?.trim().into(),
                place: row.place.clone(),
            });
        }
    }
    if splits.iter().all(Vec::is_empty) {
        return Err(config.fault("task.train", "the task has no data", "set this key to a JSONL, JSON or CSV file"));
    }
    if settings.kind == TaskKind::Choice {
        settings.labels = Some(settle_labels(config, &mut splits, monitor)?);
    }

    let [train, validation, test] = &mut splits;
    if validation.is_empty() && !train.is_empty() {
        (*validation, *train) = hold_out(std::mem::take(train), config.settings.seed);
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
            first.place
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
                &example.place,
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

/// Validation rows and the rest. Rows with the same input stay on the same side.
fn hold_out(examples: Vec<Example>, seed: u64) -> (Vec<Example>, Vec<Example>) {
    let rank = |example: &Example| stream(seed, example.input.trim(), &[]).random::<u64>();
    let mut ranks: Vec<u64> = examples.iter().map(rank).collect();
    let (_, &mut last, _) = ranks.select_nth_unstable((examples.len() / 10).clamp(1, MOST_HELD_OUT) - 1);
    examples.into_iter().partition(|example| rank(example) <= last)
}
