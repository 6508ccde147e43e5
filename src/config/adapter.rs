//! The settings of each kind of adapter, as a type of its own.
//!
//! TOML files and checkpoints hold the flat [`AdapterSettings`], because serde's tagged enums lose the path of an
//! error. [`Settings::adapter_config`] converts it after parsing. The keys that several kinds share, and that say where
//! an adapter goes rather than what it is (`targets`, `layers`, `top_layers`, `start` and `description`), stay in the
//! flat settings.

use std::path::PathBuf;

use super::settings::{AdapterSettings, ExpertScore, Settings};
use crate::adapter::AdapterKind;

/// The adapter that `adapter.kind` selects, with the keys of `[adapter]` that apply to it alone.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum AdapterConfig {
    /// Singular value fine-tuning (SVF): one trained logit for each singular value of a matrix.
    Svf(SvfConfig),
    /// Low-rank adaptation (LoRA).
    Lora(LoraConfig),
    /// A trained weighted sum of frozen adapters.
    Mix(MixConfig),
    /// Full fine-tuning of the model's own tensors.
    Full,
    /// Expert-specialised fine-tuning (ESFT) of a mixture-of-experts model. TOML calls it `experts`.
    Esft(EsftConfig),
    /// An adapter written in Rust, on the matrices of `adapter.targets` and `adapter.layers`.
    Custom,
}

/// The settings of `adapter.kind = "svf"`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct SvfConfig {
    /// The mean of the normal distribution that the initial logits are drawn from.
    pub init_mean: f64,
    /// The standard deviation of that distribution.
    pub init_std: f64,
}

/// The settings of `adapter.kind = "lora"`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The inner size of the product `B A`, which PEFT calls `r`.
    pub rank: usize,
    /// The product is scaled by `alpha / rank`, as with PEFT's `lora_alpha`.
    pub alpha: f64,
    /// The probability that an input of `A` is dropped in training.
    pub dropout: f64,
}

/// The settings of `adapter.kind = "mix"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MixConfig {
    /// The folders of the adapters to mix, or folders that hold such folders.
    pub experts: Vec<PathBuf>,
    /// The initial weight of each adapter. `None` gives equal weights to as many adapters as the folders turn out to
    /// hold.
    pub weights: Option<Vec<f64>>,
    /// Whether each matrix has its own set of weights, rather than one set for the whole model.
    pub per_matrix: bool,
    /// Whether each set of weights is divided by the sum of its absolute values.
    pub normalize: bool,
}

/// The settings of `adapter.kind = "experts"`, which also say what `adapter.targets = "selected"` selects.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct EsftConfig {
    /// An `expert_cfg.json` that lists the experts to train. Without one they are scored on the training rows.
    pub selection: Option<PathBuf>,
    /// How the experts are scored.
    pub score: ExpertScore,
    /// The best experts of a layer are selected until their scores add up to this.
    pub threshold: f64,
    /// The number of training tokens that the scores are measured on.
    pub score_tokens: usize,
    /// Whether the shared experts are trained too. `None` follows the selection's file.
    pub shared_experts: Option<bool>,
    /// Whether all that is not an expert is trained too. `None` follows the selection's file.
    pub non_expert_modules: Option<bool>,
}

impl AdapterSettings {
    /// Returns the keys that select the experts of a mixture-of-experts model.
    pub fn esft_config(&self) -> EsftConfig {
        EsftConfig {
            selection: self.selection.clone(),
            score: self.score,
            threshold: self.threshold.unwrap_or(self.score.default_threshold()),
            score_tokens: self.score_tokens,
            shared_experts: self.shared_experts,
            non_expert_modules: self.non_expert_modules,
        }
    }
}

impl Settings {
    /// Returns the settings of the adapter that `adapter.kind` selects, with their defaults resolved.
    pub fn adapter_config(&self) -> AdapterConfig {
        let adapter = &self.adapter;
        match adapter.kind {
            AdapterKind::Svf => {
                AdapterConfig::Svf(SvfConfig { init_mean: adapter.init_mean, init_std: adapter.init_std })
            }
            AdapterKind::Lora => {
                AdapterConfig::Lora(LoraConfig { rank: adapter.rank, alpha: adapter.alpha, dropout: adapter.dropout })
            }
            AdapterKind::Mix => AdapterConfig::Mix(MixConfig {
                experts: adapter.experts.clone(),
                weights: adapter.weights.clone(),
                per_matrix: adapter.per_matrix,
                normalize: adapter.normalize,
            }),
            AdapterKind::Full => AdapterConfig::Full,
            AdapterKind::Experts => AdapterConfig::Esft(adapter.esft_config()),
            AdapterKind::Custom => AdapterConfig::Custom,
        }
    }
}
