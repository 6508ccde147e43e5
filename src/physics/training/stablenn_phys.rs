//! Runs a config of the StableNN-Phys trainer as that trainer would, and writes the two files that it names.

use std::path::Path;

use serde_json::{Value, json};

use crate::distributed::world;
use crate::physics::config::{Config, Settings, StableNnPhysKeys};
use crate::physics::data::Record;
use crate::physics::spec::NetworkSpec;
use crate::train::sampler::EpochSampler;
use crate::util::error::Result;
use crate::util::files::{read_json, write_json};

const METRICS_VERSION: u64 = 1;

impl StableNnPhysKeys {
    /// Makes `train.batch_size` that of each rank, and takes the length of the windows from the training data `record`.
    pub(super) fn adapt(&self, settings: &mut Settings, record: &Record, config: &Config) {
        settings.train.batch_size = settings.train.batch_size.saturating_mul(world().size);
        let sets_window = self.sets_window || config.file.is_set("data.window");
        if !sets_window && let Some(window_steps) = record.npz_window_steps {
            settings.data.window = window_steps.min(record.max_window_steps()) + 1;
        }
    }

    /// Returns an error if one of the two files would replace something that Temper has not written.
    pub(super) fn check_outputs(&self, config: &Config) -> Result<()> {
        let is_network = |path: &Path| NetworkSpec::load(path).is_ok();
        let is_metrics = |path: &Path| {
            read_json::<Value>(path, "").is_ok_and(|metrics| metrics["format_version"] == METRICS_VERSION)
        };
        let check = |key: &str, path: Option<&Path>, is_tempers: &dyn Fn(&Path) -> bool| match path {
            Some(path) if path.is_dir() || (path.exists() && !is_tempers(path)) => {
                let problem = format!("{} exists, and is no file that Temper wrote", path.display());
                Err(config.file.error(key, problem, "move it away, or name another file"))
            }
            _ => Ok(()),
        };
        check("paths.checkpoint", self.checkpoint.as_deref(), &is_network)?;
        check("paths.training_metrics", self.training_metrics.as_deref(), &is_metrics)
    }

    /// Writes the network with these flat `parameters`, and the mean loss of each epoch among the `logged` lines.
    pub(super) fn write_outputs(
        &self,
        spec: &NetworkSpec,
        parameters: &[f32],
        logged: &[Value],
        sampler: &EpochSampler,
    ) -> Result<()> {
        if let Some(path) = &self.checkpoint {
            spec.save(parameters, path)?;
        }
        let Some(path) = &self.training_metrics else { return Ok(()) };
        let step_losses: Vec<f64> = logged.iter().filter_map(|line| line["loss"].as_f64()).collect();
        let mut epoch_losses = Vec::new();
        for losses in step_losses.chunks(sampler.steps_per_epoch()) {
            let batch_sizes = (0..losses.len()).map(|index| sampler.batch_len(index) as f64);
            let weighted_sum: f64 = losses.iter().zip(batch_sizes.clone()).map(|(loss, size)| loss * size).sum();
            epoch_losses.push(weighted_sum / batch_sizes.sum::<f64>());
        }
        let metrics = json!({
            "format_version": METRICS_VERSION,
            "loss": epoch_losses,
            "world_size": world().size,
            "paper_model": self.paper_model,
        });
        write_json(path, &metrics)
    }
}
