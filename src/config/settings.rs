//! The keys of a config and their defaults. `docs/configuration.md` explains each.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};

use crate::adapter::{AdapterKind, Targets};
use crate::backend::head::KlDirection;

pub const VERSION: u64 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub format_version: Option<u64>,
    pub seed: u64,
    pub model: ModelSettings,
    pub task: TaskSettings,
    pub adapter: AdapterSettings,
    pub method: MethodSettings,
    pub train: TrainSettings,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    pub source: String,
    pub precision: Precision,
    pub template_date: Option<String>,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self { source: "HuggingFaceTB/SmolLM2-135M-Instruct".into(), precision: Precision::Auto, template_date: None }
    }
}

/// The number format of a model's frozen weights. Everything that is trained is f32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// The checkpoint's own values, unrounded: bf16 for bf16, and f32 for f32 and f16.
    #[default]
    Auto,
    /// 32-bit floats.
    F32,
    /// 16-bit brain floats: half the memory, and faster.
    Bf16,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskSettings {
    pub kind: TaskKind,
    pub train: Option<PathBuf>,
    pub validation: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub input: Option<String>,
    pub target: Option<String>,
    pub system: Option<String>,
    pub prompt: Option<String>,
    pub prefill: Option<String>,
    #[serde(deserialize_with = "labels")]
    pub labels: Option<Vec<String>>,
    pub pattern: Option<String>,
    pub ignore_case: Option<bool>,
    pub stop: Option<Vec<String>>,
    pub max_new_tokens: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    #[default]
    Choice,
    Exact,
    Number,
}

/// Labels may be written as numbers or booleans, as they may be in the rows.
fn labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let as_text = |label| match label {
        toml::Value::String(text) => Ok(text.trim().to_owned()),
        toml::Value::Float(number) => Ok(number.to_string()),
        toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok(label.to_string()),
        _ => Err(serde::de::Error::custom("a label must be text or a number")),
    };
    Option::<Vec<_>>::deserialize(deserializer)?.map(|labels| labels.into_iter().map(as_text).collect()).transpose()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdapterSettings {
    pub kind: AdapterKind,
    pub targets: Targets,
    pub layers: Option<Vec<usize>>,
    pub init_mean: f64,
    pub init_std: f64,
}

impl Default for AdapterSettings {
    fn default() -> Self {
        Self { kind: AdapterKind::Svf, targets: Targets::Mlp, layers: None, init_mean: 0.1, init_std: 0.01 }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MethodSettings {
    pub kind: MethodKind,
    pub samples: usize,
    pub temperature: Option<f64>,
    pub baseline: Option<Baseline>,
    pub normalize_rewards: bool,
    pub reward_clip: Option<f64>,
    pub kl: f64,
    pub kl_direction: KlDirection,
    pub entropy: Option<f64>,
}

impl Default for MethodSettings {
    fn default() -> Self {
        Self {
            kind: MethodKind::Reinforce,
            samples: 8,
            temperature: None,
            baseline: None,
            normalize_rewards: false,
            reward_clip: None,
            kl: 0.0,
            kl_direction: KlDirection::PolicyBase,
            entropy: None,
        }
    }
}

/// One sample for each prompt selects the paper's recipe: greedy, and without a baseline.
impl MethodSettings {
    pub fn temperature(&self) -> f64 {
        self.temperature.unwrap_or(if self.samples == 1 { 0.0 } else { 1.0 })
    }

    pub fn baseline(&self) -> Baseline {
        self.baseline.unwrap_or(if self.samples == 1 { Baseline::None } else { Baseline::LeaveOneOut })
    }

    /// Without a bonus, sampled choices soon settle on a few labels and stop trying the others. Free replies get
    /// none, since it would pay them for rambling.
    pub fn entropy(&self, task: TaskKind) -> f64 {
        self.entropy.unwrap_or(if self.samples > 1 && task == TaskKind::Choice { 0.3 } else { 0.0 })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MethodKind {
    Reinforce,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Baseline {
    LeaveOneOut,
    None,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainSettings {
    pub steps: usize,
    pub batch_size: usize,
    pub learning_rate: f64,
    pub max_grad_norm: f64,
    pub max_length: usize,
    pub micro_batch_tokens: usize,
    pub eval_every: usize,
    pub checkpoint_every: usize,
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            steps: 100,
            batch_size: 16,
            learning_rate: 0.01,
            max_grad_norm: 1.0,
            max_length: 1024,
            micro_batch_tokens: 1024,
            eval_every: 20,
            checkpoint_every: 10,
        }
    }
}
