//! A model's safetensors files, single or sharded, read one tensor at a time so that a model is never held twice.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::{Source, is_plain_name};
use crate::backend::{Matrix, Storage, Values};
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::monitor::Monitor;

pub const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit on a header.
const HEADER_BYTES: u64 = 100_000_000;
const FETCH_AGAIN: &str = "delete the file and download or copy it again";

pub struct Weights {
    /// The single file, or the index.
    path: PathBuf,
    tensors: BTreeMap<String, Entry>,
}

struct Entry {
    file: PathBuf,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// A hash of a tensor's values. It does not depend on the file, nor on which number format holds the same values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Digest(pub blake3::Hash);

impl Digest {
    pub fn of(matrix: &Matrix) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(cast_slice(&[matrix.rows as u64, matrix.columns as u64]));
        match &matrix.values {
            Values::Bf16(values) => hasher.update(cast_slice(values)),
            Values::F32(values) if values.iter().any(|value| value.to_bits() << 16 != 0) => {
                hasher.update(cast_slice(values))
            }
            Values::F32(values) => values.chunks(1 << 16).fold(&mut hasher, |hasher, values| {
                hasher
                    .update(cast_slice(&values.iter().map(|value| (value.to_bits() >> 16) as u16).collect::<Vec<_>>()))
            }),
        };
        Self(hasher.finalize())
    }
}

impl Weights {
    /// Finds the files and checks their headers and lengths.
    pub fn open(source: &Source, monitor: &dyn Monitor) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if let Some(path) = source.optional(SINGLE, monitor)? {
            return Self::single(path);
        }
        let mut tensors = BTreeMap::new();
        let remedy = "download or copy the model again; weights must be safetensors, single or with an index of shards";
        let path = source.find(INDEX, monitor)?.ok_or_else(|| source.missing(SINGLE, remedy))?;
        let index: Index = read_json(&path, FETCH_AGAIN)?;
        for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
            if !is_plain_name(shard) {
                let problem = format!("the shard {shard:?} is not a plain file name");
                return Err(Error::input(path.display(), problem, "keep the shards beside the index"));
            }
            read_header(
                &source.required(shard, &format!("{INDEX} lists it, so download or copy it again"), monitor)?,
                &mut tensors,
            )?;
        }
        Ok(Self { path, tensors })
    }

    pub fn single(path: PathBuf) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        read_header(&path, &mut tensors).map(|()| Self { path, tensors })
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
    pub fn storage(&self) -> Storage {
        let narrow = self.tensors.values().all(|entry| entry.shape.len() != 2 || entry.dtype == Dtype::BF16);
        if narrow { Storage::Bf16 } else { Storage::F32 }
    }

    /// An error about one tensor, placed in its file.
    pub fn fault(&self, name: &str, problem: impl std::fmt::Display, remedy: &str) -> Error {
        let file = self.tensors.get(name).map_or(&self.path, |entry| &entry.file);
        Error::input(format!("{}, tensor `{name}`", file.display()), problem, remedy)
    }

    /// Checks that a tensor is there, with this shape, in a number format that can be read.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        const MISMATCH: &str = "check that config.json and the weights come from the same model";
        let entry = self.tensors.get(name).ok_or_else(|| self.fault(name, "it is missing", MISMATCH))?;
        if !matches!(entry.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            return Err(self.fault(
                name,
                format!("{} is not supported", entry.dtype),
                "use a checkpoint in f32, f16 or bf16",
            ));
        }
        if entry.shape != shape {
            return Err(self.fault(
                name,
                format!("its shape is {:?}, but config.json implies {shape:?}", entry.shape),
                MISMATCH,
            ));
        }
        Ok(())
    }

    /// A matrix or a vector, exactly as stored.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.check(name, shape)?;
        let entry = &self.tensors[name];
        let values = match entry.dtype {
            Dtype::BF16 => Values::Bf16(entry.read::<bf16>()?),
            Dtype::F16 => Values::F32(entry.read::<f16>()?.to_f32_vec()),
            _ => Values::F32(entry.read()?),
        };
        // Folded without an early exit, which lets the scan vectorise.
        let finite = match &values {
            Values::Bf16(values) => values.iter().fold(true, |finite, value| finite & value.is_finite()),
            Values::F32(values) => values.iter().fold(true, |finite, value| finite & value.is_finite()),
        };
        if !finite {
            return Err(self.fault(name, "it holds NaN or infinity", FETCH_AGAIN));
        }
        let columns = shape[shape.len() - 1];
        Ok(Matrix { rows: shape.iter().product::<usize>() / columns, columns, values })
    }
}

impl Entry {
    fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.shape.iter().product());
        let mut read = || {
            let mut file = File::open(&self.file)?;
            file.seek(SeekFrom::Start(self.offset))?;
            file.read_exact(cast_slice_mut(&mut values))
        };
        read().map_err(|cause| Error::reading(&self.file, &cause))?;
        Ok(values)
    }
}

fn read_header(path: &Path, tensors: &mut BTreeMap<String, Entry>) -> Result<()> {
    let unreadable = |cause| Error::reading(path, &cause);
    let mut file = File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    let cut_off = |needed: u64| {
        Error::input(path.display(), format!("the file is cut off at byte {length} of at least {needed}"), FETCH_AGAIN)
    };
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|_| cut_off(8))?;
    if &prefix == b"version " {
        return Err(Error::input(
            path.display(),
            "this is a Git LFS pointer, not the weights",
            "run `git lfs pull` there",
        ));
    }
    let header_length = u64::from_le_bytes(prefix);
    if header_length > HEADER_BYTES {
        return Err(Error::input(path.display(), "its first bytes are not those of a safetensors file", FETCH_AGAIN));
    }
    let start = 8 + header_length;
    let mut header = vec![0; header_length as usize];
    file.read_exact(&mut header).map_err(|_| cut_off(start))?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| Error::input(path.display(), format!("its header is damaged: {cause}"), FETCH_AGAIN))?;
    let end = start.saturating_add(header.data_len() as u64);
    if length < end {
        return Err(cut_off(end));
    }
    for (name, info) in header.tensors() {
        let offset = start + info.data_offsets.0 as u64;
        tensors.insert(name, Entry { file: path.to_owned(), offset, dtype: info.dtype, shape: info.shape.clone() });
    }
    Ok(())
}
