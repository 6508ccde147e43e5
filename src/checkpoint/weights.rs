//! A model's tensors by name. Each is read only when it is asked for, so that a model is never held twice.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::cast_slice;
use safetensors::Dtype;
use serde::Deserialize;

use super::{FETCH_AGAIN, ModelSource, is_plain_name, pytorch, reader};
use crate::backend::{HostData, HostMatrix, WeightDtype};
use crate::util::error::{Error, Result};
use crate::util::files::read_json;
use crate::util::monitor::Monitor;

pub const SAFETENSORS_FILE: &str = "model.safetensors";
/// The names of a model's weights or of their index, in the order in which they are looked for.
pub(super) const WEIGHT_FILES: [&str; 4] =
    [SAFETENSORS_FILE, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

#[derive(Debug, Clone)]
pub struct Weights {
    /// The single file, or what stands for them all.
    path: PathBuf,
    tensors: BTreeMap<String, LazyTensor>,
}

/// A tensor, and the way to its values.
#[derive(Clone)]
pub struct LazyTensor {
    pub(super) file: PathBuf,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// Whether `values` gives the transpose of a matrix of this shape.
    is_transposed: bool,
    /// Only for f32, f16 and bf16.
    pub(super) values: Arc<dyn Fn() -> Result<HostData> + Send + Sync>,
    /// Where they begin in a safetensors file, from which a part can be read alone.
    pub(super) offset: Option<u64>,
}

impl LazyTensor {
    pub(super) fn new(
        file: &Path,
        dtype: Dtype,
        shape: Vec<usize>,
        values: impl Fn() -> Result<HostData> + Send + Sync + 'static,
    ) -> Self {
        Self { file: file.to_owned(), dtype, shape, is_transposed: false, values: Arc::new(values), offset: None }
    }

    pub fn from_fn(
        file: &Path,
        shape: Vec<usize>,
        values: impl Fn() -> Result<HostData> + Send + Sync + 'static,
    ) -> Self {
        Self::new(file, Dtype::F32, shape, values)
    }

    pub(super) fn transpose(&mut self) {
        self.shape.reverse();
        self.is_transposed ^= true;
    }
}

impl fmt::Debug for LazyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// A hash of a tensor's values. It does not depend on the file, nor on which number format holds the same values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TensorDigest(pub blake3::Hash);

impl TensorDigest {
    pub fn from_matrix(matrix: &HostMatrix) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(cast_slice(&[matrix.rows as u64, matrix.columns as u64]));
        match &matrix.values {
            HostData::Bf16(values) => hasher.update(cast_slice(values)),
            HostData::F32(values) if values.iter().any(|value| value.to_bits() << 16 != 0) => {
                hasher.update(cast_slice(values))
            }
            HostData::F32(values) => values.chunks(1 << 16).fold(&mut hasher, |hasher, values| {
                hasher
                    .update(cast_slice(&values.iter().map(|value| (value.to_bits() >> 16) as u16).collect::<Vec<_>>()))
            }),
        };
        Self(hasher.finalize())
    }
}

impl Weights {
    pub fn new(path: &Path, tensors: BTreeMap<String, LazyTensor>) -> Self {
        Self { path: path.to_owned(), tensors }
    }

    /// Finds the files and checks their headers and lengths.
    pub fn open(source: &ModelSource, monitor: &dyn Monitor) -> Result<Self> {
        if let Some(megatron) = source.megatron() {
            return Ok(megatron.weights.clone());
        }
        let mut found = WEIGHT_FILES.iter().filter_map(|file| source.optional_file(file, monitor).transpose());
        let remedy = "download or copy the model again; to train from random weights, set `model.init = \"random\"`";
        let path = found.next().ok_or_else(|| source.missing_file_error(SAFETENSORS_FILE, remedy))??;
        let mut weights = match path.extension().is_some_and(|extension| extension == "json") {
            true => Self::sharded(path, source, monitor)?,
            false => Self::open_file(path)?,
        };
        if ["v_head.", "frozen_head."].map(|part| weights.split_off(part)).iter().any(|part| !part.tensors.is_empty()) {
            monitor.note("The checkpoint has the value head of PPO, which plays no part in generation and is left out");
        }
        // trlX keeps the language model under this name, beside its heads.
        weights.rename_all(|name| Some(name.strip_prefix("base_model.").unwrap_or(name).to_owned()));
        Ok(weights)
    }

