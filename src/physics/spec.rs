//! All that defines a network but its weights, and the file that holds both.

use std::path::Path;

use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::DAY;
use super::config::{ModelSettings, Normalization};
use super::data::{Grid, Record, SURFACE, Seen, VARIABLES, moments};
use crate::checkpoint::tensor_file;
use crate::util::error::{Error, Result};
use crate::util::random::stream;

/// In a run's folder or an export.
pub const MODEL_FILE: &str = "physics.safetensors";
pub const VERSION: u64 = 1;
const REMEDY: &str = "give a run of `temper physics train`, or the physics.safetensors in it";
/// Keeps a constant input from being divided by 0.
const LEAST_SCALE: f64 = 1e-5;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub settings: ModelSettings,
    /// The inputs' names and units, in order.
    pub variables: Vec<(String, String)>,
    pub grid: Grid,
    pub dt_seconds: f64,
    /// Of the training data, for each input: a state, and then the surface.
    pub mean: Vec<f32>,
    pub scale: Vec<f32>,
    /// The root of the mass-weighted mean variance of `s` and of `q`.
    pub deviation: [f64; 2],
    /// By which an evaluation tells whether its data are new to the network.
    #[serde(default, skip_serializing_if = "Seen::is_empty")]
    pub seen: Seen,
}

impl NetworkSpec {
    pub fn new(settings: &ModelSettings, record: &Record) -> Self {
        let levels = record.grid.levels();
        let [mean, variance] = moments(record.series.iter().flat_map(|series| &series.states));
        let [surface_mean, surface_variance] = moments(record.series.iter().flat_map(|series| &series.surface));
        let mut scale = Vec::from_iter(variance.iter().chain(&surface_variance).map(|variance| variance.sqrt()));
        if settings.normalization == Normalization::Variable {
            for part in scale[..2 * levels].chunks_mut(levels) {
                part.fill(part.iter().sum::<f64>() / levels as f64);
            }
        }
        let fluxes = ["sensible", "latent", "insolation"].map(|name| (name, "W/m2"));
        Self {
            settings: settings.clone(),
            variables: VARIABLES.iter().chain(&fluxes).map(|&(name, units)| (name.into(), units.into())).collect(),
            grid: record.grid.clone(),
            dt_seconds: record.seconds,
            mean: mean.iter().chain(&surface_mean).map(|&mean| mean as f32).collect(),
            scale: scale.iter().map(|scale| scale.max(LEAST_SCALE) as f32).collect(),
            deviation: [0, levels]
                .map(|first| record.grid.mean(variance[first..].iter().copied()).sqrt().max(LEAST_SCALE)),
            seen: Seen::default(),
        }
    }

    pub fn num_levels(&self) -> usize {
        self.grid.levels()
    }

    /// Of a state.
    pub fn width(&self) -> usize {
        2 * self.num_levels()
    }

    pub fn days(&self) -> f64 {
        self.dt_seconds / DAY
    }

    /// A value for each entry of a state, from its variable and its level.
    pub fn state_row(&self, value: impl Fn(usize, usize) -> f64) -> Vec<f32> {
        (0..self.width()).map(|index| value(index / self.num_levels(), index % self.num_levels()) as f32).collect()
    }

    /// The tensors in the order of the flat parameters, each as `[outputs, inputs]`. A bias is one row.
    pub fn tensors(&self) -> Vec<(&'static str, [usize; 2])> {
        let (inputs, hidden, outputs) = (self.width() + SURFACE, self.settings.hidden, self.width());
        let mut tensors = vec![
            ("hidden.weight", [hidden, inputs]),
            ("hidden.bias", [1, hidden]),
            ("output.weight", [outputs, hidden]),
            ("output.bias", [1, outputs]),
        ];
        tensors.extend(self.settings.skip.then_some(("skip.weight", [outputs, inputs])));
        tensors
    }

    /// Each tensor's name and values.
    pub fn split<'a>(&self, mut parameters: &'a [f32]) -> Vec<(&'static str, &'a [f32])> {
        let take = |(name, [rows, columns]): (_, [usize; 2])| Some((name, parameters.split_off(..rows * columns)?));
        self.tensors().into_iter().filter_map(take).collect()
    }

    /// The hidden layer is drawn as PyTorch draws it. The rest is 0, so the first rollouts are advection alone.
    pub fn initial(&self, seed: u64) -> Vec<f32> {
        let (mut random, bound) = (stream(seed, "physics", &[]), ((self.width() + SURFACE) as f32).sqrt().recip());
        let entries = self.tensors().into_iter().flat_map(|(name, [rows, columns])| vec![name; rows * columns]);
        entries.map(|name| if name.starts_with("hidden") { random.random_range(-bound..bound) } else { 0.0 }).collect()
    }

    pub fn save(&self, parameters: &[f32], path: &Path) -> Result<()> {
        tensor_file::write(path, VERSION, self, &self.split(parameters))
    }

    /// From a file, or from the folder that has it.
    pub fn load(path: &Path) -> Result<(Self, Vec<f32>)> {
        let path = &if path.is_dir() { path.join(MODEL_FILE) } else { path.to_owned() };
        let mut stored = tensor_file::read::<Self>(path, VERSION, REMEDY)?;
        let design = stored.header.clone();
        let inputs = design.width() + SURFACE;
        let is_sound = design.num_levels() > 1
            && [design.mean.len(), design.scale.len(), 2 * design.grid.pressure.len() + SURFACE] == [inputs; 3]
            && design.scale.iter().all(|&scale| scale > 0.0)
            && design.dt_seconds > 0.0
            && design.settings.ranges().iter().all(|(_, holds, _)| *holds);
        if !is_sound {
            return Err(Error::input(path.display(), "its header does not describe a network", REMEDY));
        }
        let tensors = design.tensors().into_iter().map(|(name, [rows, columns])| stored.take(name, rows * columns));
        Ok((design, tensors.collect::<Result<Vec<_>>>()?.concat()))
    }
}
