//! Generation, and the scoring of given tokens.
//!
//! `scheduler` batches requests and deals only in token ids. For each running `sequence`, a `constraint` says which
//! tokens may come next, and the backend samples one. `decode_config` turns the tokens into text. `offline` drives all
//! of that for a list of requests; the server drives the scheduler itself. `classify` answers with a classification
//! head, and generates nothing.

mod assistant_format;
mod choice_trie;
mod classify;
mod constraint;
mod decode_config;
mod json_grammar;
mod json_schema;
mod label_scores;
mod offline;
mod reply;
mod request;
mod scheduler;
mod scheduler_config;
mod score;
mod sequence;
mod target_tokens;
mod transitions;

pub use assistant_format::AssistantFormat;
pub use choice_trie::ChoiceTrie;
pub use classify::{HeadInput, head_completion, head_logits, pooled_states, warn_of_cut_inputs};
pub use decode_config::DecodeConfig;
pub use json_grammar::JsonGrammar;
pub use json_schema::{JsonSchema, normalize_scalar};
pub use label_scores::{LabelScores, score_labels};
pub use offline::{generate, generate_tokens};
pub use reply::{Completion, FinishReason, Reply};
pub use request::Request;
#[cfg(feature = "serve")]
pub use request::RequestHandle;
#[cfg(feature = "serve")]
pub use scheduler::Scheduler;
pub use scheduler_config::SchedulerConfig;
pub use score::{SCORE_BATCH_TOKENS, final_values, log_probs, teacher_forced, teacher_forced_per_adapter};
pub use target_tokens::{TargetToken, lm_head_for_targets, target_tokens};
pub use transitions::read_transitions;
