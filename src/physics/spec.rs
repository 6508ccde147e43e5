//! All that defines a trained network but its weights, and the model file that holds both.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::config::{ModelSettings, Normalization};
use super::constants::SECONDS_PER_DAY;
use super::data::{Grid, Record, Resolution, SeenSteps};
use super::network::{NetworkConfig, ParameterSpec, mlp};
use super::statistics::{Moments, mean, to_f32};
use super::variables::{Flux, PerVariable, Variable};
use crate::checkpoint::tensor_file;
use crate::util::error::{Error, Result};

/// The model file in a run's folder or in an export.
pub const MODEL_FILE: &str = "physics.safetensors";
pub const FORMAT_VERSION: u64 = 1;
const LOAD_HELP: &str = "give a run of `temper physics train`, or the physics.safetensors in it";
/// Keeps a constant input from being divided by 0.
const MIN_SCALE: f64 = 1e-5;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub settings: ModelSettings,
    /// The name and the units of each input variable, in order, for the readers of the file.
    variables: Vec<(String, String)>,
    pub grid: Grid,
    pub dt_seconds: f64,
    /// The training mean of each input: a state, and then the surface forcing.
    #[serde(rename = "mean")]
    input_mean: Vec<f32>,
    /// What each input is divided by.
    #[serde(rename = "scale")]
    pub input_scale: Vec<f32>,
    /// The root of each variable's mass-weighted mean variance in the training data.
    #[serde(rename = "deviation")]
    pub state_std: PerVariable<f64>,
    /// Lets an evaluation tell whether its data are new to the network.
    #[serde(default, skip_serializing_if = "SeenSteps::is_empty")]
    pub seen: SeenSteps,
    /// It is `None` for the built-in network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub custom_network: Option<CustomNetworkSpec>,
}

/// What identifies a user's own network in its files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CustomNetworkSpec {
    pub name: String,
    pub parameters: Vec<ParameterSpec>,
}

/// Returns the model file at `path`, or the one in it if `path` is a folder.
pub fn model_file(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(MODEL_FILE) } else { path.to_owned() }
}

/// The content of a model file.
pub struct StoredNetwork {
    pub spec: NetworkSpec,
    /// The flat parameters, in the order of [`NetworkSpec::parameter_specs`].
    pub parameters: Vec<f32>,
}

impl NetworkSpec {
    /// Describes the built-in network, with the grid and the normalisation of the training data `record`.
    pub fn new(settings: &ModelSettings, record: &Record) -> Self {
        let num_levels = record.grid.num_levels();
        let state = Moments::from_rows(record.series.iter().flat_map(|series| series.states.iter()));
        let surface = Moments::from_rows(record.series.iter().flat_map(|series| series.surface.iter()));
        let mut scale: Vec<f64> =
            state.variance.iter().chain(&surface.variance).map(|variance| variance.sqrt()).collect();
        if settings.normalization == Normalization::Variable {
            for variable in Variable::ALL {
                let profile = &mut scale[variable.range(num_levels)];
                profile.fill(mean(profile));
            }
        }
        let state_std = PerVariable::from_fn(|variable| {
            let variance = record.grid.mean(state.variance[variable.range(num_levels)].iter().copied());
            variance.sqrt().max(MIN_SCALE)
        });
        let state_variables = Variable::ALL.map(|variable| (variable.name().to_owned(), variable.units().to_owned()));
        let fluxes = Flux::ALL.map(|flux| (flux.name().to_owned(), Flux::UNITS.to_owned()));
        Self {
            settings: settings.clone(),
            variables: state_variables.into_iter().chain(fluxes).collect(),
            grid: record.grid.clone(),
            dt_seconds: record.dt_seconds,
            input_mean: to_f32(&[state.mean, surface.mean].concat()),
            input_scale: scale.iter().map(|scale| scale.max(MIN_SCALE) as f32).collect(),
            state_std,
            seen: SeenSteps::default(),
            custom_network: None,
        }
    }

    pub fn num_levels(&self) -> usize {
        self.grid.num_levels()
    }

    /// Returns the number of values in a state, which is also the number of the network's outputs.
    pub fn state_size(&self) -> usize {
        2 * self.num_levels()
    }

    pub fn num_inputs(&self) -> usize {
        self.state_size() + Flux::COUNT
    }

    pub fn dt_days(&self) -> f64 {
        self.dt_seconds / SECONDS_PER_DAY
    }

    pub fn substep_days(&self) -> f64 {
        self.dt_days() / self.settings.substeps as f64
    }

    pub fn state_mean(&self) -> &[f32] {
        &self.input_mean[..self.state_size()]
    }

    pub fn surface_mean(&self) -> &[f32] {
        &self.input_mean[self.state_size()..]
    }

    pub fn resolution(&self) -> Resolution {
        Resolution { grid: self.grid.clone(), dt_seconds: self.dt_seconds }
    }

