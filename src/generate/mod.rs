//! Generation, and the scoring of given tokens.
//!
//! `scheduler` runs the batches that `batch_planner` makes of the requests, and deals only in token ids. For each
//! running `sequence`, a `constraint` says which tokens may come next, and the backend samples one. `decode_config`
//! turns the tokens into text, and `text_stream` does so as they come. `offline` drives all of that for a list of
//! requests; the server and a chat drive the scheduler themselves. `classify` answers with a classification head, and
//! generates nothing.

mod assistant_format;
mod batch_planner;
mod choice_trie;
mod classify;
mod constraint;
mod decode_config;
mod json_grammar;
mod json_schema;
mod label_scores;
mod offline;
mod reply;
mod reply_rules;
mod request;
mod scheduler;
mod scheduler_config;
mod score;
mod sequence;
mod target_tokens;
mod text_stream;
mod token_log_probs;
mod transitions;

pub use assistant_format::AssistantFormat;
pub use choice_trie::ChoiceTrie;
pub use classify::{HeadInput, head_completion, head_logits, pooled_states, warn_of_cut_inputs};
pub use decode_config::DecodeConfig;
pub use json_grammar::JsonGrammar;
pub use json_schema::{JsonSchema, normalize_scalar, read_schema};
pub use label_scores::{LabelScores, score_labels};
pub use offline::{generate, generate_tokens};
pub use reply::{Completion, FinishReason, Reply};
pub use reply_rules::ReplyRules;
pub use request::{Request, RequestHandle};
pub use scheduler::Scheduler;
pub use scheduler_config::SchedulerConfig;
#[cfg(any(test, feature = "serve"))]
pub use scheduler_config::SchedulingPolicy;
pub use score::{SCORE_BATCH_TOKENS, final_values, log_probs, teacher_forced, teacher_forced_per_adapter};
pub use target_tokens::{TargetToken, lm_head_for_targets, target_tokens};
pub use text_stream::TextStream;
pub use transitions::read_transitions;
#[cfg(feature = "serve")]
pub use {
    batch_planner::SchedulerLoad,
    reply::PartialReply,
    reply_rules::ToolCallRules,
    token_log_probs::{ScoredToken, TokenLogProbs},
};
