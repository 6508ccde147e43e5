//! Files that `torch.save` wrote. Their pickle is parsed as data: nothing that it names is imported or called.

use std::collections::BTreeMap;
use std::path::Path;

use bytemuck::pod_collect_to_vec;
use half::f16;
use half::slice::HalfFloatSliceExt;
use pytorch_reader::{DType, PickleValue, PytorchError, PytorchReader, Tensor};
use safetensors::Dtype;

use super::Entry;
use crate::backend::{Matrix, Values};
use crate::error::{Error, Result};

/// No tensor of an expert comes near this, whereas a file can claim any size.
const MOST_VALUES: usize = 1 << 24;
const REMEDY: &str = "give a whole file of named tensors that `torch.save` wrote; if a copy broke off, copy it again";

/// Those under `state_dict`, where a trainer keeps them beside its optimiser's, or else all.
fn tensors(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    std::fs::File::open(path).map_err(|cause| Error::reading(path, &cause))?;
    let reader = match PytorchReader::with_top_level_key(path, "state_dict") {
        Err(PytorchError::KeyNotFound(_) | PytorchError::InvalidFormat(_)) => PytorchReader::new(path),
        opened => opened,
    };
    let reader = reader.map_err(|cause| {
        let what = if let PytorchError::Zip(_) = cause { "it is cut off or damaged, and" } else { "it" };
        Error::input(path.display(), format!("{what} cannot be read as a PyTorch file: {cause}"), REMEDY)
    })?;
    Ok(reader.into_tensors().into_iter().collect())
}

fn fault(path: &Path, tensor: &Tensor, problem: impl std::fmt::Display) -> Error {
    Error::input(format!("{}, tensor {:?}", path.display(), tensor.name), problem, REMEDY)
}

fn values(path: &Path, tensor: &Tensor) -> Result<Values> {
    let bytes = tensor.read().map_err(|cause| fault(path, tensor, cause))?;
    Ok(match tensor.dtype() {
        DType::F32 => Values::F32(pod_collect_to_vec(&bytes)),
        DType::F64 => Values::F32(pod_collect_to_vec::<_, f64>(&bytes).into_iter().map(|value| value as f32).collect()),
        DType::BF16 => Values::Bf16(pod_collect_to_vec(&bytes)),
        DType::F16 => Values::F32(pod_collect_to_vec::<_, f16>(&bytes).to_f32_vec()),
        other => return Err(fault(path, tensor, format!("it holds {other:?}, not floats"))),
    })
}

/// The tensors of a model's file, none of them read yet.
pub(super) fn entries(path: &Path) -> Result<BTreeMap<String, Entry>> {
    let entry = |(name, tensor): (String, Tensor)| {
        let dtype = match tensor.dtype() {
            DType::F64 => Dtype::F64,
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            whole => [Dtype::I8, Dtype::I16, Dtype::I32, Dtype::I64][whole.size().ilog2() as usize],
        };
        let (file, shape) = (path.to_owned(), tensor.shape().to_vec());
        (name, Entry::new(path, dtype, shape, move || values(&file, &tensor)))
    };
    Ok(tensors(path)?.into_iter().map(entry).collect())
}

/// A whole number that stands beside the tensors.
pub(super) fn counter(path: &Path, key: &str) -> Option<i64> {
    let PickleValue::Int(number) = PytorchReader::read_pickle_data(path, Some(key)).ok()? else { return None };
    Some(number)
}

/// Every tensor of a small file, flat and by name.
pub fn read(path: &Path) -> Result<BTreeMap<String, Vec<f32>>> {
    let read = |(name, tensor): (String, Tensor)| {
        if tensor.num_elements() > MOST_VALUES {
            return Err(fault(path, &tensor, "it is too large to be part of an expert"));
        }
        let values = Matrix { rows: 1, columns: tensor.num_elements(), values: values(path, &tensor)? }.to_f32();
        if !values.iter().all(|value| value.is_finite()) {
            return Err(fault(path, &tensor, "it holds NaN or infinity"));
        }
        Ok((name, values))
    };
    tensors(path)?.into_iter().map(read).collect()
}
