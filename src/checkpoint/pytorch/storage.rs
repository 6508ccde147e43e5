//! PyTorch's storages, and the tensors that are strided views of them.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use bytemuck::pod_collect_to_vec;
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;

use crate::backend::HostData;
use crate::checkpoint::pickle::{Object, ObjectId, Pickle};

/// A storage as the pickle describes it.
pub struct StorageInfo<'a> {
    /// The name under which the file has the storage's bytes.
    pub key: &'a str,
    pub dtype: Dtype,
    pub numel: usize,
}

impl<'a> StorageInfo<'a> {
    /// Parses the persistent id `("storage", class, key, device, numel)`. Returns `None` for any other object.
    pub fn parse(pickle: &'a Pickle, id: ObjectId) -> Option<Self> {
        let &Object::Persistent(persistent_id) = pickle.object(id) else { return None };
        let &[_typename, class, key, _device, numel, ..] = pickle.items(persistent_id) else { return None };
        let dtype = match pickle.text(class)?.rsplit('.').next()? {
            "DoubleStorage" => Dtype::F64,
            "FloatStorage" => Dtype::F32,
            "HalfStorage" => Dtype::F16,
            "BFloat16Storage" => Dtype::BF16,
            "LongStorage" => Dtype::I64,
            "IntStorage" => Dtype::I32,
            "ShortStorage" => Dtype::I16,
            "CharStorage" => Dtype::I8,
            "ByteStorage" => Dtype::U8,
            "BoolStorage" => Dtype::BOOL,
            _ => return None,
        };
        Some(Self { key: pickle.text(key)?, dtype, numel: pickle.int(numel)?.try_into().ok()? })
    }
}

/// Where the bytes of a storage are in the file.
#[derive(Clone, Copy)]
pub struct StorageLocation {
    pub start: u64,
    pub num_bytes: u64,
    pub crc32: Option<u32>,
}

/// A tensor as a view of a storage, which other tensors may share. Its offset and strides count elements.
pub struct TensorView {
    pub storage: StorageLocation,
    pub dtype: Dtype,
    pub storage_offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl TensorView {
    /// Reads the values in row-major order. Values in f16 and f64 are converted to f32.
    pub fn read(&self, path: &Path) -> io::Result<HostData> {
        let mut bytes = if self.numel() == 0 { Vec::new() } else { self.read_storage_span(path)? };
        if !self.is_contiguous() {
            bytes = self.to_contiguous(&bytes);
        }
        Ok(match self.dtype {
            Dtype::F32 => HostData::F32(pod_collect_to_vec(&bytes)),
            Dtype::F64 => {
                let doubles: Vec<f64> = pod_collect_to_vec(&bytes);
                HostData::F32(doubles.into_iter().map(|value| value as f32).collect())
            }
            Dtype::BF16 => HostData::Bf16(pod_collect_to_vec(&bytes)),
            Dtype::F16 => HostData::F32(pod_collect_to_vec::<_, f16>(&bytes).to_f32_vec()),
            other => return Err(io::Error::other(format!("it holds {other}, not floats"))),
        })
    }

    fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    fn element_bytes(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    fn is_contiguous(&self) -> bool {
        let mut contiguous_stride = 1;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if size != 1 && stride != contiguous_stride {
                return false;
            }
            contiguous_stride *= size;
        }
        true
    }

    /// Gathers the elements in row-major order from the bytes that [`Self::read_storage_span`] returned.
    fn to_contiguous(&self, span: &[u8]) -> Vec<u8> {
        let element_bytes = self.element_bytes();
        let mut contiguous = Vec::with_capacity(self.numel() * element_bytes);
        for flat_index in 0..self.numel() {
            let mut outer_index = flat_index;
            let mut offset = 0;
            for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
                offset += outer_index % size * stride;
                outer_index /= size;
            }
            contiguous.extend_from_slice(&span[offset * element_bytes..][..element_bytes]);
        }
        contiguous
    }

    /// Reads the storage from the first element of a non-empty view to its last. If that is the whole storage, its
    /// checksum is verified.
    fn read_storage_span(&self, path: &Path) -> io::Result<Vec<u8>> {
        let element_bytes = self.element_bytes();
        let mut file = File::open(path)?;
        let bytes_in_file = file.metadata()?.len().saturating_sub(self.storage.start);
        let storage_numel = (self.storage.num_bytes.min(bytes_in_file) / element_bytes as u64) as usize;

        let mut span_numel: usize = 1;
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            span_numel = span_numel.saturating_add(stride.saturating_mul(size - 1));
        }
        if self.numel() > storage_numel || self.storage_offset.saturating_add(span_numel) > storage_numel {
            return Err(io::Error::other("it has more values than its storage"));
        }

        let mut bytes = vec![0; span_numel * element_bytes];
        file.seek(SeekFrom::Start(self.storage.start + (self.storage_offset * element_bytes) as u64))?;
        file.read_exact(&mut bytes)?;
        let is_whole_storage = bytes.len() as u64 == self.storage.num_bytes;
        if is_whole_storage && self.storage.crc32.is_some_and(|crc32| crc32 != crc32fast::hash(&bytes)) {
            return Err(io::Error::other("it is damaged: its values do not match their checksum"));
        }
        Ok(bytes)
    }
}
