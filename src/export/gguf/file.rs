//! The GGUF container, version 3: typed metadata, a description of each tensor, and then their data.

use std::io::Write;
use std::path::Path;

use super::tensor_type::Quantization;
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;

/// The name of the file in an export's folder.
pub const MODEL_FILE: &str = "model.gguf";
const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
/// The data of each tensor begins at a multiple of this many bytes.
const ALIGNMENT: usize = 32;

/// A type that a metadata entry can have.
pub trait MetadataValue {
    const TYPE_ID: u32;

    fn write_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! impl_for_number {
    ($number:ty, $type_id:expr) => {
        impl MetadataValue for $number {
            const TYPE_ID: u32 = $type_id;

            fn write_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    };
}
impl_for_number!(u32, 4);
impl_for_number!(i32, 5);
impl_for_number!(f32, 6);
impl_for_number!(u64, 10);

/// llama.cpp reads the sizes of a model as 32-bit numbers.
impl MetadataValue for usize {
    const TYPE_ID: u32 = u32::TYPE_ID;

    fn write_to(&self, bytes: &mut Vec<u8>) {
        u32::try_from(*self).unwrap_or(u32::MAX).write_to(bytes);
    }
}

impl MetadataValue for bool {
    const TYPE_ID: u32 = 7;

    fn write_to(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl MetadataValue for &str {
    const TYPE_ID: u32 = 8;

    fn write_to(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).write_to(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: MetadataValue> MetadataValue for Vec<T> {
    const TYPE_ID: u32 = 9;

    fn write_to(&self, bytes: &mut Vec<u8>) {
        T::TYPE_ID.write_to(bytes);
        (self.len() as u64).write_to(bytes);
        for item in self {
            item.write_to(bytes);
        }
    }
}

/// The encoded keys and values of a file.
#[derive(Default)]
pub struct Metadata {
    bytes: Vec<u8>,
    num_entries: u64,
}

impl Metadata {
    /// Adds an entry, whose key must be new.
    pub fn add<T: MetadataValue>(&mut self, key: &str, value: T) {
        key.write_to(&mut self.bytes);
        T::TYPE_ID.write_to(&mut self.bytes);
        value.write_to(&mut self.bytes);
        self.num_entries += 1;
    }
}

/// What the header says of a tensor.
pub struct TensorInfo {
    pub name: String,
    /// The outermost axis comes first, as in PyTorch.
    pub shape: Vec<usize>,
    pub tensor_type: Quantization,
}

impl TensorInfo {
    fn num_bytes(&self) -> usize {
        self.tensor_type.num_bytes(self.shape.iter().product())
    }
}

/// All that comes before the tensors' data.
pub struct Header {
    bytes: Vec<u8>,
    /// The byte of the file at which each tensor's data begins.
    pub tensor_offsets: Vec<usize>,
    file_len: usize,
}

impl Header {
    pub fn new(metadata: &Metadata, tensors: &[&TensorInfo]) -> Self {
        let mut bytes = MAGIC.to_vec();
        VERSION.write_to(&mut bytes);
        (tensors.len() as u64).write_to(&mut bytes);
        metadata.num_entries.write_to(&mut bytes);
        bytes.extend(&metadata.bytes);

        let mut offsets = Vec::new();
        let mut data_len = 0;
        for tensor in tensors {
            tensor.name.as_str().write_to(&mut bytes);
            tensor.shape.len().write_to(&mut bytes);
            for &size in tensor.shape.iter().rev() {
                (size as u64).write_to(&mut bytes);
            }
            tensor.tensor_type.ggml_type().write_to(&mut bytes);
            (data_len as u64).write_to(&mut bytes);
            offsets.push(data_len);
            data_len += tensor.num_bytes().next_multiple_of(ALIGNMENT);
        }
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        let tensor_offsets = offsets.into_iter().map(|offset| bytes.len() + offset).collect();
        Self { file_len: bytes.len() + data_len, bytes, tensor_offsets }
    }
}

/// A file that is being written from its start to its end. It appears at its path only after [`Self::finish`].
pub struct GgufWriter {
    file: AtomicFile,
    position: usize,
    file_len: usize,
}

impl GgufWriter {
    pub fn new(path: &Path, header: &Header) -> Result<Self> {
        let mut writer = Self { file: AtomicFile::new(path)?, position: 0, file_len: header.file_len };
        writer.write_at(0, &header.bytes)?;
        Ok(writer)
    }

    /// Pads the file up to `offset`, and appends `bytes`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let padding = &[0; ALIGNMENT][..offset - self.position];
        self.position = offset + bytes.len();
        let mut file = self.file.file();
        let written = file.write_all(padding).and_then(|()| file.write_all(bytes));
        written.map_err(|cause| Error::writing(self.file.path(), &cause))
    }

    pub fn finish(mut self) -> Result<()> {
        self.write_at(self.file_len, &[])?;
        self.file.commit()
    }
}
