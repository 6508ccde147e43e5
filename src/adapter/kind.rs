//! The kinds of adapter.

use serde::{Deserialize, Serialize};

/// The value of `adapter.kind` in a config, and of `kind` in `adapter.json`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdapterKind {
    /// Singular-value fine-tuning. The manual calls such an adapter an expert.
    #[default]
    Svf,
    Lora,
    /// A weighted combination of SVF adapters. It is stored as an SVF adapter.
    Mix,
    /// Full fine-tuning.
    Full,
    /// ESFT: full fine-tuning of selected experts of a sparse model.
    Experts,
    /// A user's [`LinearAdapter`](super::LinearAdapter).
    Custom,
}

impl AdapterKind {
    /// Whether it replaces whole tensors.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::Full | Self::Experts)
    }
}
