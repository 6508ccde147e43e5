//! The value of a metric on a split.

use serde::{Deserialize, Serialize};

/// The mean of a metric over some rows.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The mean, which is a fraction from 0 to 1, a reward or a loss.
    pub score: f64,
    /// The number of rows.
    pub n: usize,
}
