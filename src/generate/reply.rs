//! A finished reply, as tokens and as text.

use serde::{Deserialize, Serialize};

use super::token_log_probs::TokenLogProbs;

/// What a model answered to one prompt.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
#[doc(alias = "Completion")]
pub struct Reply {
    /// The new text, without a prefilled start, the end token or a stop string. Other special tokens are in it.
    pub text: String,
    /// Every new token, the end token included.
    pub token_ids: Vec<u32>,
    /// Why generation ended.
    pub finish_reason: FinishReason,
}

/// A reply as the scheduler returns it, before it is decoded to text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub token_ids: Vec<u32>,
    pub finish_reason: FinishReason,
    /// The sum of the log-probabilities of its tokens, or 0 unless `DecodeConfig::with_log_probs` asks for it.
    pub log_prob: f64,
    /// One entry for each token, or none unless `DecodeConfig::top_log_probs` asks for them.
    pub token_log_probs: Vec<TokenLogProbs>,
}

impl Completion {
    /// Returns the completion of a reply that came to its end, without log-probabilities.
    pub fn stopped(token_ids: Vec<u32>) -> Self {
        Self { token_ids, finish_reason: FinishReason::Stop, log_prob: 0.0, token_log_probs: Vec::new() }
    }
}

/// A reply that is still being generated. It is empty until its first token has been sampled.
#[derive(Clone, Copy, Default)]
pub struct PartialReply<'a> {
    pub token_ids: &'a [u32],
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub token_log_probs: &'a [TokenLogProbs],
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The reply reached an end token or a stop string, or completed a choice.
    Stop,
    /// The reply reached the limit on new tokens, or the end of the model's context.
    Length,
}
