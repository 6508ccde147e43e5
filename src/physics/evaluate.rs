//! Evaluates a stored network on the data of a config.

use std::path::Path;

use super::config::Config;
use super::data::Splits;
use super::eval::EvalReport;
use super::factory::ModelFactory;
use super::linear::LinearFit;
use super::memory;
use super::network::mlp::MlpDefinition;
use crate::backend::{DefaultBackend, on_thread_pool, open_device};
use crate::task::Split;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// Evaluates the built-in network at `model_path` on `split`, or else on the last split that has data.
pub fn evaluate(config: &Config, model_path: &Path, split: Option<Split>, monitor: &dyn Monitor) -> Result<EvalReport> {
    let Config { settings, file, .. } = config;
    config.emit_warnings(monitor);
    let device = open_device::<DefaultBackend>()?;
    let (factory, parameters) = ModelFactory::<DefaultBackend>::load(model_path, &MlpDefinition, device)?;
    let spec = &factory.spec;

    let splits = Splits::load(&settings.data, Some(&spec.resolution()), monitor)?;
    let (last_split, _) = splits.get_or_earlier(Split::Test);
    let split = split.unwrap_or(last_split);
    if let Some(record) = splits.get(split) {
        if let Some(earlier) = spec.seen.leaked_split(record, split) {
            return Err(Error::input(
                file.location(&format!("data.{split}")),
                format!("the {split} data have steps that were among the network's {earlier} data"),
                "keep the shares that it was trained with, give a file of other times, or choose --split train",
            ));
        }
        memory::check_evaluation(spec, record, &settings.eval, file)?;
    }
    on_thread_pool(|| {
        let linear = LinearFit::new(spec, splits.train(), &settings.eval, monitor)?;
        EvalReport::compute(&factory, &parameters, &linear, &splits, split, &settings.eval, monitor)
    })
}
