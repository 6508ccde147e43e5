//! ILQL's value heads as stored data: in an adapter, beside an export, or in a checkpoint of trlX.
//!
//! Only the V head and the target Q heads are stored, since only those steer generation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{IlqlDecoding, PREFIX, ValueHeads, ValueHeadsConfig};
use crate::adapter::ParamSpec;
use crate::backend::{HostData, TransformerOps, WeightDtype};
use crate::checkpoint::{LazyTensor, PYTORCH_METADATA, SafetensorsWriter, Weights};
use crate::distributed::ProcessGroup;
use crate::util::error::{RangeCheck, Result, check_ranges};
use crate::util::files::{read_versioned, write_versioned};

/// The file beside an export that holds the heads' [`ValueHeadsConfig`]. Other tools ignore it.
pub const SETTINGS_FILE: &str = "ilql.json";
/// The file beside an export that holds the heads' tensors. Other tools ignore it.
pub const TENSORS_FILE: &str = "ilql_heads.safetensors";
const FORMAT_VERSION: u64 = 1;
const SAVE_AGAIN_HELP: &str = "save, export or copy the heads again";

/// Value heads whose tensors have the right shapes, and are read only when they are needed.
#[derive(Debug, Clone)]
pub struct StoredValueHeads {
    pub config: ValueHeadsConfig,
    /// The tensors of [`ValueHeadsConfig::saved_tensors`].
    weights: Weights,
}

impl ValueHeadsConfig {
    /// Reads and validates a [`SETTINGS_FILE`].
    pub fn read(path: &Path) -> Result<Self> {
        let config: Self = read_versioned(path, FORMAT_VERSION, SAVE_AGAIN_HELP)?;
        config.check(path)?;
        Ok(config)
    }

    /// Checks the range of each value, since users may edit the file at `path` that the config came from.
    pub(in crate::adapter) fn check(&self, path: &Path) -> Result<()> {
        let check_range = |key: &str, is_valid: bool, allowed: &str| {
            check_ranges([RangeCheck::new(key, is_valid, allowed)], |key| format!("{}, key `{key}`", path.display()))
        };
        check_range("q_heads", (1..=2).contains(&self.q_heads), "1 or 2")?;
        for size in [self.hidden, self.width, self.vocabulary] {
            check_range("width", (1..=1 << 24).contains(&size), "as it was, and so `hidden` and `vocabulary`")?;
        }

        let IlqlDecoding { beta, temperature, top_k, transitions, .. } = &self.decoding;
        check_range("beta", beta.abs() <= 1e6, "a number within a million of 0")?;
        check_range("temperature", (0.0..=1e6).contains(temperature), "0 or more")?;
        check_range("top_k", *top_k != Some(0), "at least 1, or null")?;
        for &token in transitions.keys().chain(transitions.values().flatten()) {
            check_range("transitions", (token as usize) < self.vocabulary, "ids of the model's tokens")?;
        }
        check_range("transitions", !transitions.values().any(Vec::is_empty), "lists that are not empty")
    }
}

impl StoredValueHeads {
    /// Checks that `weights` has every tensor of `config`, in the right shape.
    fn new(config: ValueHeadsConfig, weights: Weights) -> Result<Self> {
        for ParamSpec { name, shape, .. } in config.saved_tensors() {
            if !weights.contains(&name) {
                return Err(weights.tensor_error(&name, "it is missing", SAVE_AGAIN_HELP));
            }
            if weights.shape(&name) != shape {
                let problem = format!("its shape is {:?}, but the other heads imply {shape:?}", weights.shape(&name));
                return Err(weights.tensor_error(&name, problem, SAVE_AGAIN_HELP));
            }
        }
        Ok(Self { config, weights })
    }

    /// Opens the heads of an export, whose [`TENSORS_FILE`] is at `path`.
    pub fn open(config: ValueHeadsConfig, path: PathBuf) -> Result<Self> {
        Self::new(config, Weights::open_file(&path)?)
    }

    /// Keeps the stored part of the flat `parameters` of training, which are the V head, the Q heads and their targets.
    pub(in crate::adapter) fn from_parameters(config: &ValueHeadsConfig, parameters: &[f32]) -> Self {
        let targets_start = config.num_parameters() - config.num_target_parameters();
        let q_heads_start = targets_start - config.num_target_parameters();
        let mut values = parameters[..q_heads_start].iter().chain(&parameters[targets_start..]).copied();
        let mut tensors = BTreeMap::new();
        for param in config.saved_tensors() {
            let tensor = values.by_ref().take(param.num_elements()).collect();
            tensors.insert(param.name, tensor);
        }
        Self::from_flat_tensors(config.clone(), &mut tensors, Path::new(""))
            .expect("the tensors were cut to their sizes")
    }

