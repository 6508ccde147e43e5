//! Temper's own safetensors files: named f32 vectors under a JSON header, with a format version and a checksum.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bytemuck::{cast_slice, cast_slice_mut};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::writer::MetadataEntry;
use super::{SafetensorsWriter, reader};
use crate::backend::WeightDtype;
use crate::util::error::{Error, Result};
use crate::util::files::check_version;

/// The only metadata key. Its value is the [`Envelope`] as JSON.
const KEY: &str = "temper";

#[derive(Serialize, Deserialize)]
struct Envelope {
    format_version: Option<u64>,
    #[serde(default)]
    checksum: String,
    #[serde(default)]
    header: Value,
}

/// The contents of a file.
pub struct TensorFile<H> {
    path: PathBuf,
    help: &'static str,
    pub header: H,
    pub vectors: BTreeMap<String, Vec<f32>>,
}

impl<H> TensorFile<H> {
    /// Removes and returns a vector that must be there with this length.
    pub fn take(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.vectors.remove(name).filter(|vector| vector.len() == len).ok_or_else(|| {
            Error::input(self.path.display(), format!("it has no tensor `{name}` of {len} numbers"), self.help)
        })
    }
}

/// A named vector whose values are produced when they are needed, and may be asked for more than once.
pub struct LazyVector<'a> {
    pub name: &'a str,
    len: usize,
    produce: Box<dyn Fn() -> Cow<'a, [f32]> + 'a>,
}

impl<'a> LazyVector<'a> {
    pub fn new(name: &'a str, len: usize, produce: impl Fn() -> Cow<'a, [f32]> + 'a) -> Self {
        Self { name, len, produce: Box::new(produce) }
    }

    pub fn from_slice(name: &'a str, values: &'a [f32]) -> Self {
        Self::new(name, values.len(), move || Cow::Borrowed(values))
    }

    pub fn values(&self) -> Cow<'a, [f32]> {
        (self.produce)()
    }
}

/// Hashes the header, and then the vectors in the order of their names.
fn checksum(header: &Value, vectors: &[LazyVector]) -> String {
    let mut hasher = blake3::Hasher::new();
    if !header.is_null() {
        hasher.update(header.to_string().as_bytes());
    }
    let mut by_name: Vec<&LazyVector> = vectors.iter().collect();
    by_name.sort_by_key(|vector| vector.name);
    for vector in by_name {
        hasher.update(vector.name.as_bytes()).update(cast_slice(&vector.values()));
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

/// Writes named vectors atomically.
pub fn write(path: &Path, version: u64, header: &impl Serialize, vectors: &[(&str, &[f32])]) -> Result<()> {
    let vectors: Vec<LazyVector> = vectors.iter().map(|(name, values)| LazyVector::from_slice(name, values)).collect();
    write_lazily(path, version, header, &vectors)
}

/// Writes named vectors atomically, holding only one of them at a time.
pub fn write_lazily(path: &Path, version: u64, header: &impl Serialize, vectors: &[LazyVector]) -> Result<()> {
    let json_error = |error: serde_json::Error| Error::writing(path, &error.into());
    let header = serde_json::to_value(header).map_err(json_error)?;
    let envelope = Envelope { format_version: Some(version), checksum: checksum(&header, vectors), header };
    let envelope = serde_json::to_string(&envelope).map_err(json_error)?;
    let shapes = vectors.iter().map(|vector| (vector.name, vec![vector.len]));
    let mut writer =
        SafetensorsWriter::new(path, MetadataEntry { key: KEY, value: &envelope }, WeightDtype::F32, shapes)?;
    for vector in vectors {
        writer.write(cast_slice(&vector.values()))?;
    }
    writer.finish()
}

fn damaged(path: &Path, error: &dyn Display, help: &str) -> Error {
    Error::input(path.display(), format!("it is damaged or cut off: {error}"), help)
}

/// A file whose safetensors header has been read.
struct OpenFile {
    /// Positioned at the first tensor's values.
    file: File,
    metadata: Metadata,
    /// `None` for a file that another tool wrote or edited. Such a file is welcome where no header is needed.
    envelope: Option<Envelope>,
}

fn open(path: &Path, version: u64, help: &str) -> Result<OpenFile> {
    let damaged = |error: &dyn Display| damaged(path, error, help);
    let reader::SafetensorsFile { file, data_start, header: metadata } = reader::open(path, help)?;
    if file.metadata().is_ok_and(|found| found.len() - data_start != metadata.data_len() as u64) {
        return Err(damaged(&"it is longer than its header says"));
    }
    let envelope = metadata.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
    let envelope =
        envelope.map(|text| serde_json::from_str::<Envelope>(text)).transpose().map_err(|error| damaged(&error))?;
    if let Some(envelope) = &envelope {
        check_version(path, envelope.format_version, version)?;
    }
    Ok(OpenFile { file, metadata, envelope })
}

fn parse_header<H: DeserializeOwned>(envelope: Option<Envelope>, path: &Path, help: &str) -> Result<H> {
    let header = envelope.map(|envelope| envelope.header).unwrap_or_default();
    serde_json::from_value(header).map_err(|error| damaged(path, &error, help))
}

/// Reads the header alone, and so does not check the vectors.
pub fn read_header<H: DeserializeOwned>(path: &Path, version: u64, help: &str) -> Result<H> {
    parse_header(open(path, version, help)?.envelope, path, help)
}

/// Reads the whole file and verifies its checksum. `help` says what to do about a damaged file.
pub fn read<H: DeserializeOwned>(path: &Path, version: u64, help: &'static str) -> Result<TensorFile<H>> {
    let damaged = |error: &dyn Display| damaged(path, error, help);
    let OpenFile { mut file, metadata, envelope } = open(path, version, help)?;
    let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let mut vectors = BTreeMap::new();
    for (name, info) in tensors {
        if info.dtype != Dtype::F32 {
            return Err(damaged(&format!("`{name}` is {}, not F32", info.dtype)));
        }
        let mut values = vec![0f32; info.shape.iter().product()];
        file.read_exact(cast_slice_mut(&mut values)).map_err(|error| damaged(&error))?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(damaged(&format!("`{name}` holds NaN or infinity")));
        }
        vectors.insert(name, values);
    }
    if let Some(envelope) = &envelope {
        let found: Vec<LazyVector> =
            vectors.iter().map(|(name, values)| LazyVector::from_slice(name, values)).collect();
        if envelope.checksum != checksum(&envelope.header, &found) {
            return Err(damaged(&"its content does not match its checksum"));
        }
    }
    Ok(TensorFile { path: path.to_owned(), help, header: parse_header(envelope, path, help)?, vectors })
}
