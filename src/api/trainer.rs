//! Training from Rust, with the objective and the adapter of a config or with your own.

use std::fmt;
use std::path::Path;

use burn::backend::Autodiff;

use crate::adapter::{CustomAdapter, LinearAdapter};
use crate::config::Config;
use crate::method::Objective;
use crate::train::backends::{Backend, Preferred};
use crate::train::{Extensions, Start, Summary};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Trains an adapter on a language model.
///
/// The config names the model, the data, the metric and the optimiser's settings. The trainer owns the steps, gradient
/// accumulation and checkpointing, the ranks, validation, checkpoints, resuming, and the final comparison with the base
/// model. The loss and the adapter are those of the config, unless you give your own.
///
/// ```no_run
/// use temper::{Config, Start, Trainer};
///
/// let config = Config::load("configs/quickstart.toml", &[])?;
/// let summary = Trainer::new(&config).fit("runs/support", Start::ResumeOrNew, &())?;
/// println!("{:+.3} ({:+.3} to {:+.3})", summary.difference.mean, summary.difference.low, summary.difference.high);
/// # Ok::<(), temper::Error>(())
/// ```
pub struct Trainer<'a, B: Backend = Preferred> {
    config: &'a Config,
    extensions: Extensions<'a, B::Burn>,
}

impl<B: Backend> fmt::Debug for Trainer<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("backend", &B::name()).finish_non_exhaustive()
    }
}

impl<'a> Trainer<'a> {
    /// Makes a trainer on the backend that the crate's features select.
    pub fn new(config: &'a Config) -> Self {
        Self::new_on(config)
    }
}

impl<'a, B: Backend> Trainer<'a, B> {
    /// Makes a trainer on the backend `B`.
    pub fn new_on(config: &'a Config) -> Self {
        Self { config, extensions: Extensions::default() }
    }

    /// Replaces the loss. The config's `method.kind` then only says in which form the objective gets the rows: see
    /// [`StepContext`](crate::StepContext).
    pub fn with_objective(mut self, objective: impl Objective<Autodiff<B::Burn>> + 'a) -> Self {
        self.extensions.objective = Some(Box::new(objective));
        self
    }

    /// Gives the adapter for a config with `adapter.kind = "custom"`.
    pub fn with_adapter(mut self, adapter: impl LinearAdapter) -> Self {
        self.extensions.adapter = Some(CustomAdapter::new(adapter));
        self
    }

    /// Trains, and writes the run to the folder `out`.
    pub fn fit(self, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
        B::train(self.config, self.extensions, out.as_ref(), start, monitor)
    }
}

/// Trains the adapter that `config` describes, and writes the run to the folder `out`. It is short for
/// `Trainer::new(config).fit(out, start, monitor)`.
pub fn train(config: &Config, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
    Trainer::new(config).fit(out, start, monitor)
}

/// Does what [`train`] does, on the backend `B`.
pub fn train_on<B: Backend>(
    config: &Config,
    out: impl AsRef<Path>,
    start: Start,
    monitor: &dyn Monitor,
) -> Result<Summary> {
    Trainer::<B>::new_on(config).fit(out, start, monitor)
}
