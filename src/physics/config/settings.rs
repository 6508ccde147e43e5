//! The keys of a physics config and their defaults.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::mapping::VariableMapping;
use crate::optim::Schedule;
use crate::physics::variables::PerVariable;

/// Returns the number of levels if `path`, the value of `data.train`, names a simulated column in place of a file.
pub fn synthetic_levels(path: &Path) -> Option<usize> {
    match path.to_str()? {
        "synthetic" => Some(34),
        // The time that the wave analysis takes grows with the cube of the levels, so this one suits examples and
        // tests.
        "synthetic-coarse" => Some(8),
        _ => None,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub format_version: Option<u64>,
    pub seed: u64,
    pub data: DataSettings,
    pub model: ModelSettings,
    pub train: TrainSettings,
    pub eval: EvalSettings,
}

/// The `[data]` section.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataSettings {
    pub train: PathBuf,
    pub validation: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub validation_share: f64,
    pub test_share: f64,
    /// The number of states in a training window, so 2 is one time step.
    pub window: usize,
    /// The number of time steps from the start of one training window to the next.
    pub stride: usize,
    pub units: NpzUnits,
    pub variables: VariableMapping,
}

impl DataSettings {
    /// Returns the number of time steps in a training window.
    pub fn rollout_steps(&self) -> usize {
        self.window - 1
    }
}

impl Default for DataSettings {
    fn default() -> Self {
        Self {
            train: PathBuf::new(),
            validation: None,
            test: None,
            validation_share: 0.15,
            test_share: 0.15,
            window: 20,
            stride: 1,
            units: NpzUnits::default(),
            variables: VariableMapping::default(),
        }
    }
}

/// The units of an `.npz` file that another program wrote.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NpzUnits {
    pub s: Option<String>,
    pub q: Option<String>,
}

/// The `[model]` section. It is stored with every network, so a new key's default must leave the physics of older files
/// as it is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    pub hidden: usize,
    /// Whether the network has a linear skip connection from its inputs to its outputs.
    pub skip: bool,
    pub normalization: Normalization,
    /// The tendency that a network output of 1 stands for, in K/day and g/kg/day.
    pub output_scale: PerVariable<f64>,
    /// How many of the lowest levels are inputs of the network. `None` means all.
    pub input_levels: Option<PerVariable<usize>>,
    /// The time scale of a relaxation towards the training mean.
    pub relaxation_days: Option<f64>,
    pub limiter: Limiter,
    pub scheme: Scheme,
    pub substeps: usize,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            hidden: 128,
            skip: true,
            normalization: Normalization::Variable,
            output_scale: PerVariable { s: 1.0, q: 1.0 },
            input_levels: None,
            relaxation_days: None,
            limiter: Limiter::Conserving,
            scheme: Scheme::Split,
            substeps: 1,
        }
    }
}

/// How the state is scaled before it enters the network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Normalization {
    /// All levels of a variable share the mean of their standard deviations.
    Variable,
    /// Each level is divided by its own standard deviation.
    Level,
}

/// What keeps the humidity from turning negative.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limiter {
    Off,
    /// Raises the humidity tendency wherever it would dry a level out.
    Floor,
    /// Raises it as `Floor` does, and cools the air by the latent heat of the added water.
    Conserving,
}

/// The time-stepping scheme.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    /// Operator splitting: advection comes first, with the step's mean forcing, and the network sees its result.
    Split,
    /// Forward Euler: advection and physics both use the state and the forcing at the start of the step.
    Euler,
}

/// The error measure of the rollout loss. All are weighted by the layers' masses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossMode {
    /// The mean absolute deviation, divided by the variable's standard deviation.
    #[serde(alias = "paper")]
    Mad,
    /// The mean squared error, divided by the variable's variance.
    Mse,
    /// The absolute error divided by the variance, as in the code of the paper's authors.
    Uwnet,
    /// The mean absolute deviation in K and g/kg.
    RawMad,
}

/// The `[train]` section.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainSettings {
    pub steps: usize,
    pub epochs: Option<f64>,
    pub batch_size: usize,
    pub learning_rate: f64,
    pub schedule: Schedule,
    pub warmup_steps: usize,
    pub max_grad_norm: f64,
    pub loss: LossMode,
    /// The coefficient of the L2 penalty on the weights.
    pub l2: f64,
    /// The standard deviation of the noise on each initial state, in units of the input scale.
    pub noise: f64,
    pub eval_every: usize,
    pub patience: Option<usize>,
    pub checkpoint_every: usize,
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            steps: 600,
            epochs: None,
            batch_size: 200,
            learning_rate: 0.01,
            schedule: Schedule::Constant,
            warmup_steps: 0,
            max_grad_norm: 1.0,
            loss: LossMode::Mad,
            l2: 0.0,
            noise: 0.0,
            eval_every: 50,
            patience: None,
            checkpoint_every: 50,
        }
    }
}

/// The `[eval]` section.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EvalSettings {
    /// The number of time steps in a forecast.
    pub leads: usize,
    /// The number of time steps in a long run.
    pub long_run: usize,
    /// How far a long run may stray from the training mean, in K and g/kg.
    pub bounds: PerVariable<f64>,
}

impl Default for EvalSettings {
    fn default() -> Self {
        Self { leads: 20, long_run: 1000, bounds: PerVariable { s: 25.0, q: 25.0 } }
    }
}
