//! Generation. The scheduler deals in token ids; this file adds the text.

mod choices;
mod decisions;
mod reply;
mod reply_form;
mod rules;
mod sampling;
mod scheduler;
mod score;
mod sequence;
mod transitions;

pub use choices::Choices;
pub use decisions::{Decision, decisions, outcomes};
pub use reply::{Completion, FinishReason, Reply};
pub use reply_form::ReplyForm;
pub use rules::Rules;
pub use sampling::Sampling;
pub use scheduler::{Limits, Request, Scheduler, complete};
pub use score::{SCORED_TOGETHER, final_values, log_probs, scores_by_member, teacher_forced};
pub use sequence::Ticket;
pub use transitions::read_transitions;

use crate::adapter::Overlay;
use crate::backend::Kernels;
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::Decoder;
use crate::monitor::Monitor;

/// One reply for each request, in order. The ranks share them out.
pub fn generate<B: Kernels>(
    decoder: &Decoder<B>,
    tokenizer: &Tokenizer,
    overlay: &Overlay<B>,
    rules: &Rules,
    requests: &[Request],
    monitor: &dyn Monitor,
) -> Result<Vec<Reply>> {
    let (architecture, stops) = (&decoder.architecture, |tokens: &[u32]| rules.stops(tokenizer, tokens));
    let limits = Limits::for_model(architecture);
    let completions =
        decoder.share(overlay, requests, |own| complete(decoder, overlay, rules, &stops, limits, own, monitor))?;
    Ok(completions.into_iter().map(|completion| rules.reply(tokenizer, &architecture.end_tokens, completion)).collect())
}
