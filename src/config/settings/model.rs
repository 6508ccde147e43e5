//! The keys of `[model]`.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The name of the chat format for base models.
pub const PLAIN_TEMPLATE: &str = "plain";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    pub source: String,
    pub precision: Precision,
    pub init: WeightInit,
    /// [`PLAIN`], or a file.
    pub template: Option<PathBuf>,
    pub template_date: Option<String>,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            source: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            precision: Precision::Auto,
            init: WeightInit::Pretrained,
            template: None,
            template_date: None,
        }
    }
}

/// Where a model's weights come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightInit {
    Pretrained,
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
}
