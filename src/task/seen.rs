//! The rows that an adapter has learned from. A run's folder keeps their hashes, so that no later figure rests on them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::repeats::RowKey;
use crate::config::RUN_METRICS;
use crate::util::error::Result;
use crate::util::files::{read_text, read_versioned, write_versioned};

const VERSION: u64 = 1;

#[derive(Debug, Clone, Default)]
pub struct SeenRows {
    /// Trained on, by the adapter or by one that it was made from.
    pub train: HashSet<RowKey>,
    /// Used to pick the step.
    pub validation: HashSet<RowKey>,
    /// The steps that those rows picked among. They are counted in a run's log, and are no part of the record.
    pub candidates: usize,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    train: Vec<RowKey>,
    validation: Vec<RowKey>,
}

impl SeenRows {
    /// It lies beside the adapter's folder and not in it, because hashes would let whoever gets the adapter check a guess
    /// at a training row.
    pub const FILE: &str = "seen_rows.json";

    pub fn extend(&mut self, other: Self) {
        self.train.extend(other.train);
        self.validation.extend(other.validation);
        self.candidates += other.candidates;
    }

    /// The run folder around an adapter's `folder`, if it lies in one.
    pub fn run_folder(folder: &Path) -> Option<PathBuf> {
        let folder = folder.canonicalize().ok().filter(|folder| folder.ends_with("adapter"))?;
        folder.parent().map(Path::to_owned)
    }

    /// The validations after step 0 in the log of the `run` folder.
    pub fn count_candidates(run: &Path) -> usize {
        let log = read_text(&run.join(RUN_METRICS)).unwrap_or_default();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        lines.filter(|line| line["split"].is_string() && line["step"] != 0).count()
    }

    /// `None` if `folder` has no record.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let remedy = "copy it again, or have its run write it anew with `temper train --resume`";
        let Stored { train, validation } = read_versioned(&path, VERSION, remedy)?;
        Ok(Some(Self {
            train: train.into_iter().collect(),
            validation: validation.into_iter().collect(),
            candidates: 0,
        }))
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let sorted = |keys: &HashSet<RowKey>| {
            let mut keys = Vec::from_iter(keys.iter().copied());
            keys.sort_unstable();
            keys
        };
        let stored = Stored { train: sorted(&self.train), validation: sorted(&self.validation) };
        write_versioned(&folder.join(Self::FILE), VERSION, &stored)
    }
}
