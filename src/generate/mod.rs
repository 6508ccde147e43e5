//! Generation. The scheduler deals in token ids; this file adds the text.

mod choices;
mod reply;
mod reply_form;
mod rules;
mod sampling;
mod scheduler;
mod score;
mod sequence;
mod transitions;

pub use choices::Choices;
pub use reply::{FinishReason, Reply};
pub use reply_form::ReplyForm;
pub use rules::Rules;
pub use sampling::Sampling;
pub use scheduler::{Completion, Limits, Request, Scheduler, complete};
pub use score::{SCORED_TOGETHER, decisions, final_values, log_probs, teacher_forced};
pub use sequence::Ticket;
use serde::{Deserialize, Serialize};
pub use transitions::read_transitions;

use crate::adapter::Overlay;
use crate::backend::Kernels;
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::Decoder;
use crate::monitor::Monitor;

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
