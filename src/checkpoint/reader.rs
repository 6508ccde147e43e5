//! Reading a safetensors file one tensor at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use bytemuck::{Pod, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{FETCH_AGAIN, LFS_START, LazyTensor, lfs_pointer};
use crate::backend::HostData;
use crate::util::error::{Error, Result};
use crate::util::limits::MAX_HEADER_BYTES;

/// The file at the start of its numbers, that offset and its header, once the header and the length are checked.
pub fn open(path: &Path, remedy: &str) -> Result<(File, u64, Metadata)> {
    let unreadable = |cause| Error::reading(path, &cause);
    let mut file = File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    let cut_off = |needed: u64| {
        Error::input(path.display(), format!("it is damaged or cut off at byte {length} of at least {needed}"), remedy)
    };
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|_| cut_off(8))?;
    if &prefix == LFS_START {
        return Err(lfs_pointer(path));
    }
    let header_length = u64::from_le_bytes(prefix);
    if header_length > MAX_HEADER_BYTES {
        return Err(Error::input(
            path.display(),
            "it is damaged: its first bytes are not those of a safetensors file",
            remedy,
        ));
    }
    let start = 8 + header_length;
    if length < start {
        return Err(cut_off(start));
    }
    let mut header = vec![0; header_length as usize];
    file.read_exact(&mut header).map_err(|_| cut_off(start))?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| Error::input(path.display(), format!("its header is damaged: {cause}"), remedy))?;
    let end = start.saturating_add(header.data_len() as u64);
    if length < end {
        return Err(cut_off(end));
    }
    Ok((file, start, header))
}

pub fn entries(path: &Path) -> Result<BTreeMap<String, LazyTensor>> {
    let (_, start, header) = open(path, FETCH_AGAIN)?;
    let located = |info: &TensorInfo| entry(path, start + info.data_offsets.0 as u64, info.dtype, info.shape.clone());
    Ok(header.tensors().into_iter().map(|(name, info)| (name, located(info))).collect())
}

pub fn entry(path: &Path, offset: u64, dtype: Dtype, shape: Vec<usize>) -> LazyTensor {
    let (file, len) = (path.to_owned(), shape.iter().product());
    let mut entry = LazyTensor::new(path, dtype, shape, move || {
        Ok(match dtype {
            Dtype::BF16 => HostData::Bf16(read_at(&file, offset, len)?),
            Dtype::F16 => HostData::F32(read_at::<f16>(&file, offset, len)?.to_f32_vec()),
            _ => HostData::F32(read_at(&file, offset, len)?),
        })
    });
    entry.offset = Some(offset);
    entry
}

fn read_at<T: Pod>(path: &Path, offset: u64, len: usize) -> Result<Vec<T>> {
    let mut values = bytemuck::zeroed_vec(len);
    let mut read = || {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(cast_slice_mut(&mut values))
    };
    read().map_err(|cause| Error::reading(path, &cause))?;
    Ok(values)
}
