//! The names of the three splits.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One of the parts into which a task's data is split.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Split {
    /// The rows that the model is trained on.
    Train,
    /// The rows that pick the best step.
    Validation,
    /// The rows that are evaluated only once the best step is picked.
    Test,
}

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        })
    }
}
