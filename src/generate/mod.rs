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

pub use choices::ChoiceTrie;
pub use decisions::{TargetToken, lm_head_for_targets, target_tokens};
pub use reply::{Completion, FinishReason, Reply};
pub use reply_form::AssistantFormat;
pub use rules::DecodeConfig;
pub use sampling::SamplingParams;
pub use scheduler::{Request, Scheduler, SchedulerConfig, generate_tokens};
pub use score::{SCORE_BATCH_TOKENS, final_values, log_probs, teacher_forced, teacher_forced_per_adapter};
pub use sequence::RequestHandle;
pub use transitions::read_transitions;

use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::data::Tokenizer;
use crate::model::Decoder;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// One reply for each request, in order. The ranks share them out.
pub fn generate<B: TransformerOps>(
    decoder: &Decoder<B>,
    tokenizer: &Tokenizer,
    overlay: &ActiveAdapters<B>,
    rules: &DecodeConfig,
    requests: &[Request],
    monitor: &dyn Monitor,
) -> Result<Vec<Reply>> {
    let (architecture, stops) = (&decoder.config, |tokens: &[u32]| rules.should_stop(tokenizer, tokens));
    let limits = SchedulerConfig::for_model(architecture);
    let completions = decoder.map_data_parallel(overlay, requests, |own| {
        generate_tokens(decoder, overlay, rules, &stops, limits, own, monitor)
    })?;
    Ok(completions
        .into_iter()
        .map(|completion| rules.decode_reply(tokenizer, &architecture.eos_token_ids, completion))
        .collect())
}
