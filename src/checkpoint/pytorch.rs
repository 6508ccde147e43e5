//! Files that `torch.save` wrote. Their pickle is parsed as data: nothing that it names is imported or called.

use std::collections::BTreeMap;
use std::path::Path;

use bytemuck::pod_collect_to_vec;
use half::{bf16, f16};
use pytorch_reader::{DType, PytorchReader};

use crate::error::{Error, Result};

/// No tensor of an expert comes near this, whereas a file can claim any size.
const MOST_VALUES: usize = 1 << 24;

/// Every tensor of a small file, flat and by name.
pub fn read(path: &Path) -> Result<BTreeMap<String, Vec<f32>>> {
    const REMEDY: &str = "give a whole file of named tensors that `torch.save` wrote";
    std::fs::File::open(path).map_err(|cause| Error::reading(path, &cause))?;
    let reader = PytorchReader::new(path).map_err(|cause| {
        Error::input(path.display(), format!("it cannot be read as a PyTorch file: {cause}"), REMEDY)
    })?;
    let tensors: BTreeMap<_, _> = reader.into_tensors().into_iter().collect();
    let read = tensors.into_iter().map(|(name, tensor)| {
        let fault = |problem: &dyn std::fmt::Display| {
            Error::input(format!("{}, tensor {name:?}", path.display()), problem, REMEDY)
        };
        if tensor.num_elements() > MOST_VALUES {
            return Err(fault(&"it is too large to be part of an expert"));
        }
        let bytes = tensor.read().map_err(|cause| fault(&cause))?;
        let values: Vec<f32> = match tensor.dtype() {
            DType::F32 => pod_collect_to_vec(&bytes),
            DType::F64 => pod_collect_to_vec::<_, f64>(&bytes).into_iter().map(|value| value as f32).collect(),
            DType::BF16 => pod_collect_to_vec::<_, bf16>(&bytes).into_iter().map(f32::from).collect(),
            DType::F16 => pod_collect_to_vec::<_, f16>(&bytes).into_iter().map(f32::from).collect(),
            other => return Err(fault(&format!("it holds {other:?}, not floats"))),
        };
        if !values.iter().all(|value| value.is_finite()) {
            return Err(fault(&"it holds NaN or infinity"));
        }
        Ok((name, values))
    });
    read.collect()
}
