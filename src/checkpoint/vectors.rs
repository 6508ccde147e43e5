//! Temper's own safetensors files: named f32 vectors under a JSON header, with a format version and a checksum.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use bytemuck::{cast_slice, pod_collect_to_vec};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::files::{check_version, write_atomically};

/// The only metadata key. The crate writes several keys in a random order, and equal content should be equal bytes.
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

fn checksum<'a>(vectors: impl IntoIterator<Item = (&'a str, &'a [f32])>) -> String {
    let mut hasher = blake3::Hasher::new();
    for (name, values) in vectors.into_iter().collect::<BTreeMap<_, _>>() {
        hasher.update(name.as_bytes()).update(cast_slice(values));
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

pub fn write(path: &Path, version: u64, header: &impl Serialize, vectors: &[(&str, &[f32])]) -> Result<()> {
    let encode = || -> std::result::Result<_, Box<dyn std::error::Error + Send + Sync>> {
        let (checksum, header) = (checksum(vectors.iter().copied()), serde_json::to_value(header)?);
        let envelope = serde_json::to_string(&Envelope { format_version: Some(version), checksum, header })?;
        let mut views = Vec::new();
        for &(name, values) in vectors {
            views.push((name, TensorView::new(Dtype::F32, vec![values.len()], cast_slice(values))?));
        }
        Ok(safetensors::serialize(views, Some(HashMap::from([(KEY.to_owned(), envelope)])))?)
    };
    write_atomically(path, &encode().map_err(|cause| Error::writing(path, &std::io::Error::other(cause)))?)
}

pub fn read<H: DeserializeOwned>(path: &Path, version: u64, remedy: &'static str) -> Result<Stored<H>> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::input(path.display(), format!("it is damaged or cut off: {cause}"), remedy)
    };
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, &cause))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|cause| damaged(&cause))?;
    let (_, metadata) = SafeTensors::read_metadata(&bytes).map_err(|cause| damaged(&cause))?;
    let mut vectors: BTreeMap<String, Vec<f32>> = BTreeMap::new();
    for (name, view) in file.iter() {
        if view.dtype() != Dtype::F32 {
            return Err(damaged(&format!("`{name}` is {}, not F32", view.dtype())));
        }
        let values: Vec<f32> = pod_collect_to_vec(view.data());
        if !values.iter().all(|value| value.is_finite()) {
            return Err(damaged(&format!("`{name}` holds NaN or infinity")));
        }
        vectors.insert(name.to_owned(), values);
    }
    // Vectors that another tool wrote or edited come without an envelope, and are welcome where no header is needed.
    let mut header = Value::Null;
    if let Some(envelope) = metadata.metadata().as_ref().and_then(|metadata| metadata.get(KEY)) {
        let envelope: Envelope = serde_json::from_str(envelope).map_err(|cause| damaged(&cause))?;
        check_version(path, envelope.format_version, version)?;
        if envelope.checksum != checksum(vectors.iter().map(|(name, values)| (&name[..], &values[..]))) {
            return Err(damaged(&"its numbers do not match their checksum"));
        }
        header = envelope.header;
    }
    let header = serde_json::from_value(header).map_err(|cause| damaged(&cause))?;
    Ok(Stored { path: path.to_owned(), remedy, header, vectors })
}
