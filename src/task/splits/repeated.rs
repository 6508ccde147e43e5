//! The count of the rows that deduplication removed.

use serde::{Deserialize, Serialize};

/// How many rows were left out of each split because they repeat rows of another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RepeatedRows {
    /// The number of training rows that repeat a test or a validation row.
    pub train: usize,
    /// The number of validation rows that repeat a test row, or a row that was trained on.
    pub validation: usize,
    /// The number of test rows that an earlier adapter had learned from.
    pub test: usize,
}

impl RepeatedRows {
    pub(crate) fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// Returns a sentence about the rows that were left out, or `None` if none was.
    pub(crate) fn describe(&self) -> Option<String> {
        if self.is_zero() {
            return None;
        }
        let mut parts = Vec::new();
        if self.train > 0 {
            parts.push(format!("{} training rows that repeat a test or validation row", self.train));
        }
        if self.validation > 0 {
            parts
                .push(format!("{} validation rows that repeat a test row or one that was trained on", self.validation));
        }
        if self.test > 0 {
            parts.push(format!("{} test rows that an adapter had already learned from", self.test));
        }
        Some(format!("Left out: {}.", parts.join("; ")))
    }
}
