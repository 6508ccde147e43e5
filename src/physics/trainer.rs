//! The public entry points for training column physics.

use std::path::Path;

use super::config::Config;
use super::eval::EvalReport;
use super::network::CustomNetwork;
use super::training;
use crate::backend::{on_thread_pool, open_device};
use crate::train::backends::{Backend, Preferred};
use crate::train::{Start, Summary};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Trains a network through rollouts, with validation, checkpoints, resuming and a final evaluation.
///
/// The network is the built-in MLP unless [`Trainer::with_network`] gives another. [`CustomNetwork`] has an example.
#[derive(Debug)]
pub struct Trainer<'a, B: Backend = Preferred> {
    config: &'a Config,
    network: Option<&'a CustomNetwork<B>>,
}

impl<'a> Trainer<'a> {
    /// Returns a trainer for the run that `config` describes, on the [`Preferred`] backend.
    pub fn new(config: &'a Config) -> Self {
        Self::new_on(config)
    }
}

impl<'a, B: Backend> Trainer<'a, B> {
    /// Returns a trainer for the run that `config` describes, on the backend `B`.
    pub fn new_on(config: &'a Config) -> Self {
        Self { config, network: None }
    }

    /// Trains `network` in place of the built-in one. The run can be resumed only with the same network.
    #[must_use]
    pub fn with_network(self, network: &'a CustomNetwork<B>) -> Self {
        Self { network: Some(network), ..self }
    }

    /// Trains the network, and writes the run with its evaluation to the folder `out`.
    ///
    /// The summary's metric is `error`, of which less is better, and its base is the same scheme without the network.
    pub fn fit(self, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
        let (summary, _) = self.fit_and_report(out.as_ref(), start, monitor)?;
        Ok(summary)
    }

    /// Trains as [`Self::fit`] does, and also returns the final evaluation.
    pub(crate) fn fit_and_report(
        self,
        out: &Path,
        start: Start,
        monitor: &dyn Monitor,
    ) -> Result<(Summary, EvalReport)> {
        let config = self.config;
        let custom = self.network.map(|network| network.definition.as_ref());
        let device = open_device::<B::Burn>()?;
        on_thread_pool(|| match custom {
            Some(definition) => training::train_network(config, definition, out, start, device, monitor),
            None => training::train::<B::Burn>(config, out, start, device, monitor),
        })
    }
}

/// Trains the built-in network on the [`Preferred`] backend. It is short for `Trainer::new(config).fit(..)`.
pub fn train(config: &Config, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
    // This function is not generic, so that it is compiled with this crate and not with each that calls it.
    fn fit(config: &Config, out: &Path, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
        Trainer::new(config).fit(out, start, monitor)
    }
    fit(config, out.as_ref(), start, monitor)
}
