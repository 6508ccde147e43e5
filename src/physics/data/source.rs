//! The labels by which series are grouped when they are scored.

use std::fmt;
use std::sync::Arc;

use serde::{Serialize, Serializer};

/// Where a series comes from, such as a site or a simulation.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Number(i64),
    Name(Arc<str>),
}

impl Default for Source {
    fn default() -> Self {
        Self::Number(0)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Name(name) => write!(f, "{name}"),
        }
    }
}

/// A source is serialised as text, since it is a key in JSON.
impl Serialize for Source {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
