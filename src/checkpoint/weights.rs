//! A model's `state_dict`. Each tensor is read only when it is asked for, so that a model is never in memory twice.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;

use super::errors::DAMAGED_FILE_HELP;
use super::lazy_tensor::LazyTensor;
use super::reader;
use crate::backend::{HostData, HostMatrix, SourceRange, WeightDtype};
use crate::util::error::{Error, Result};

/// Lazily read tensors by name.
#[derive(Debug, Clone)]
pub struct Weights {
    /// The single weight file, or the index or folder that stands for several, for error messages.
    path: PathBuf,
    tensors: BTreeMap<String, LazyTensor>,
}

impl Weights {
    pub fn new(path: &Path, tensors: BTreeMap<String, LazyTensor>) -> Self {
        Self { path: path.to_owned(), tensors }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Returns the shape of a tensor, or an empty shape if there is no such tensor.
    pub fn shape(&self, name: &str) -> &[usize] {
        self.tensors.get(name).map_or(&[], |tensor| &tensor.shape)
    }

    /// Returns the narrowest dtype that holds every matrix exactly. That is f32 for a checkpoint in f16.
    pub fn lossless_dtype(&self) -> WeightDtype {
        let mut matrices = self.tensors.values().filter(|tensor| tensor.shape.len() == 2);
        if matrices.all(|matrix| matrix.dtype == Dtype::BF16) { WeightDtype::Bf16 } else { WeightDtype::F32 }
    }

    /// Renames a tensor, if it exists.
    pub fn rename(&mut self, old: &str, new: &str) {
        if let Some(tensor) = self.tensors.remove(old) {
            self.tensors.insert(new.to_owned(), tensor);
        }
    }

    /// Renames every tensor. Those for which `new_name` returns `None` are dropped.
    pub fn rename_all(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        for (name, tensor) in std::mem::take(&mut self.tensors) {
            if let Some(name) = new_name(&name) {
                self.tensors.insert(name, tensor);
            }
        }
    }

    /// Transposes a matrix, if it exists.
    pub fn transpose(&mut self, name: &str) {
        if let Some(tensor) = self.tensors.get_mut(name) {
            tensor.transpose();
        }
    }

    /// Removes and returns the tensors whose names begin with `prefix`.
    pub fn split_off(&mut self, prefix: &str) -> Self {
        let removed = self.tensors.extract_if(.., |name, _| name.starts_with(prefix)).collect();
        Self::new(&self.path, removed)
    }

    /// Replaces a fused tensor, if it exists, by the `parts` that lie end to end in it. Each is a name and a shape.
    pub fn split_tensor(&mut self, name: &str, parts: impl Iterator<Item = (String, Vec<usize>)>) {
        let Some(fused) = self.tensors.remove(name) else { return };
        let mut start = 0;
        for (part_name, shape) in parts {
            let end = start + shape.iter().product::<usize>();
            self.tensors.insert(part_name, flat_slice(&fused, start..end, shape));
            start = end;
        }
    }

    /// Returns an error about one tensor, which names the file that the tensor is in.
    pub fn tensor_error(&self, name: &str, problem: impl Display, help: &str) -> Error {
        let file = self.tensors.get(name).map_or(&self.path, |tensor| &tensor.file);
        Error::input(format!("{}, tensor `{name}`", file.display()), problem, help)
    }

    /// Checks that a tensor exists and has this shape and a supported dtype, without reading it.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        const MISMATCH_HELP: &str = "check that config.json and the weights come from the same model";
        let Some(tensor) = self.tensors.get(name) else {
            return Err(self.tensor_error(name, "it is missing", MISMATCH_HELP));
        };
        if !tensor.has_supported_dtype() {
            let problem = format!("{} is not supported", tensor.dtype);
            return Err(self.tensor_error(name, problem, "use a checkpoint in f32, f16 or bf16"));
        }
        if tensor.shape != shape {
            let problem = format!("its shape is {:?}, but config.json implies {shape:?}", tensor.shape);
            return Err(self.tensor_error(name, problem, MISMATCH_HELP));
        }
        Ok(())
    }

    /// Reads a matrix, or a vector as one row, with its values exactly as stored. NaN and infinity are errors.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<HostMatrix> {
        self.check(name, shape)?;
        let tensor = &self.tensors[name];
        let values = tensor.load()?;
        if !is_all_finite(&values) {
            return Err(self.tensor_error(name, "it holds NaN or infinity", DAMAGED_FILE_HELP));
        }
        let stored_columns = if tensor.is_transposed { shape[0] } else { shape.last().map_or(1, |&len| len.max(1)) };
        let stored_rows = shape.iter().product::<usize>() / stored_columns;
        let stored = HostMatrix { rows: stored_rows, columns: stored_columns, values };
        Ok(if tensor.is_transposed { stored.transposed() } else { stored })
    }
}

/// Returns a `range` of the flattened `tensor` as a tensor of this `shape`.
fn flat_slice(tensor: &LazyTensor, range: Range<usize>, shape: Vec<usize>) -> LazyTensor {
    if let Some(file_offset) = tensor.file_offset {
        let skipped_bytes = (range.start * tensor.dtype.bitsize() / 8) as u64;
        return reader::tensor_at(&tensor.file, file_offset + skipped_bytes, tensor.dtype, shape);
    }
    let whole = tensor.clone();
    let loader =
        move || Ok(HostData::concat_ranges(&[whole.load()?], &[SourceRange { source: 0, range: range.clone() }]));
    LazyTensor::new(&tensor.file, tensor.dtype, shape, loader)
}

fn is_all_finite(values: &HostData) -> bool {
    // `fold` has no early exit, unlike `all`, which lets the scan vectorise.
    match values {
        HostData::Bf16(values) => values.iter().fold(true, |finite, value| finite & value.is_finite()),
        HostData::F32(values) => values.iter().fold(true, |finite, value| finite & value.is_finite()),
    }
}
