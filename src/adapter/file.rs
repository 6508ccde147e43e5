//! An adapter as data, and its folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{AdapterKind, Site};
use crate::checkpoint::vectors;
use crate::error::{Error, Result};
use crate::files::{check_version, read_json, write_json};

const VERSION: u64 = 1;
const MANIFEST: &str = "adapter.json";
const TENSORS: &str = "adapter.safetensors";
const COPY_AGAIN: &str = "copy the adapter again, or have its run write it anew with `temper train --resume`";

/// A trained expert. It is small, holds no part of its model, and works on any backend.
#[derive(Debug, Clone)]
pub struct Adapter {
    /// Where it was loaded from, for messages.
    origin: PathBuf,
    pub(crate) manifest: Manifest,
    /// By matrix name.
    pub(crate) logits: BTreeMap<String, Vec<f32>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    format_version: u64,
    pub kind: AdapterKind,
    pub base_model: BaseModel,
    pub usage: Usage,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BaseModel {
    pub source: String,
    /// A hash of all the weights.
    pub fingerprint: String,
}

/// How a task turns an input into a prompt, and what replies it allows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub system: Option<String>,
    /// The user's turn, in which `{input}` stands for the input.
    pub prompt: Option<String>,
    pub prefill: String,
    pub labels: Vec<String>,
    pub stop: Vec<String>,
    pub max_new_tokens: Option<usize>,
}

impl Usage {
    pub const INPUT: &str = "{input}";

    pub fn user_turn(&self, input: &str) -> String {
        self.prompt.as_deref().unwrap_or(Self::INPUT).replace(Self::INPUT, input)
    }
}

impl Adapter {
    /// Reads an adapter folder, or the adapter of a run folder.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let given = folder.as_ref();
        let origin =
            [given.to_owned(), given.join("adapter")].into_iter().find(|folder| folder.join(MANIFEST).exists());
        let origin = origin.ok_or_else(|| {
            let problem =
                if given.exists() { format!("there is no {MANIFEST} here") } else { "there is no such folder".into() };
            Error::input(
                given.display(),
                problem,
                "give a run folder that `temper train` wrote, or its `adapter` folder",
            )
        })?;
        let path = origin.join(MANIFEST);
        let manifest: Value = read_json(&path, COPY_AGAIN)?;
        check_version(&path, manifest["format_version"].as_u64(), VERSION)?;
        let manifest =
            serde_json::from_value(manifest).map_err(|cause| Error::input(path.display(), cause, COPY_AGAIN))?;
        let logits = vectors::read::<()>(&origin.join(TENSORS), VERSION, COPY_AGAIN)?.vectors;
        if logits.is_empty() {
            return Err(Error::input(origin.join(TENSORS).display(), "it holds no tensors", COPY_AGAIN));
        }
        Ok(Self { origin, manifest, logits })
    }

    /// From one flat vector in the order of `sites`.
    pub(crate) fn new(base_model: BaseModel, usage: Usage, sites: &[Site], flat: &[f32]) -> Self {
        let mut flat = flat.iter().copied();
        Self {
            origin: PathBuf::new(),
            manifest: Manifest { format_version: VERSION, kind: AdapterKind::Svf, base_model, usage },
            logits: sites.iter().map(|site| (site.name.clone(), flat.by_ref().take(site.rank()).collect())).collect(),
        }
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let logits: Vec<_> = self.logits.iter().map(|(name, logits)| (&name[..], &logits[..])).collect();
        vectors::write(&folder.join(TENSORS), VERSION, &(), &logits)?;
        write_json(&folder.join(MANIFEST), &self.manifest)
    }

    /// Those of a model's `sites` that are adapted.
    pub(crate) fn sites(&self, sites: impl IntoIterator<Item = Site>) -> Vec<Site> {
        sites.into_iter().filter(|site| self.logits.contains_key(&site.name)).collect()
    }

    /// One flat vector in the order of `sites`, once it is sure that the adapter was made for `model`.
    pub(crate) fn flatten_for(&self, model: &BaseModel, sites: &[Site]) -> Result<Vec<f32>> {
        let own = &self.manifest.base_model;
        if own.fingerprint != model.fingerprint {
            return Err(Error::input(
                self.origin.join(MANIFEST).display(),
                format!(
                    "the adapter was made for another model: {} (fingerprint {}), not {} (fingerprint {})",
                    own.source, own.fingerprint, model.source, model.fingerprint
                ),
                "use it with the weights that it was trained on, or train an adapter for this model",
            ));
        }
        for (name, logits) in &self.logits {
            if !sites.iter().any(|site| site.name == *name && site.rank() == logits.len()) {
                let place = format!("{}, tensor `{name}`", self.origin.join(TENSORS).display());
                return Err(Error::input(place, "the model has no matrix of this name and size", COPY_AGAIN));
            }
        }
        Ok(sites.iter().flat_map(|site| &self.logits[&site.name]).copied().collect())
    }
}
