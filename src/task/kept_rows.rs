//! The sample of its rows that a run's folder keeps, so that later work needs none of its data files.
//!
//! A run that continues it replays the rows, and a dispatcher learns from their inputs. The file lies beside the
//! adapter's folder and not in it, so sharing an adapter shares no row.

use std::collections::HashSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Map;

use super::definition::Task;
use super::dispatch::routing_prefix;
use super::example::Example;
use super::formats::labels::{LabelIndex, label_key, labels_in};
use super::splits::{Split, Splits};
use crate::config::{Config, TaskKind};
use crate::data::{PackedRow, Row};
use crate::util::error::Result;
use crate::util::files::{read_versioned, write_versioned};

const FORMAT_VERSION: u64 = 1;

/// The most rows of a split that are kept of a task with labels, and of any other.
const MAX_LABELLED_ROWS: usize = 20_000;
const MAX_OTHER_ROWS: usize = 500;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptRows {
    pub kind: TaskKind,
    pub labels: Vec<String>,
    pub train: Vec<KeptRow>,
    pub validation: Vec<KeptRow>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptRow {
    /// Without labels, only the start of the input is kept, which is all that a dispatcher reads.
    pub input: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub target: String,
}

impl Task<'_> {
    pub fn kept_rows(&self) -> KeptRows {
        let kind = self.settings.kind;
        let sample_of = |split: Split| -> Vec<KeptRow> {
            let examples = self.examples(split);
            // The rows of a distillation need not have labels.
            if kind.has_labels() && !self.is_distillation() {
                let rows = self.labelled_sample(&[split], MAX_LABELLED_ROWS).into_iter().map(|row| row.example);
                return rows.map(|row| KeptRow { input: row.input.clone(), target: row.target.clone() }).collect();
            }
            let rows = examples.iter().step_by(examples.len().div_ceil(MAX_OTHER_ROWS).max(1));
            rows.map(|row| KeptRow { input: routing_prefix(&row.input).to_owned(), target: String::new() }).collect()
        };
        KeptRows {
            kind,
            labels: self.settings.labels.clone().unwrap_or_default(),
            train: sample_of(Split::Train),
            validation: sample_of(Split::Validation),
        }
    }
}

impl KeptRows {
    pub const FILE: &str = "rows.json";

    /// Reads the rows in a run's `folder`, or returns `None` if it keeps none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let help = "copy it again, or have its run write it anew with `temper train --resume`";
        read_versioned(&path, FORMAT_VERSION, help).map(Some)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        write_versioned(&folder.join(Self::FILE), FORMAT_VERSION, self)
    }

    /// Returns whether a run of `config` on these new `splits` should learn from the kept rows again.
    ///
    /// It must be the same task: the new rows share a label with the old ones, or have too few to stand alone. A head
    /// is fitted anew, and always needs the old rows. Generated labels need them when the set of labels changes.
    pub(super) fn should_replay(&self, config: &Config, splits: &Splits) -> bool {
        if !self.kind.has_labels() || self.kind != config.settings.task.kind || config.settings.task.shots.is_some() {
            return false;
        }
        let keys_in = |examples: &[Example]| -> HashSet<String> {
            examples
                .iter()
                .flat_map(|example| labels_in(&example.target, self.kind))
                .map(|label| label_key(&label))
                .collect()
        };
        let old_keys: HashSet<String> = self.labels.iter().map(|label| label_key(label)).collect();
        let new_keys = keys_in(&splits.train);
        let shares_label = Split::ALL.into_iter().any(|split| !keys_in(splits.get(split)).is_disjoint(&old_keys));
        let is_same_task = shares_label || new_keys.len() < 2;
        is_same_task && (config.settings.adapter.head || new_keys != old_keys)
    }

    /// Returns the rows as examples, without those that have a label which is not among `labels`.
    pub(super) fn to_examples(&self, labels: &[String]) -> Vec<Example> {
        let index = LabelIndex::new(labels);
        let mut examples = Vec::new();
        for (position, KeptRow { input, target }) in self.train.iter().chain(&self.validation).enumerate() {
            let fields = Map::from_iter([
                ("input".to_owned(), input.as_str().into()),
                ("target".to_owned(), target.as_str().into()),
            ]);
            let row = Row::new(&format!("start/{}, row {}", Self::FILE, position + 1), fields);
            let mut example = Example::new(input.clone(), target.clone(), PackedRow::new(row));
            if index.respell(&mut example, self.kind).is_ok() {
                examples.push(example);
            }
        }
        examples
    }
}