    /// Takes the heads out of the flat `tensors` of an adapter. Errors name the file at `path`.
    pub(in crate::adapter) fn from_flat_tensors(
        config: ValueHeadsConfig,
        tensors: &mut BTreeMap<String, Vec<f32>>,
        path: &Path,
    ) -> Result<Self> {
        let mut lazy_tensors = Vec::new();
        for param in config.saved_tensors() {
            // `new` refuses a tensor that is missing, and one that is left flat because its length is wrong.
            let Some(values) = tensors.remove(&param.name) else { continue };
            let shape = if values.len() == param.num_elements() { param.shape } else { vec![values.len()] };
            let values = Arc::new(values);
            lazy_tensors
                .push((param.name, LazyTensor::from_fn(path, shape, move || Ok(HostData::F32(values.to_vec())))));
        }
        Self::new(config, Weights::new(path, lazy_tensors.into_iter().collect()))
    }

    /// Takes the heads of trlX out of a checkpoint, if it has any. Their number and sizes follow from their tensors.
    pub fn take_from(checkpoint: &mut Weights, decoding: IlqlDecoding) -> Result<Option<Self>> {
        let weights = checkpoint.split_off(PREFIX);
        if weights.names().next().is_none() {
            return Ok(None);
        }
        let matrix_shape = |suffix: &str| {
            let name = format!("{PREFIX}{suffix}");
            match *weights.shape(&name) {
                [rows, columns] if rows > 0 && columns > 0 => Ok([rows, columns]),
                _ => Err(weights.tensor_error(&name, "it is missing, or no matrix", SAVE_AGAIN_HELP)),
            }
        };
        let [width, hidden] = matrix_shape("v_head.0.weight")?;
        let [vocabulary, _] = matrix_shape("target_q_heads.0.2.weight")?;
        let q_heads = if weights.names().any(|name| name.contains("q_heads.1.")) { 2 } else { 1 };
        let config = ValueHeadsConfig { q_heads, hidden, width, vocabulary, returns: None, decoding };

        // trlX also saves the Q heads themselves, which are allowed but not used.
        let mut allowed = config.saved_tensors();
        allowed.extend(config.online().flatten());
        if let Some(name) = weights.names().find(|name| allowed.iter().all(|param| param.name != *name)) {
            let problem = "the heads of ILQL have no such tensor";
            return Err(weights.tensor_error(name, problem, "use heads as trlX saves them"));
        }
        Ok(Some(Self::new(config, weights)?))
    }

    /// Writes [`SETTINGS_FILE`] and [`TENSORS_FILE`] to `folder`, with one tensor in memory at a time.
    pub fn export(&self, folder: &Path) -> Result<()> {
        let params = self.config.saved_tensors();
        let dtype = self.weights.lossless_dtype();
        let shapes = params.iter().map(|param| (param.name.as_str(), param.shape.clone()));
        let mut writer = SafetensorsWriter::new(&folder.join(TENSORS_FILE), PYTORCH_METADATA, dtype, shapes)?;
        for param in &params {
            writer.write(self.weights.read(&param.name, &param.shape)?.cast(dtype).values.bytes())?;
        }
        writer.finish()?;
        write_versioned(&folder.join(SETTINGS_FILE), FORMAT_VERSION, &self.config)
    }

    /// Reads every tensor as flat f32 values, with its name.
    pub(in crate::adapter) fn flat_tensors(&self) -> Result<Vec<(String, Vec<f32>)>> {
        let mut tensors = Vec::new();
        for param in self.config.saved_tensors() {
            let values = self.weights.read(&param.name, &param.shape)?.to_f32();
            tensors.push((param.name, values));
        }
        Ok(tensors)
    }

    /// Returns flat parameters to go on training from. The Q heads are not stored, so they start equal to their
    /// targets.
    pub fn parameters(&self) -> Result<Vec<f32>> {
        let mut parameters: Vec<f32> = self.flat_tensors()?.into_iter().flat_map(|(_, values)| values).collect();
        parameters.extend_from_within(parameters.len() - self.config.num_target_parameters()..);
        Ok(parameters)
    }

    /// Returns an error if the heads are for a model of other sizes.
    pub fn check_compatible(&self, hidden_size: usize, vocab_size: usize) -> Result<()> {
        if self.config.hidden == hidden_size && self.config.vocabulary == vocab_size {
            return Ok(());
        }
        let problem = format!(
            "the heads are for a hidden size of {} and {} tokens, and the model has {hidden_size} and {vocab_size}",
            self.config.hidden, self.config.vocabulary
        );
        let help = "use them with the model that they were trained on";
        Err(self.weights.tensor_error(&format!("{PREFIX}v_head.0.weight"), problem, help))
    }

    /// Puts the heads on `device`, frozen, for generation.
    pub fn load<B: TransformerOps>(
        &self,
        dtype: WeightDtype,
        ranks: &ProcessGroup,
        device: &B::Device,
    ) -> Result<ValueHeads<B>> {
        let read = |param: &ParamSpec| self.weights.read(&param.name, &param.shape);
        ValueHeads::load(&self.config, read, dtype, ranks, device)
    }
}
