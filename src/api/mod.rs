//! The public functions. They fix the backend, so no Burn type shows in a signature.

pub mod backends;
mod evaluation;
mod model;
mod options;
mod prompt;

use std::path::Path;

use backends::{Backend, Preferred};
pub(crate) use evaluation::Evaluator;
pub use evaluation::{Evaluation, evaluate};
pub use model::{Model, Scored};
pub use options::GenerateOptions;
pub use prompt::Prompt;
pub(crate) use prompt::{Asked, is_raw};

use crate::adapter::esft::Selection;
use crate::backend::{Selected, in_pool, open_device};
use crate::config::Config;
use crate::error::Result;
use crate::monitor::Monitor;
use crate::routing::Scores;
use crate::train::{Start, Summary};

/// Trains the adapter that `config` describes, and writes the run to the folder `out`.
pub fn train(config: &Config, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
    // Not generic, so that it is compiled with this crate and not with each that calls it.
    fn inner(config: &Config, out: &Path, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
        train_on::<Preferred>(config, out, start, monitor)
    }
    inner(config, out.as_ref(), start, monitor)
}

/// [`train`] on a chosen backend.
pub fn train_on<B: Backend>(
    config: &Config,
    out: impl AsRef<Path>,
    start: Start,
    monitor: &dyn Monitor,
) -> Result<Summary> {
    let (out, device) = (out.as_ref(), open_device::<B::Kernels>()?);
    in_pool(|| crate::train::train::<B::Kernels>(config, out, start, device, monitor))
}

/// The scores of the model's experts on the training rows, and those that a run would select.
pub(crate) fn score_experts(config: &Config, monitor: &dyn Monitor) -> Result<(Scores, Selection)> {
    let device = open_device::<Selected>()?;
    in_pool(|| crate::train::selection::score::<Selected>(config, &device, monitor))
}
