//! Generation. The scheduler deals in token ids; this file adds the text.

mod choices;
mod reply_form;
mod sampling;
mod scheduler;
mod score;
mod transitions;

pub use choices::Choices;
pub use reply_form::ReplyForm;
pub use sampling::Sampling;
#[cfg(test)]
pub use scheduler::Completion;
pub use scheduler::{Limits, Request, complete};
pub use score::{SCORED_TOGETHER, decisions, final_values, log_probs, teacher_forced};
use serde::{Deserialize, Serialize};
pub use transitions::read_transitions;

use crate::adapter::Overlay;
use crate::adapter::critic::Transitions;
use crate::backend::Kernels;
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::Decoder;
use crate::monitor::Monitor;

/// What a model answered to one prompt.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// The new text, without a prefilled start, the end token or a stop string.
    pub text: String,
    /// Every new token, the end token included.
    pub token_ids: Vec<u32>,
    /// Why there are no more.
    pub finish_reason: FinishReason,
    /// Of all its tokens, or 0 unless the rules ask for it.
    #[serde(skip)]
    pub(crate) log_prob: f64,
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token, a stop string, or a complete choice.
    Stop,
    /// The limit on new tokens, or the end of the model's context.
    Length,
}

/// A reply as it travels between ranks.
#[derive(Serialize, Deserialize)]
pub struct Sent(String, Vec<u32>, bool, f64);

impl From<Reply> for Sent {
    fn from(Reply { text, token_ids, finish_reason, log_prob }: Reply) -> Self {
        Self(text, token_ids, finish_reason == FinishReason::Stop, log_prob)
    }
}

impl Sent {
    pub fn reply(self) -> Reply {
        let Self(text, token_ids, has_stopped, log_prob) = self;
        Reply {
            text,
            token_ids,
            finish_reason: if has_stopped { FinishReason::Stop } else { FinishReason::Length },
            log_prob,
        }
    }
}

/// What holds for every request of one call.
#[derive(Default)]
pub struct Rules {
    pub sampling: Sampling,
    pub min_new_tokens: usize,
    pub stop: Vec<String>,
    pub choices: Option<Choices>,
    /// The factor with which an overlay's value heads are added to the logits.
    pub beta: f32,
    /// They do not bind choices.
    pub transitions: Transitions,
    /// Whether greedy replies should know their log-probability.
    pub with_log_probs: bool,
}

impl Rules {
    fn first_stop(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|stop| text.find(stop)).min()
    }
}

/// One reply for each request, in order. The ranks share them out.
pub fn generate<B: Kernels>(
    decoder: &Decoder<B>,
    tokenizer: &Tokenizer,
    overlay: &Overlay<B>,
    rules: &Rules,
    requests: Vec<Request>,
    monitor: &dyn Monitor,
) -> Result<Vec<Reply>> {
    let work = |own: &[Request]| {
        Ok(generate_here(decoder, tokenizer, overlay, rules, own.to_vec(), monitor)?
            .into_iter()
            .map(Sent::from)
            .collect())
    };
    Ok(decoder.share(overlay, &requests, work)?.into_iter().map(Sent::reply).collect())
}

/// The same for requests that are this rank's own.
pub fn generate_here<B: Kernels>(
    decoder: &Decoder<B>,
    tokenizer: &Tokenizer,
    overlay: &Overlay<B>,
    rules: &Rules,
    requests: Vec<Request>,
    monitor: &dyn Monitor,
) -> Result<Vec<Reply>> {
    // A token has at least one byte, so a new stop string lies within this many of the last ones.
    let window = rules.stop.iter().map(|stop| stop.len() + 2).max();
    let stops = |tokens: &[u32]| {
        window.is_some_and(|window| {
            rules.first_stop(&tokenizer.decode(&tokens[tokens.len().saturating_sub(window)..])).is_some()
        })
    };
    let limits = Limits::for_model(&decoder.architecture);
    let completions = complete(decoder, overlay, rules, &stops, limits, requests, monitor)?;
    let replies = completions.into_iter().map(|(token_ids, finish_reason, log_prob)| {
        let text = match &rules.choices {
            Some(choices) => choices.label(&token_ids).to_owned(),
            None => {
                let ended = token_ids.last().is_some_and(|last| decoder.architecture.end_tokens.contains(last));
                let mut text = tokenizer.decode(&token_ids[..token_ids.len() - usize::from(ended)]);
                text.truncate(rules.first_stop(&text).unwrap_or(text.len()));
                text
            }
        };
        Reply { text, token_ids, finish_reason, log_prob }
    });
    Ok(replies.collect())
}
