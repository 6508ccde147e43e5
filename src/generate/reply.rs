//! A finished reply, as tokens and as text.

use serde::{Deserialize, Serialize};

/// What a model answered to one prompt.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// The new text, without a prefilled start, the end token or a stop string. Other special tokens are in it.
    pub text: String,
    /// Every new token, the end token included.
    pub token_ids: Vec<u32>,
    /// Why there are no more.
    pub finish_reason: FinishReason,
}

/// A reply as the scheduler gives it, without its text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub token_ids: Vec<u32>,
    pub finish_reason: FinishReason,
    /// Of all its tokens, or 0 unless the rules ask for it.
    pub log_prob: f64,
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token, a stop string, or a complete choice.
    Stop,
    /// The limit on new tokens, or the end of the model's context.
    Length,
}
