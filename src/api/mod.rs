//! The public functions. They fix the backend, so no Burn type shows in a signature.

pub mod backends;
pub(crate) mod doctor;
mod evaluation;
mod model;
mod options;
mod prompt;
mod trainer;

pub(crate) use evaluation::Evaluator;
pub use evaluation::{Evaluation, evaluate};
pub use model::{Model, Scored};
pub use options::GenerateOptions;
pub use prompt::Prompt;
pub(crate) use prompt::{Asked, is_raw};
pub use trainer::{Trainer, train, train_on};

use crate::adapter::esft::ExpertSelection;
use crate::backend::{DefaultBackend, on_thread_pool, open_device};
use crate::config::Config;
use crate::routing::ExpertScores;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The scores of the model's experts on the training rows, and those that a run would select.
pub(crate) fn score_experts(config: &Config, monitor: &dyn Monitor) -> Result<(ExpertScores, ExpertSelection)> {
    let device = open_device::<DefaultBackend>()?;
    on_thread_pool(|| crate::train::expert_selection::score::<DefaultBackend>(config, &device, monitor))
}
