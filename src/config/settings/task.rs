//! The keys of `[task]`.

use crate::util::text::to_nfc;
use serde::{Deserialize, Deserializer, Serialize};
use std::path::PathBuf;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskSettings {
    pub kind: TaskKind,
    pub train: Option<PathBuf>,
    pub validation: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub input: Option<String>,
    pub target: Option<String>,
    pub reward: Option<String>,
    pub system: Option<String>,
    pub prompt: Option<String>,
    pub prefill: Option<String>,
    #[serde(deserialize_with = "labels")]
    pub labels: Option<Vec<String>>,
    pub pattern: Option<String>,
    pub ignore_case: Option<bool>,
    pub stop: Option<Vec<String>>,
    pub min_new_tokens: Option<usize>,
    pub max_new_tokens: Option<usize>,
    pub shots: Option<usize>,
    pub command: Option<Vec<String>>,
    pub directory: Option<PathBuf>,
    pub timeout: Option<f64>,
    pub python: Option<PathBuf>,
    pub memory_mb: Option<u64>,
    pub sandbox: Option<bool>,
    pub ids: Option<TaskIdRanges>,
}

/// For each split, the first and last `task_id` that it takes from its file.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskIdRanges {
    pub train: Option<[u64; 2]>,
    pub validation: Option<[u64; 2]>,
    pub test: Option<[u64; 2]>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    #[default]
    Choice,
    Exact,
    Number,
    Math,
    MultipleChoice,
    Code,
    Command,
    Chat,
    Text,
}

impl TaskKind {
    /// Whether a row is one input with its target, and not a conversation or a text.
    pub fn has_inputs(self) -> bool {
        !matches!(self, Self::Chat | Self::Text)
    }
}

/// Labels may be written as numbers or booleans, as they may be in the rows.
fn labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let as_text = |label| match label {
        toml::Value::String(text) => Ok(to_nfc(text.trim())),
        toml::Value::Float(number) => Ok(number.to_string()),
        toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok(label.to_string()),
        _ => Err(serde::de::Error::custom("a label must be text or a number")),
    };
    Option::<Vec<_>>::deserialize(deserializer)?.map(|labels| labels.into_iter().map(as_text).collect()).transpose()
}
