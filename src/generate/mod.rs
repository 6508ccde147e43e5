//! Generation. The scheduler deals in token ids; this file adds the text.

mod choices;
mod reply_form;
mod sampling;
mod scheduler;
mod score;
mod sequence;
mod transitions;

pub use choices::Choices;
pub use reply_form::ReplyForm;
pub use sampling::Sampling;
pub use scheduler::{Completion, Limits, Request, Scheduler, complete};
pub use score::{SCORED_TOGETHER, decisions, final_values, log_probs, teacher_forced};
pub use sequence::Ticket;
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

    /// Whether a reply has just reached a stop string.
    pub fn stops(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> bool {
        // A token has at least one byte, so a new stop string lies within this many of the last ones.
        let window = self.stop.iter().map(|stop| stop.len() + 2).max();
        window.is_some_and(|window| {
            self.first_stop(&tokenizer.decode(&tokens[tokens.len().saturating_sub(window)..])).is_some()
        })
    }

    pub fn reply(
        &self,
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        (token_ids, finish_reason, log_prob): Completion,
    ) -> Reply {
        let text = match &self.choices {
            Some(choices) => choices.label(&token_ids).to_owned(),
            None => {
                let ended = token_ids.last().is_some_and(|last| end_tokens.contains(last));
                let mut text = tokenizer.decode(&token_ids[..token_ids.len() - usize::from(ended)]);
                text.truncate(self.first_stop(&text).unwrap_or(text.len()));
                text
            }
        };
        Reply { text, token_ids, finish_reason, log_prob }
    }

    /// The start of an unfinished reply's text that no later token can change. Half a character, or what may yet become
    /// a stop string, is held back.
    pub fn settled(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
        let text = if self.choices.is_some() { String::new() } else { tokenizer.decode(tokens) };
        let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let is_open = |&(at, _): &(usize, char)| {
            self.stop.iter().any(|stop| stop.starts_with(&text[at..]) || text[at..].starts_with(stop))
        };
        text[..text.char_indices().find(is_open).map_or(text.len(), |(at, _)| at)].to_owned()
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
    let (architecture, stops) = (&decoder.architecture, |tokens: &[u32]| rules.stops(tokenizer, tokens));
    let completions = complete(decoder, overlay, rules, &stops, Limits::for_model(architecture), requests, monitor)?;
    Ok(completions.into_iter().map(|completion| rules.reply(tokenizer, &architecture.end_tokens, completion)).collect())
}
