//! Writes a safetensors file one tensor at a time. The `safetensors` crate's writer needs them all in memory first.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, json};

use crate::backend::WeightDtype;
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;

/// The one key and value in the metadata of a safetensors file.
pub struct MetadataEntry<'a> {
    pub key: &'a str,
    pub value: &'a str,
}

/// The metadata that `transformers` wants in a safetensors file.
pub const PYTORCH_METADATA: MetadataEntry = MetadataEntry { key: "format", value: "pt" };

/// A safetensors file that is being written. It appears at its path only after [`Self::finish`].
pub struct SafetensorsWriter {
    file: AtomicFile,
    /// How many of the bytes that the header announces are still to be written.
    remaining_bytes: usize,
}

impl SafetensorsWriter {
    /// Writes the header for `tensors` of these names and shapes.
    ///
    /// The caller then writes the tensors in the same order, as [`HostMatrix::cast`](crate::backend::HostMatrix::cast)
    /// to `dtype` gives them.
    pub fn new<'a>(
        path: &Path,
        metadata: MetadataEntry,
        dtype: WeightDtype,
        tensors: impl IntoIterator<Item = (&'a str, Vec<usize>)>,
    ) -> Result<Self> {
        let dtype = if dtype == WeightDtype::Bf16 { safetensors::Dtype::BF16 } else { safetensors::Dtype::F32 };
        let element_bytes = dtype.bitsize() / 8;

        let mut header = Map::new();
        header.insert("__metadata__".to_owned(), json!({ metadata.key: metadata.value }));
        let mut data_len = 0;
        for (name, shape) in tensors {
            let start = data_len;
            data_len += element_bytes * shape.iter().product::<usize>();
            header
                .insert(name.to_owned(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, data_len] }));
        }
        // Padding with spaces aligns the data to 8 bytes.
        let mut header = json!(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let header_len = (header.len() as u64).to_le_bytes();

        let remaining_bytes = header_len.len() + header.len() + data_len;
        let mut writer = Self { file: AtomicFile::new(path)?, remaining_bytes };
        writer.write(&header_len)?;
        writer.write(&header)?;
        Ok(writer)
    }

    /// Appends the bytes of the next tensor, or a part of them.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.remaining_bytes -= bytes.len();
        self.file.file().write_all(bytes).map_err(|cause| Error::writing(self.file.path(), &cause))
    }

    /// Moves the file into place. Panics unless exactly the announced bytes were written.
    pub fn finish(self) -> Result<()> {
        assert_eq!(self.remaining_bytes, 0, "the tensors are not those that the header lists");
        self.file.commit()
    }
}
