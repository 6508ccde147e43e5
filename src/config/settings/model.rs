//! The keys of `[model]`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::backend::WeightDtype;
use serde_json::{Map, Value};

/// The value of `model.template` that selects the built-in chat template for base models.
pub const PLAIN_TEMPLATE: &str = "plain";

/// The model to start from, and how it is loaded.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    /// A folder, or a name on the Hugging Face Hub.
    pub source: String,
    /// The number format of the frozen weights.
    pub precision: Precision,
    /// Where the weights come from.
    pub init: WeightInit,
    /// The chat template: [`PLAIN_TEMPLATE`] or a Jinja file. `None` is the model's own.
    pub template: Option<PathBuf>,
    /// The date for chat templates that print one, such as `2026-01-31`. `None` is the day that the run begins.
    pub template_date: Option<String>,
    /// Further variables for the chat template, such as `enable_thinking`.
    pub template_variables: Option<Map<String, Value>>,
    /// The gigabytes of KV cache that the sequences which are generated together may take. `None` follows the device.
    pub kv_cache_gb: Option<f64>,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            source: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            precision: Precision::Auto,
            init: WeightInit::Pretrained,
            template: None,
            template_date: None,
            template_variables: None,
            kv_cache_gb: None,
        }
    }
}

/// Where a model's weights come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightInit {
    /// From its checkpoint.
    Pretrained,
    /// From a random initialisation, with only its config and tokenizer read.
    Random,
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
    /// 8-bit integers: half the memory again, for a small loss of accuracy.
    Int8,
    /// 4-bit integers in groups: little more than half the memory of `Int8`, for a loss that small models feel.
    Int4,
}

impl Precision {
    /// Returns the dtype of the weights, or `None` if that depends on the checkpoint.
    pub(crate) fn weight_dtype(self) -> Option<WeightDtype> {
        match self {
            Self::Auto => None,
            Self::F32 => Some(WeightDtype::F32),
            Self::Bf16 => Some(WeightDtype::Bf16),
            Self::Int8 => Some(WeightDtype::Int8),
            Self::Int4 => Some(WeightDtype::Int4),
        }
    }

    pub(crate) fn of(dtype: WeightDtype) -> Self {
        match dtype {
            WeightDtype::F32 => Self::F32,
            WeightDtype::Bf16 => Self::Bf16,
            WeightDtype::Int8 => Self::Int8,
            WeightDtype::Int4 => Self::Int4,
        }
    }
}
