//! The three parts of any data.

use serde::{Deserialize, Serialize};
use std::fmt;

/// A part of a task's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Split {
    /// Learned from.
    Train,
    /// Picks the best step.
    Validation,
    /// Looked at only once the best step is picked.
    Test,
}

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["train", "validation", "test"][*self as usize])
    }
}
