//! Recognising steps that a network has learnt from or was picked by, in whichever file they turn up again.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Record, Splits};
use crate::task::Split;

/// The fingerprints that a network keeps of each split.
const SAMPLE: usize = 256;

/// Fingerprints of steps spread evenly over the training and validation data, the first and the last among them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    train: Vec<u64>,
    validation: Vec<u64>,
}

impl Seen {
    pub fn of(splits: &Splits) -> Self {
        let validation = splits.get(Split::Validation).map(sample).unwrap_or_default();
        Self { train: sample(splits.train()), validation }
    }

    pub fn is_empty(&self) -> bool {
        self.train.is_empty()
    }

    /// The earlier split whose steps are in `record`, so that it may not be called `split`.
    pub fn earlier_use(&self, record: &Record, split: Split) -> Option<Split> {
        for (earlier, sample) in [(Split::Train, &self.train), (Split::Validation, &self.validation)] {
            if earlier == split {
                break;
            }
            let known = HashSet::<&u64>::from_iter(sample);
            if fingerprints(record).any(|fingerprint| known.contains(&fingerprint)) {
                return Some(earlier);
            }
        }
        None
    }
}

/// How many of the steps in `record` are in `other` too.
pub fn shared_steps(record: &Record, other: &Record) -> usize {
    let known = HashSet::<u64>::from_iter(fingerprints(other));
    fingerprints(record).filter(|fingerprint| known.contains(fingerprint)).count()
}

fn sample(record: &Record) -> Vec<u64> {
    let all = Vec::from_iter(fingerprints(record));
    if all.len() <= SAMPLE {
        return all;
    }
    (0..SAMPLE).map(|index| all[index * (all.len() - 1) / (SAMPLE - 1)]).collect()
}

/// A step in which nothing changes has none, since a column at rest looks the same at all times.
fn fingerprints(record: &Record) -> impl Iterator<Item = u64> {
    let steps = record.series.iter().flat_map(|series| series.states.windows(2));
    steps.filter(|states| states[0] != states[1]).map(fingerprint)
}

/// Of the states before and after a step. Their last bits are left out, which a change of units and back may alter.
fn fingerprint(states: &[Vec<f32>]) -> u64 {
    let values = states.iter().flatten();
    let rounded = Vec::from_iter(values.flat_map(|value| (value.to_bits().wrapping_add(1 << 7) >> 8).to_le_bytes()));
    let hash = blake3::hash(&rounded);
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
