//! Heads as they come with an adapter or with a model's checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{IlqlDecoding, PREFIX, ValueHeads, ValueHeadsConfig};
use crate::adapter::ParamSpec;
use crate::backend::{HostData, TransformerOps, WeightDtype};
use crate::checkpoint::{LazyTensor, SafetensorsWriter, Weights};
use crate::distributed::ProcessGroup;
use crate::util::error::{Result, check_ranges};
use crate::util::files::{read_versioned, write_versioned};

/// The two files that stand beside an export. Other tools pass them by.
pub const SETTINGS_FILE: &str = "ilql.json";
pub const TENSORS_FILE: &str = "ilql_heads.safetensors";
const VERSION: u64 = 1;
const SAVE_AGAIN: &str = "save, export or copy the heads again";

#[derive(Debug, Clone)]
pub struct StoredValueHeads {
    pub spec: ValueHeadsConfig,
    /// Those of [`CriticSpec::saved`].
    weights: Weights,
}

impl ValueHeadsConfig {
    /// Reads [`SETTINGS`].
    pub fn read(path: &Path) -> Result<Self> {
        let spec: Self = read_versioned(path, VERSION, SAVE_AGAIN)?;
        spec.check(path).map(|()| spec)
    }

    /// Users may edit the file at `path` that it came from.
    pub(in crate::adapter) fn check(&self, path: &Path) -> Result<()> {
        let IlqlDecoding { beta, temperature, top_k, transitions, .. } = &self.decoding;
        let mut tokens = transitions.keys().chain(transitions.values().flatten());
        let sizes = [self.hidden, self.width, self.vocabulary];
        let rules = [
            ("q_heads", (1..=2).contains(&self.q_heads), "1 or 2"),
            (
                "width",
                sizes.iter().all(|size| (1..=1 << 24).contains(size)),
                "as it was, and so `hidden` and `vocabulary`",
            ),
            ("beta", beta.abs() <= 1e6, "a number within a million of 0"),
            ("temperature", (0.0..=1e6).contains(temperature), "0 or more"),
            ("top_k", *top_k != Some(0), "at least 1, or null"),
            ("transitions", tokens.all(|&token| (token as usize) < self.vocabulary), "ids of the model's tokens"),
            ("transitions", !transitions.values().any(Vec::is_empty), "lists that are not empty"),
        ];
        check_ranges(rules, |key| format!("{}, key `{key}`", path.display()))
    }
}

impl StoredValueHeads {
    fn new(spec: ValueHeadsConfig, weights: Weights) -> Result<Self> {
        for ParamSpec { name, shape, .. } in spec.saved_tensors() {
            if weights.shape(&name) != shape {
                let problem = match weights.contains(&name) {
                    true => format!("its shape is {:?}, but the other heads imply {shape:?}", weights.shape(&name)),
                    false => "it is missing".into(),
                };
                return Err(weights.tensor_error(&name, problem, SAVE_AGAIN));
            }
        }
        Ok(Self { spec, weights })
    }

    /// From a critic's flat parameters.
    pub(in crate::adapter) fn from_parameters(spec: &ValueHeadsConfig, parameters: &[f32]) -> Self {
        let (len, target_len) = (spec.num_parameters(), spec.num_target_parameters());
        let mut kept = parameters[..len - 2 * target_len].iter().chain(&parameters[len - target_len..]).copied();
        let cut = |slot: ParamSpec| (slot.name.clone(), kept.by_ref().take(slot.num_elements()).collect());
        let mut tensors = spec.saved_tensors().into_iter().map(cut).collect();
        Self::from_flat_tensors(spec.clone(), &mut tensors, Path::new("")).expect("the vectors were cut to their sizes")
    }

    /// Takes its flat tensors out of those of the file at `path`.
    pub(in crate::adapter) fn from_flat_tensors(
        spec: ValueHeadsConfig,
        tensors: &mut BTreeMap<String, Vec<f32>>,
        path: &Path,
    ) -> Result<Self> {
        let entries = spec.saved_tensors().into_iter().filter_map(|slot| {
            let values = Arc::new(tensors.remove(&slot.name)?);
            let shape = if values.len() == slot.num_elements() { slot.shape } else { vec![values.len()] };
            Some((slot.name, LazyTensor::from_fn(path, shape, move || Ok(HostData::F32(values.to_vec())))))
        });
        let weights = Weights::new(path, entries.collect());
        Self::new(spec, weights)
    }

