//! The keys of a physics config and their defaults.

use serde::{Deserialize, Serialize};

use super::mapping::VariableMapping;
use super::records::RecordList;
use crate::optim::Schedule;
use crate::physics::variables::PerVariable;
use crate::task::Split;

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
    pub train: RecordList,
    pub validation: Option<RecordList>,
    pub test: Option<RecordList>,
    pub validation_share: f64,
    pub test_share: f64,
    /// The number of states in a training window, so 2 is one time step.
    pub window: usize,
    /// The number of time steps from the start of one training window to the next.
    pub stride: usize,
    /// Whether the times at which a netCDF file lacks a value become gaps. Otherwise they are refused.
    pub skip_missing: bool,
    pub check_budgets: bool,
    pub units: NpzUnits,
    pub variables: VariableMapping,
}

impl DataSettings {
    /// Returns the number of time steps in a training window.
    pub fn rollout_steps(&self) -> usize {
        self.window - 1
    }

    /// Returns the files of `split`, unless it is cut off the end of the training data.
    pub fn files(&self, split: Split) -> Option<&RecordList> {
        match split {
            Split::Train => Some(&self.train),
            Split::Validation => self.validation.as_ref(),
            Split::Test => self.test.as_ref(),
        }
    }
}

impl Default for DataSettings {
    fn default() -> Self {
        Self {
            train: RecordList::default(),
            validation: None,
            test: None,
            validation_share: 0.15,
            test_share: 0.15,
            window: 20,
            stride: 1,
            skip_missing: false,
            check_budgets: true,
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

/// The weights that the built-in network starts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Init {
    /// The skip connection and the output's bias are those of the fitted linear model.
    Linear,
    /// The network's output is 0.
    Zeros,
}

/// The `[train]` section. The defaults of `init`, `window_growth_steps` and `l2` depend on the run, which fills them in.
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
    pub init: Option<Init>,
    /// The number of steps over which the rollouts grow from one time step to the whole window.
    pub window_growth_steps: Option<usize>,
    /// The coefficient of the L2 penalty on the weights, which draws them to where they began under [`Init::Linear`], and
    /// otherwise to 0.
    pub l2: Option<f64>,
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
            learning_rate: 0.001,
            schedule: Schedule::Constant,
            warmup_steps: 0,
            max_grad_norm: 1.0,
            loss: LossMode::Mad,
            init: None,
            window_growth_steps: None,
            l2: None,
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
    /// How far a long run may stray from the mean of its column, in K and g/kg.
    pub bounds: PerVariable<f64>,
}

impl Default for EvalSettings {
    fn default() -> Self {
        Self { leads: 20, long_run: 1000, bounds: PerVariable { s: 25.0, q: 25.0 } }
    }
}
