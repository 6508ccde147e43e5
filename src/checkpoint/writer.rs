//! Writing a safetensors file one tensor at a time. The crate's own writer wants them all in memory first.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, json};

use crate::backend::WeightDtype;
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;

pub struct SafetensorsWriter {
    file: AtomicFile,
    /// Bytes that the header promises and that are still to come.
    owed: usize,
}

impl SafetensorsWriter {
    /// The `tensors`, by name and shape, are then to be written in this order, as [`Matrix::cast`](crate::backend::Matrix::cast)
    /// to `storage` gives them.
    pub fn new<'a>(
        path: &Path,
        metadata: (&str, &str),
        storage: WeightDtype,
        tensors: impl IntoIterator<Item = (&'a str, Vec<usize>)>,
    ) -> Result<Self> {
        let (dtype, size) = if storage == WeightDtype::Bf16 { ("BF16", 2) } else { ("F32", 4) };
        let (mut header, mut end) = (Map::from_iter([("__metadata__".into(), json!({ metadata.0: metadata.1 }))]), 0);
        for (name, shape) in tensors {
            let start = end;
            end += size * shape.iter().product::<usize>();
            header.insert(name.to_owned(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
        }
        let mut header = json!(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut writer = Self { file: AtomicFile::new(path)?, owed: 8 + header.len() + end };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header).map(|()| writer)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.owed -= bytes.len();
        self.file.file().write_all(bytes).map_err(|cause| Error::writing(self.file.path(), &cause))
    }

    pub fn finish(self) -> Result<()> {
        assert_eq!(self.owed, 0, "the tensors are not those that the header lists");
        self.file.commit()
    }
}