    /// Returns one over each input's scale. It is 0 for a level that `model.input_levels` hides, and for a flux that never
    /// varied in training, whatever value a host gives it.
    pub fn input_gain(&self) -> Vec<f32> {
        let mut gain: Vec<f32> = self.input_scale.iter().map(|scale| scale.recip()).collect();
        if let Some(input_levels) = self.settings.input_levels {
            for variable in Variable::ALL {
                for hidden_entry in variable.range(self.num_levels()).skip(input_levels[variable]) {
                    gain[hidden_entry] = 0.0;
                }
            }
        }
        for (flux_gain, &scale) in gain.iter_mut().zip(&self.input_scale).skip(self.state_size()) {
            if scale <= MIN_SCALE as f32 {
                *flux_gain = 0.0;
            }
        }
        gain
    }

    /// Returns `value(variable, level)` for each entry of a state.
    pub fn state_row(&self, value: impl Fn(Variable, usize) -> f64) -> Vec<f32> {
        let mut row = Vec::with_capacity(self.state_size());
        for variable in Variable::ALL {
            row.extend((0..self.num_levels()).map(|level| value(variable, level) as f32));
        }
        row
    }

    pub fn network_config(&self) -> NetworkConfig {
        NetworkConfig {
            num_levels: self.num_levels(),
            num_inputs: self.num_inputs(),
            num_outputs: self.state_size(),
            hidden_size: self.settings.hidden,
            skip: self.settings.skip,
        }
    }

    /// Returns the network's tensors, in their order within the flat parameters.
    pub fn parameter_specs(&self) -> Vec<ParameterSpec> {
        match &self.custom_network {
            Some(custom) => custom.parameters.clone(),
            None => mlp::parameter_specs(&self.network_config()),
        }
    }

    pub fn num_parameters(&self) -> usize {
        self.parameter_specs().iter().map(ParameterSpec::num_elements).sum()
    }

    /// Returns an error unless `given` has the network that this spec, which was read from `path`, was trained with.
    pub fn check_same_network(&self, given: &Self, path: &Path) -> Result<()> {
        self.check_network_name(given.custom_name(), path)?;
        let (Some(stored), Some(given)) = (&self.custom_network, &given.custom_network) else { return Ok(()) };
        let num_tensors = stored.parameters.len().max(given.parameters.len());
        let Some(index) = (0..num_tensors).find(|&index| stored.parameters.get(index) != given.parameters.get(index))
        else {
            return Ok(());
        };
        let problem = format!(
            "the custom network `{}` was trained with {} where it now has {}",
            stored.name,
            describe_parameter(stored.parameters.get(index)),
            describe_parameter(given.parameters.get(index))
        );
        Err(Error::input(path.display(), problem, "build the module as it was then, or train a new run"))
    }

    /// Returns an error unless this spec, which was read from `path`, is that of the custom network named `given`, or
    /// of the built-in network if that is `None`.
    pub fn check_network_name(&self, given: Option<&str>, path: &Path) -> Result<()> {
        let stored = self.custom_name();
        if stored == given {
            return Ok(());
        }
        let problem = format!("it holds {}, and not {}", describe_network(stored), describe_network(given));
        let help = match stored {
            Some(name) => format!(
                "use it from the Rust program that defines `{name}`, with `Trainer::with_network` or \
                 `Model::load_with_network`"
            ),
            None => "use it without a custom network, or train that one in another folder".to_owned(),
        };
        Err(Error::input(path.display(), problem, help))
    }

    fn custom_name(&self) -> Option<&str> {
        self.custom_network.as_ref().map(|custom| custom.name.as_str())
    }

    /// Writes a model file with these flat `parameters`.
    pub fn save(&self, mut parameters: &[f32], path: &Path) -> Result<()> {
        let specs = self.parameter_specs();
        let mut tensors = Vec::new();
        for spec in &specs {
            let values = parameters.split_off(..spec.num_elements()).expect("the parameters cover every tensor");
            tensors.push((spec.name.as_str(), values));
        }
        tensor_file::write(path, FORMAT_VERSION, self, &tensors)
    }

    /// Reads a model file, or the one in a folder.
    pub fn load(path: &Path) -> Result<StoredNetwork> {
        let path = model_file(path);
        let mut stored = tensor_file::read::<Self>(&path, FORMAT_VERSION, LOAD_HELP)?;
        let spec = stored.header.clone();
        if !spec.is_consistent() {
            return Err(Error::input(path.display(), "its header does not describe a network", LOAD_HELP));
        }
        let mut parameters = Vec::new();
        for tensor in spec.parameter_specs() {
            parameters.extend(stored.take(&tensor.name, tensor.num_elements())?);
        }
        Ok(StoredNetwork { spec, parameters })
    }

    fn is_consistent(&self) -> bool {
        self.num_levels() > 1
            && self.grid.pressure.len() == self.num_levels()
            && self.input_mean.len() == self.num_inputs()
            && self.input_scale.len() == self.num_inputs()
            && self.input_scale.iter().all(|&scale| scale > 0.0)
            && self.dt_seconds > 0.0
            && self.settings.is_valid()
    }
}

fn describe_network(custom_name: Option<&str>) -> String {
    match custom_name {
        Some(name) => format!("the custom network `{name}`"),
        None => "the built-in network".to_owned(),
    }
}

fn describe_parameter(spec: Option<&ParameterSpec>) -> String {
    let Some(ParameterSpec { name, shape, requires_grad }) = spec else { return "no further parameter".to_owned() };
    let frozen = if *requires_grad { "" } else { "a frozen " };
    format!("{frozen}`{name}` of shape {shape:?}")
}
