//! Reads a safetensors file one tensor at a time.
//!
//! The file is the length of its JSON header as a little-endian `u64`, then that header, and then the tensors' data.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use bytemuck::{Pod, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::errors::{DAMAGED_FILE_HELP, LFS_POINTER_PREFIX, lfs_pointer_error};
use super::lazy_tensor::LazyTensor;
use crate::backend::HostData;
use crate::util::error::{Error, Result};
use crate::util::limits::MAX_HEADER_BYTES;

/// The size of the number with which the file begins.
const HEADER_LEN_BYTES: u64 = 8;

/// A safetensors file whose header has been read.
pub struct SafetensorsFile {
    /// The file, positioned at `data_start`.
    pub file: File,
    /// The byte at which the tensors' data begins.
    pub data_start: u64,
    pub header: Metadata,
}

/// Opens a safetensors file and checks its header and its length.
pub fn open(path: &Path, help: &str) -> Result<SafetensorsFile> {
    let read_error = |cause| Error::reading(path, &cause);
    let mut file = File::open(path).map_err(read_error)?;
    let file_len = file.metadata().map_err(read_error)?.len();
    let truncated_error = |needed_len: u64| {
        let problem = format!("it is damaged or cut off at byte {file_len} of at least {needed_len}");
        Error::input(path.display(), problem, help)
    };

    let mut prefix = [0; HEADER_LEN_BYTES as usize];
    file.read_exact(&mut prefix).map_err(|_| truncated_error(HEADER_LEN_BYTES))?;
    if &prefix == LFS_POINTER_PREFIX {
        return Err(lfs_pointer_error(path));
    }
    let header_len = u64::from_le_bytes(prefix);
    if header_len > MAX_HEADER_BYTES {
        let problem = "it is damaged: its first bytes are not those of a safetensors file";
        return Err(Error::input(path.display(), problem, help));
    }
    let data_start = HEADER_LEN_BYTES + header_len;
    if file_len < data_start {
        return Err(truncated_error(data_start));
    }

    let mut header_json = vec![0; header_len as usize];
    file.read_exact(&mut header_json).map_err(|_| truncated_error(data_start))?;
    let header: Metadata = serde_json::from_slice(&header_json)
        .map_err(|cause| Error::input(path.display(), format!("its header is damaged: {cause}"), help))?;
    let data_end = data_start.saturating_add(header.data_len() as u64);
    if file_len < data_end {
        return Err(truncated_error(data_end));
    }
    Ok(SafetensorsFile { file, data_start, header })
}

/// Lists the tensors of a safetensors file without reading their values.
pub fn list_tensors(path: &Path) -> Result<BTreeMap<String, LazyTensor>> {
    let SafetensorsFile { data_start, header, .. } = open(path, DAMAGED_FILE_HELP)?;
    let mut tensors = BTreeMap::new();
    for (name, info) in header.tensors() {
        let (start, _end) = info.data_offsets;
        tensors.insert(name, tensor_at(path, data_start + start as u64, info.dtype, info.shape.clone()));
    }
    Ok(tensors)
}

/// Returns the tensor whose values begin at byte `offset` of the file. Values in f16 are converted to f32.
pub fn tensor_at(path: &Path, offset: u64, dtype: Dtype, shape: Vec<usize>) -> LazyTensor {
    let file = path.to_owned();
    let numel = shape.iter().product();
    let loader = move || {
        Ok(match dtype {
            Dtype::BF16 => HostData::Bf16(read_values(&file, offset, numel)?),
            Dtype::F16 => HostData::F32(read_values::<f16>(&file, offset, numel)?.to_f32_vec()),
            _ => HostData::F32(read_values(&file, offset, numel)?),
        })
    };
    let mut tensor = LazyTensor::new(path, dtype, shape, loader);
    tensor.file_offset = Some(offset);
    tensor
}

fn read_values<T: Pod>(path: &Path, offset: u64, numel: usize) -> Result<Vec<T>> {
    let read_error = |cause| Error::reading(path, &cause);
    let mut values = bytemuck::zeroed_vec(numel);
    let mut file = File::open(path).map_err(read_error)?;
    file.seek(SeekFrom::Start(offset)).map_err(read_error)?;
    file.read_exact(cast_slice_mut(&mut values)).map_err(read_error)?;
    Ok(values)
}
