//! The keys of `[adapter]`.

use crate::adapter::{AdapterKind, Targets};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdapterSettings {
    pub kind: AdapterKind,
    pub description: Option<String>,
    pub start: Option<PathBuf>,
    pub targets: Targets,
    pub layers: Option<Vec<usize>>,
    pub top_layers: Option<usize>,
    pub init_mean: f64,
    pub init_std: f64,
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub experts: Vec<PathBuf>,
    pub weights: Option<Vec<f64>>,
    pub per_matrix: bool,
    pub normalize: bool,
    pub selection: Option<PathBuf>,
    pub score: ExpertScore,
    pub threshold: Option<f64>,
    pub score_tokens: usize,
    pub shared_experts: Option<bool>,
    pub non_expert_modules: Option<bool>,
}

impl Default for AdapterSettings {
    fn default() -> Self {
        Self {
            kind: AdapterKind::Svf,
            description: None,
            start: None,
            targets: Targets::Mlp,
            layers: None,
            top_layers: None,
            init_mean: 0.1,
            init_std: 0.01,
            rank: 8,
            alpha: 16.0,
            dropout: 0.0,
            experts: Vec::new(),
            weights: None,
            per_matrix: false,
            normalize: true,
            selection: None,
            score: ExpertScore::Token,
            threshold: None,
            score_tokens: 8192,
            shared_experts: None,
            non_expert_modules: None,
        }
    }
}

impl AdapterSettings {
    /// Whether only some experts of a sparse model are adapted.
    pub fn selects_experts(&self) -> bool {
        self.kind == AdapterKind::Experts || self.targets == Targets::Selected
    }
}

/// How the experts of a sparse model are scored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpertScore {
    Token,
    Gate,
}

impl ExpertScore {
    /// That of the ESFT paper.
    pub fn default_threshold(self) -> f64 {
        if self == Self::Token { 0.2 } else { 0.1 }
    }
}