    fn sharded(path: PathBuf, source: &ModelSource, monitor: &dyn Monitor) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let (index, mut tensors): (Index, _) = (read_json(&path, FETCH_AGAIN)?, BTreeMap::new());
        let remedy =
            format!("{} lists it, so download or copy it again", path.file_name().unwrap_or_default().display());
        for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
            if !is_plain_name(shard) {
                let problem = format!("the shard {shard:?} is not a plain file name");
                return Err(Error::input(path.display(), problem, "keep the shards beside the index"));
            }
            tensors.extend(Self::open_file(source.required_file(shard, &remedy, monitor)?)?.tensors);
        }
        Ok(Self { path, tensors })
    }

    /// A file of PyTorch if it ends in `.bin`, and else safetensors.
    pub fn open_file(path: PathBuf) -> Result<Self> {
        let is_pickled = path.extension().is_some_and(|extension| extension == "bin");
        Ok(Self { tensors: if is_pickled { pytorch::open(&path)?.tensors } else { reader::entries(&path)? }, path })
    }

    /// Tensors for which there is no new name are dropped.
    pub fn rename_all(&mut self, new: impl Fn(&str) -> Option<String>) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.filter_map(|(name, entry)| Some((new(&name)?, entry))).collect();
    }

    /// Takes out the tensors whose names begin with `prefix`.
    pub fn split_off(&mut self, prefix: &str) -> Self {
        Self::new(&self.path, self.tensors.extract_if(.., |name, _| name.starts_with(prefix)).collect())
    }

    /// Replaces a tensor by the `parts`, by name and shape, that lie end to end in it.
    pub fn split_tensor(&mut self, name: &str, parts: impl Iterator<Item = (String, Vec<usize>)>) {
        let (Some(whole), mut start) = (self.tensors.remove(name), 0) else { return };
        for (name, shape) in parts {
            let (range, values) = (start..start + shape.iter().product::<usize>(), Arc::clone(&whole.values));
            start = range.end;
            let part = match whole.offset {
                Some(offset) => reader::entry(
                    &whole.file,
                    offset + (range.start * whole.dtype.bitsize() / 8) as u64,
                    whole.dtype,
                    shape,
                ),
                None => LazyTensor::new(&whole.file, whole.dtype, shape, move || {
                    Ok(HostData::concat_ranges(&[values()?], &[(0, range.clone())]))
                }),
            };
            self.tensors.insert(name, part);
        }
    }

    pub fn transpose(&mut self, name: &str) {
        self.tensors.get_mut(name).into_iter().for_each(LazyTensor::transpose);
    }

    pub fn rename(&mut self, old: &str, new: &str) {
        let entry = self.tensors.remove(old);
        self.tensors.extend(entry.map(|entry| (new.to_owned(), entry)));
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        self.tensors.get(name).map_or(&[], |entry| &entry.shape)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The narrowest storage that holds every matrix exactly. That is f32 for a checkpoint in f16.
    pub fn lossless_dtype(&self) -> WeightDtype {
        let narrow = self.tensors.values().all(|entry| entry.shape.len() != 2 || entry.dtype == Dtype::BF16);
        if narrow { WeightDtype::Bf16 } else { WeightDtype::F32 }
    }

    /// An error about one tensor, placed in its file.
    pub fn tensor_error(&self, name: &str, problem: impl std::fmt::Display, remedy: &str) -> Error {
        let file = self.tensors.get(name).map_or(&self.path, |entry| &entry.file);
        Error::input(format!("{}, tensor `{name}`", file.display()), problem, remedy)
    }

    /// Checks that a tensor is there, with this shape, in a number format that can be read.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        const MISMATCH: &str = "check that config.json and the weights come from the same model";
        let entry = self.tensors.get(name).ok_or_else(|| self.tensor_error(name, "it is missing", MISMATCH))?;
        if !matches!(entry.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            return Err(self.tensor_error(
                name,
                format!("{} is not supported", entry.dtype),
                "use a checkpoint in f32, f16 or bf16",
            ));
        }
        if entry.shape != shape {
            return Err(self.tensor_error(
                name,
                format!("its shape is {:?}, but config.json implies {shape:?}", entry.shape),
                MISMATCH,
            ));
        }
        Ok(())
    }

    /// A matrix or a vector, with its values exactly as stored.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<HostMatrix> {
        self.check(name, shape)?;
        let entry = &self.tensors[name];
        let values = (entry.values)()?;
        // Folded without an early exit, which lets the scan vectorise.
        let finite = match &values {
            HostData::Bf16(values) => values.iter().fold(true, |finite, value| finite & value.is_finite()),
            HostData::F32(values) => values.iter().fold(true, |finite, value| finite & value.is_finite()),
        };
        if !finite {
            return Err(self.tensor_error(name, "it holds NaN or infinity", FETCH_AGAIN));
        }
        let columns = if entry.is_transposed { shape[0] } else { shape[shape.len() - 1] };
        let matrix = HostMatrix { rows: shape.iter().product::<usize>() / columns, columns, values };
        Ok(if entry.is_transposed { matrix.transposed() } else { matrix })
    }
}
