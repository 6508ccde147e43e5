//! Generation, and the scoring of given tokens.
//!
//! `scheduler` batches requests and deals only in token ids. For each running `sequence`, a `constraint` says which
//! tokens may come next, and the backend samples one. `decode_config` turns the tokens into text. `offline` drives all
//! of that for a list of requests; the server drives the scheduler itself.

mod assistant_format;
mod choice_trie;
mod constraint;
mod decode_config;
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
pub use decode_config::DecodeConfig;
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