    /// Takes the heads of trlX out of a checkpoint, if it has any. Their number and sizes are those of the tensors.
    pub fn take_from(checkpoint: &mut Weights, decoding: IlqlDecoding) -> Result<Option<Self>> {
        let weights = checkpoint.split_off(PREFIX);
        if weights.names().next().is_none() {
            return Ok(None);
        }
        let matrix = |part: &str| match *weights.shape(&format!("{PREFIX}{part}")) {
            [rows @ (1..), columns @ (1..)] => Ok([rows, columns]),
            _ => Err(weights.tensor_error(&format!("{PREFIX}{part}"), "it is missing, or no matrix", SAVE_AGAIN)),
        };
        let ([width, hidden], [vocabulary, _]) = (matrix("v_head.0.weight")?, matrix("target_q_heads.0.2.weight")?);
        let q_heads = 1 + usize::from(weights.names().any(|name| name.contains("q_heads.1.")));
        let spec = ValueHeadsConfig { q_heads, hidden, width, vocabulary, returns: None, decoding };
        let known = Vec::from_iter(spec.saved_tensors().into_iter().chain(spec.online().flatten()));
        if let Some(name) = weights.names().find(|name| known.iter().all(|slot| slot.name != *name)) {
            return Err(weights.tensor_error(
                name,
                "the heads of ILQL have no such tensor",
                "use heads as trlX saves them",
            ));
        }
        Self::new(spec, weights).map(Some)
    }

    /// With its tensors in the file [`TENSORS`] at `path`.
    pub fn open(spec: ValueHeadsConfig, path: PathBuf) -> Result<Self> {
        Self::new(spec, Weights::open_file(path)?)
    }

    /// Writes [`SETTINGS`] and [`TENSORS`], one tensor at a time.
    pub fn export(&self, folder: &Path) -> Result<()> {
        let (slots, storage) = (self.spec.saved_tensors(), self.weights.lossless_dtype());
        let shapes = slots.iter().map(|slot| (&slot.name[..], slot.shape.clone()));
        let mut writer = SafetensorsWriter::new(&folder.join(TENSORS_FILE), ("format", "pt"), storage, shapes)?;
        for slot in &slots {
            writer.write(self.weights.read(&slot.name, &slot.shape)?.cast(storage).values.bytes())?;
        }
        writer.finish()?;
        write_versioned(&folder.join(SETTINGS_FILE), VERSION, &self.spec)
    }

    /// Its tensors, flat.
    pub(in crate::adapter) fn flat_tensors(&self) -> Result<Vec<(String, Vec<f32>)>> {
        let read =
            |slot: ParamSpec| self.weights.read(&slot.name, &slot.shape).map(|matrix| (slot.name, matrix.to_f32()));
        self.spec.saved_tensors().into_iter().map(read).collect()
    }

    /// Flat parameters to go on from, in which the Q heads equal their targets.
    pub fn parameters(&self) -> Result<Vec<f32>> {
        let mut parameters = Vec::from_iter(self.flat_tensors()?.into_iter().flat_map(|(_, values)| values));
        parameters.extend_from_within(parameters.len() - self.spec.num_target_parameters()..);
        Ok(parameters)
    }

    /// Refuses heads that are for a model of other sizes.
    pub fn check_compatible(&self, hidden: usize, vocabulary: usize) -> Result<()> {
        let ValueHeadsConfig { hidden: own_hidden, vocabulary: own_vocabulary, .. } = self.spec;
        if (own_hidden, own_vocabulary) == (hidden, vocabulary) {
            return Ok(());
        }
        let problem = format!(
            "the heads are for a hidden size of {own_hidden} and {own_vocabulary} tokens, and the model has {hidden} and {vocabulary}"
        );
        Err(self.weights.tensor_error(
            &format!("{PREFIX}v_head.0.weight"),
            problem,
            "use them with the model that they were trained on",
        ))
    }

    pub fn load<B: TransformerOps>(
        &self,
        storage: WeightDtype,
        ranks: &ProcessGroup,
        device: &B::Device,
    ) -> Result<ValueHeads<B>> {
        let read = |spec: &ParamSpec| self.weights.read(&spec.name, &spec.shape);
        ValueHeads::load(&self.spec, read, storage, ranks, device)
    }
}
