//! What a network remembers of its training and validation data, so that they cannot later pass for held-out data.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::fingerprint::step_fingerprints;
use super::record::Record;
use super::splits::Splits;
use crate::task::Split;

/// The number of fingerprints that a network keeps of each split.
const SAMPLE_SIZE: usize = 256;

/// Fingerprints of time steps spread evenly over the training and validation data, the first and the last among them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SeenSteps {
    train: Vec<u64>,
    validation: Vec<u64>,
}

impl SeenSteps {
    pub fn from_splits(splits: &Splits) -> Self {
        let validation = splits.get(Split::Validation).map(sample_fingerprints).unwrap_or_default();
        Self { train: sample_fingerprints(splits.train()), validation }
    }

    pub fn is_empty(&self) -> bool {
        self.train.is_empty()
    }

    /// Returns the split before `split` whose steps are in `record`, which may therefore not serve as `split`.
    pub fn leaked_split(&self, record: &Record, split: Split) -> Option<Split> {
        for (earlier, sample) in [(Split::Train, &self.train), (Split::Validation, &self.validation)] {
            if earlier == split {
                break;
            }
            let seen: HashSet<&u64> = sample.iter().collect();
            if step_fingerprints(record).any(|fingerprint| seen.contains(&fingerprint)) {
                return Some(earlier);
            }
        }
        None
    }
}

fn sample_fingerprints(record: &Record) -> Vec<u64> {
    let all: Vec<u64> = step_fingerprints(record).collect();
    if all.len() <= SAMPLE_SIZE {
        return all;
    }
    (0..SAMPLE_SIZE).map(|index| all[index * (all.len() - 1) / (SAMPLE_SIZE - 1)]).collect()
}
