//! The keys of `[adapter]`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::adapter::{AdapterKind, Targets};

/// The keys of every kind of adapter. Those of one kind are documented on its own type, in `config/adapter.rs`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdapterSettings {
    /// What is trained.
    pub kind: AdapterKind,
    /// The requests that the adapter is for, which dispatch reads.
    pub description: Option<String>,
    /// The folder of an adapter to go on training from.
    pub start: Option<PathBuf>,
    /// Whether a classification head names the labels, which the model would otherwise generate.
    pub head: bool,
    /// The matrices of a layer that are adapted, like PEFT's `target_modules`.
    pub targets: Targets,
    /// The layers that are adapted, counted from 0. `None` is all.
    pub layers: Option<Vec<usize>>,
    /// Limits the adapted layers to so many of the last. Under ILQL, 0 trains only the value heads.
    pub top_layers: Option<usize>,

    // The keys of `SvfConfig`.
    pub init_mean: f64,
    pub init_std: f64,

    // The keys of `LoraConfig`.
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,

    // The keys of `MixConfig`.
    pub experts: Vec<PathBuf>,
    pub weights: Option<Vec<f64>>,
    pub per_matrix: bool,
    pub normalize: bool,

    // The keys of `EsftConfig`.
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
            head: false,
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
    /// Returns whether some of the model's own weights are trained.
    pub(crate) fn trains_weights(&self) -> bool {
        self.kind.is_dense() && self.top_layers != Some(0)
    }

    /// Returns whether only some experts of a mixture-of-experts model are adapted.
    pub fn selects_experts(&self) -> bool {
        self.kind == AdapterKind::Experts || self.targets == Targets::Selected
    }
}

/// How ESFT scores the experts of a mixture-of-experts model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExpertScore {
    /// The token selection ratio: the share of the routing choices that go to the expert.
    Token,
    /// The average gate score: the expert's share of the routing weights.
    Gate,
}

impl ExpertScore {
    /// Returns the threshold that the ESFT paper uses with this score.
    pub(crate) fn default_threshold(self) -> f64 {
        match self {
            Self::Token => 0.2,
            Self::Gate => 0.1,
        }
    }
}
