//! Training. Everything is checked first, and then one loop owns the steps, validation, checkpoints and the final test.
//!
//! `setup` turns a config into a run of a language model, `train_loop` runs it, `lm_task` says what a step and a
//! validation are, and `accumulate` turns an objective into gradients.

mod accumulate;
mod adapter_plan;
mod adapter_targets;
mod any_objective;
pub mod backends;
mod bare_steps;
mod changes;
pub mod checkpoint;
pub mod classifier;
pub mod expert_selection;
mod extensions;
mod gradient_step;
mod ilql_setup;
mod label_report;
mod label_review;
mod lm_finish;
mod lm_identity;
mod lm_task;
mod memory;
mod mix_components;
mod optimization;
mod overview;
mod policy_forward;
pub mod probe;
mod redraw;
mod reward_problems;
mod rollout_log;
mod rollout_metrics;
mod rollout_report;
mod rollouts;
pub mod run_dir;
pub mod run_identity;
mod run_plan;
pub mod sampler;
mod search_step;
mod setup;
mod start_adapter;
mod step_metrics;
mod summary;
mod teacher_setup;
pub mod train_data;
pub mod train_loop;

pub use accumulate::{MicroBatching, accumulate_gradients};
pub use any_objective::ObjectiveBatch;
pub use bare_steps::BareSteps;
pub use extensions::Extensions;
pub use lm_identity::LmIdentity;
pub use policy_forward::TrainedModel;
pub use run_dir::Start;
pub use run_plan::DEFAULT_GENERATE_ROWS;
pub use setup::train;
#[cfg(feature = "physics")]
pub use step_metrics::StepMetrics;
pub use summary::{BaselineScore, Diagnostics, ForecastScore, ReplyCounts, RowCounts, Summary};
pub use teacher_setup::{TeacherFiles, load_teacher};
