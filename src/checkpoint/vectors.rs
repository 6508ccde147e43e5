//! Temper's own safetensors files: named f32 vectors under a JSON header, with a format version and a checksum.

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

use super::{Writer, reader};
use crate::backend::Storage;
use crate::error::{Error, Result};
use crate::files::check_version;

/// The only metadata key.
const KEY: &str = "temper";

#[derive(Serialize, Deserialize)]
struct Envelope {
    format_version: Option<u64>,
    #[serde(default)]
    checksum: String,
    #[serde(default)]
    header: Value,
}

/// What [`read`] found.
pub struct Stored<H> {
    path: PathBuf,
    remedy: &'static str,
    pub header: H,
    pub vectors: BTreeMap<String, Vec<f32>>,
}

impl<H> Stored<H> {
    /// Removes and returns a vector that must be there with this length.
    pub fn take(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.vectors.remove(name).filter(|vector| vector.len() == len).ok_or_else(|| {
            Error::input(self.path.display(), format!("it has no tensor `{name}` of {len} numbers"), self.remedy)
        })
    }
}

fn checksum<'a>(header: &Value, vectors: impl IntoIterator<Item = (&'a str, &'a [f32])>) -> String {
    let mut hasher = blake3::Hasher::new();
    if !header.is_null() {
        hasher.update(header.to_string().as_bytes());
    }
    for (name, values) in vectors.into_iter().collect::<BTreeMap<_, _>>() {
        hasher.update(name.as_bytes()).update(cast_slice(values));
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

pub fn write(path: &Path, version: u64, header: &impl Serialize, vectors: &[(&str, &[f32])]) -> Result<()> {
    let envelope = serde_json::to_value(header).and_then(|header| {
        let checksum = checksum(&header, vectors.iter().copied());
        serde_json::to_string(&Envelope { format_version: Some(version), checksum, header })
    });
    let envelope = envelope.map_err(|cause| Error::writing(path, &cause.into()))?;
    let shapes = vectors.iter().map(|&(name, values)| (name, vec![values.len()]));
    let mut writer = Writer::new(path, (KEY, &envelope), Storage::F32, shapes)?;
    vectors.iter().try_for_each(|(_, values)| writer.write(cast_slice(values)))?;
    writer.finish()
}

fn damaged(path: &Path, cause: &dyn Display, remedy: &str) -> Error {
    Error::input(path.display(), format!("it is damaged or cut off: {cause}"), remedy)
}

/// The file at the start of its numbers, its tensors, and its envelope. Vectors that another tool wrote or edited come
/// without one, and are welcome where no header is needed.
fn open(path: &Path, version: u64, remedy: &str) -> Result<(File, Metadata, Option<Envelope>)> {
    let damaged = |cause: &dyn Display| damaged(path, cause, remedy);
    let (file, start, metadata) = reader::open(path, remedy)?;
    if file.metadata().is_ok_and(|found| found.len() - start != metadata.data_len() as u64) {
        return Err(damaged(&"it is longer than its header says"));
    }
    let envelope = metadata.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
    let envelope =
        envelope.map(|text| serde_json::from_str::<Envelope>(text)).transpose().map_err(|cause| damaged(&cause))?;
    envelope.iter().try_for_each(|envelope| check_version(path, envelope.format_version, version))?;
    Ok((file, metadata, envelope))
}

fn header_of<H: DeserializeOwned>(envelope: Option<Envelope>, path: &Path, remedy: &str) -> Result<H> {
    let header = envelope.map(|envelope| envelope.header).unwrap_or_default();
    serde_json::from_value(header).map_err(|cause| damaged(path, &cause, remedy))
}

/// Reads none of the numbers, and so does not check them.
pub fn read_header<H: DeserializeOwned>(path: &Path, version: u64, remedy: &str) -> Result<H> {
    header_of(open(path, version, remedy)?.2, path, remedy)
}

pub fn read<H: DeserializeOwned>(path: &Path, version: u64, remedy: &'static str) -> Result<Stored<H>> {
    let damaged = |cause: &dyn Display| damaged(path, cause, remedy);
    let (mut file, metadata, envelope) = open(path, version, remedy)?;
    let mut tensors = Vec::from_iter(metadata.tensors());
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let mut vectors = BTreeMap::new();
    for (name, info) in tensors {
        if info.dtype != Dtype::F32 {
            return Err(damaged(&format!("`{name}` is {}, not F32", info.dtype)));
        }
        let mut values = vec![0f32; info.shape.iter().product()];
        file.read_exact(cast_slice_mut(&mut values)).map_err(|cause| damaged(&cause))?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(damaged(&format!("`{name}` holds NaN or infinity")));
        }
        vectors.insert(name, values);
    }
    let found = |header| checksum(header, vectors.iter().map(|(name, values)| (&name[..], &values[..])));
    if envelope.as_ref().is_some_and(|envelope| envelope.checksum != found(&envelope.header)) {
        return Err(damaged(&"its content does not match its checksum"));
    }
    Ok(Stored { path: path.to_owned(), remedy, header: header_of(envelope, path, remedy)?, vectors })
}
