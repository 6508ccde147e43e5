//! The record of the rows that an adapter has learned from.
//!
//! A run's folder keeps their hashes, so that no later evaluation rests on those rows.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::dedup::RowKey;
use crate::config::RUN_METRICS;
use crate::util::error::Result;
use crate::util::files::{read_text, read_versioned, write_versioned};

const FORMAT_VERSION: u64 = 1;

/// The keys of the rows that one or more adapters have learned from.
#[derive(Debug, Clone, Default)]
pub struct SeenRows {
    /// The keys that an adapter was trained on, or that an adapter from which it was made was trained on.
    pub train: HashSet<RowKey>,
    /// The keys that picked the best step.
    pub validation: HashSet<RowKey>,
    /// How many steps those rows picked among. This is counted in a run's log, and is not stored in the record.
    pub candidates: usize,
}

/// The content of [`SeenRows::FILE`], with the keys sorted.
#[derive(Serialize, Deserialize)]
struct SeenRowsFile {
    train: Vec<RowKey>,
    validation: Vec<RowKey>,
}

impl SeenRows {
    /// The name of the record. It lies beside the adapter's folder and not in it, because the hashes would let whoever
    /// gets the adapter check a guess at a training row.
    pub const FILE: &str = "seen_rows.json";

    /// Adds the rows and the candidates of `other`.
    pub fn extend(&mut self, other: Self) {
        self.train.extend(other.train);
        self.validation.extend(other.validation);
        self.candidates += other.candidates;
    }

    /// Returns the run folder around `adapter_dir`, if the adapter lies in one.
    pub fn run_dir_of(adapter_dir: &Path) -> Option<PathBuf> {
        let adapter_dir = adapter_dir.canonicalize().ok()?;
        if !adapter_dir.ends_with("adapter") {
            return None;
        }
        adapter_dir.parent().map(Path::to_owned)
    }

    /// Returns the number of validations after step 0 in a run's log, or 0 if the log cannot be read.
    pub fn count_candidates(run_dir: &Path) -> usize {
        let log = read_text(&run_dir.join(RUN_METRICS)).unwrap_or_default();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.filter(|entry| entry["split"].is_string() && entry["step"] != 0).count()
    }

    /// Reads the record in `folder`, or returns `None` if it has none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let help = "copy it again, or have its run write it anew with `temper train --resume`";
        let file: SeenRowsFile = read_versioned(&path, FORMAT_VERSION, help)?;
        Ok(Some(Self {
            train: file.train.into_iter().collect(),
            validation: file.validation.into_iter().collect(),
            candidates: 0,
        }))
    }

    /// Writes the record to `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let file = SeenRowsFile { train: sorted(&self.train), validation: sorted(&self.validation) };
        write_versioned(&folder.join(Self::FILE), FORMAT_VERSION, &file)
    }
}

fn sorted(keys: &HashSet<RowKey>) -> Vec<RowKey> {
    let mut keys: Vec<RowKey> = keys.iter().copied().collect();
    keys.sort_unstable();
    keys
}
