//! Column physics that stays stable when it is run forward in time, after Brenowitz and Bretherton (2018).
//!
//! ```no_run
//! use temper::Start;
//! use temper::physics::{self, Config, Model};
//!
//! let config = Config::load("configs/physics.toml", &["train.steps=200"])?;
//! physics::train(&config, "runs/physics", Start::New, &())?;
//! let model = Model::load("runs/physics")?;
//! println!("{} levels, steps of {} s", model.pressure().len(), model.time_step());
//! # Ok::<(), temper::Error>(())
//! ```

pub(crate) mod config;
pub(crate) mod data;
pub(crate) mod eval;
pub(crate) mod host;
mod loss;
pub(crate) mod memory;
mod model;
mod network;
pub(crate) mod spec;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod training;
pub(crate) mod units;

use std::path::Path;

pub use config::Config;
use data::Splits;
use eval::EvalReport;
pub use model::{Columns, Model, Tendencies};
use network::Network;
use spec::NetworkSpec;

use crate::backend::{DefaultBackend, on_thread_pool, open_device};
use crate::task::Split;
use crate::train::{Start, Summary};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// In s.
const DAY: f64 = 86_400.0;
/// In m/s².
const GRAVITY: f64 = 9.81;
/// Of dry air at constant pressure, in J/kg/K.
const HEAT_CAPACITY: f64 = 1004.0;
/// Of dry air, in J/kg/K.
const GAS_CONSTANT: f64 = 287.0;
/// Of vaporisation, in J/kg.
const LATENT_HEAT: f64 = 2.51e6;
/// In kg/m³.
const WATER_DENSITY: f64 = 1000.0;

/// Trains the network that `config` describes, and writes the run with its evaluation to the folder `out`.
///
/// The summary's metric is `error`, of which less is better, and its base is the same scheme without the network.
pub fn train(config: &Config, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
    Ok(train_and_evaluate(config, out.as_ref(), start, monitor)?.0)
}

pub(crate) fn train_and_evaluate(
    config: &Config,
    out: &Path,
    start: Start,
    monitor: &dyn Monitor,
) -> Result<(Summary, EvalReport)> {
    let device = open_device::<DefaultBackend>()?;
    on_thread_pool(|| training::train::<DefaultBackend>(config, out, start, device, monitor))
}

/// Judges the network in `model` on the data of `config`: on `split`, or else on the latest that there is.
pub(crate) fn evaluate(
    config: &Config,
    model: &Path,
    split: Option<Split>,
    monitor: &dyn Monitor,
) -> Result<EvalReport> {
    config.document.warnings.iter().for_each(|warning| monitor.warning(warning));
    let ((design, parameters), device) = (NetworkSpec::load(model)?, open_device::<DefaultBackend>()?);
    let splits = Splits::load(&config.settings.data, monitor)?;
    splits.train().check_fits(&design.grid, design.dt_seconds, &config.document.location("data.train"), "the model")?;
    let split = split.unwrap_or(splits.latest(Split::Test).0);
    if let Some(record) = splits.get(split) {
        if let Some(earlier) = design.seen.earlier_use(record, split) {
            return Err(Error::input(
                config.document.location(&format!("data.{split}")),
                format!("the {split} data have steps that were among the network's {earlier} data"),
                "keep the shares that it was trained with, give a file of other times, or choose --split train",
            ));
        }
        memory::check_evaluation(&design, record, &config.settings.eval, &config.document)?;
    }
    on_thread_pool(|| {
        EvalReport::of(
            &Network::<DefaultBackend>::new(&design, &parameters, false, &device),
            &splits,
            split,
            &config.settings.eval,
            monitor,
        )
    })
}
