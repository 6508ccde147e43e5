//! An adapter as data, and its folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::critic::{CriticSpec, Decoding, StoredCritic};
use super::fit::parts;
use super::{AdapterKind, Lora, Site, Usage, esft, peft};
use crate::backend::Matrix;
use crate::checkpoint::vectors;
use crate::error::{Error, Result};
use crate::files::{folder_of, read_json, read_versioned, write_json};

const VERSION: u64 = 1;
const MANIFEST: &str = "adapter.json";
const TENSORS: &str = "adapter.safetensors";
/// The manifest's key for a critic.
const HEADS: &str = "ilql";
pub(super) const COPY_AGAIN: &str =
    "copy the adapter again, or have its run write it anew with `temper train --resume`";

/// What training made: an expert, a LoRA or a fully tuned model's tensors, and after ILQL its value heads. It works on any backend.
#[derive(Debug, Clone)]
pub struct Adapter {
    /// The files of its manifest and of its tensors, for messages.
    pub(super) origin: [PathBuf; 2],
    pub(crate) manifest: Manifest,
    pub(crate) tensors: BTreeMap<String, Vec<f32>>,
    pub(crate) critic: Option<StoredCritic>,
    /// The copies of the model's embedding and head that PEFT may save beside a LoRA, by the model's names for them.
    pub(crate) table_copies: BTreeMap<String, Matrix>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    format_version: u64,
    pub kind: AdapterKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<Lora>,
    /// The experts of a sparse model that it was limited to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selection: Option<esft::Selection>,
    pub base_model: BaseModel,
    /// What it is good at, for dispatch.
    pub description: Option<String>,
    pub usage: Usage,
    /// The chat template that it was trained with, if that is not the model's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// The mix, transfer or import that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub made_from: Option<Value>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BaseModel {
    pub source: String,
    /// A hash of all the weights. PEFT's folders have neither this nor the layers.
    pub fingerprint: Option<String>,
    pub layers: Option<usize>,
    /// Of a loaded model: the digests of the adapters that exports have merged into it.
    #[serde(skip)]
    pub merged_adapters: Vec<String>,
}

impl Adapter {
    /// Reads an adapter folder, the adapter of a run folder, a LoRA that PEFT saved, or a folder of ESFT.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let given = folder.as_ref();
        let folder = Self::find(given).ok_or_else(|| {
            let problem =
                if given.exists() { format!("there is no {MANIFEST} here") } else { "there is no such folder".into() };
            Error::input(
                given.display(),
                problem,
                "give a run folder that `temper train` wrote, its `adapter` folder, or a LoRA folder of PEFT",
            )
        })?;
        let (adapter, files) = match folder.join(MANIFEST).exists() {
            true => (Self::read(&folder)?, [MANIFEST, TENSORS]),
            false if folder.join(esft::CONFIG).exists() => (esft::read(&folder)?, [esft::CONFIG, "*.safetensors"]),
            false => (peft::read(&folder)?, [peft::CONFIG, peft::TENSORS]),
        };
        let origin = files.map(|name| folder.join(name));
        if adapter.tensors.is_empty() && adapter.critic.is_none() {
            return Err(Error::input(origin[1].display(), "it holds no tensors", COPY_AGAIN));
        }
        Ok(Self { origin, ..adapter })
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let manifest: Value = read_versioned(&path, VERSION, COPY_AGAIN)?;
        let damaged = |cause| Error::input(path.display(), cause, COPY_AGAIN);
        let spec: Option<CriticSpec> = serde_json::from_value(manifest[HEADS].clone()).map_err(damaged)?;
        spec.iter().try_for_each(|spec| spec.check(&path))?;
        let manifest: Manifest = serde_json::from_value(manifest).map_err(damaged)?;
        if !matches!(
            (manifest.kind, manifest.lora),
            (AdapterKind::Svf | AdapterKind::Full | AdapterKind::Experts, None)
                | (AdapterKind::Lora, Some(Lora { rank: 1.., .. }))
        ) {
            return Err(Error::input(path.display(), "`kind` and `lora` do not fit together", COPY_AGAIN));
        }
        let mut tensors = vectors::read::<()>(&folder.join(TENSORS), VERSION, COPY_AGAIN)?.vectors;
        let critic =
            spec.map(|spec| StoredCritic::of_vectors(spec, &mut tensors, &folder.join(TENSORS))).transpose()?;
        Ok(Self { origin: Default::default(), manifest, tensors, critic, table_copies: BTreeMap::new() })
    }

    /// The adapter folder that `folder` is or holds.
    pub(crate) fn find(folder: &Path) -> Option<PathBuf> {
        let is_adapter =
            |folder: &PathBuf| [MANIFEST, peft::CONFIG, esft::CONFIG].iter().any(|name| folder.join(name).exists());
        [folder.join("adapter"), folder.to_owned(), folder.join("hf_model")].into_iter().find(is_adapter)
    }

    /// From one flat vector in the order of `sites`: that of a LoRA, or else logits.
    pub(crate) fn new(base_model: &BaseModel, lora: Option<Lora>, sites: &[Site], flat: &[f32]) -> Self {
        let (mut flat, parts) = (flat.iter().copied(), sites.iter().flat_map(|site| parts(lora, site)));
        let tensors = parts.map(|(name, length)| (name, flat.by_ref().take(length).collect())).collect();
        Self::of_tensors(base_model, if lora.is_some() { AdapterKind::Lora } else { AdapterKind::Svf }, lora, tensors)
    }

    pub(super) fn of_tensors(
        base_model: &BaseModel,
        kind: AdapterKind,
        lora: Option<Lora>,
        tensors: BTreeMap<String, Vec<f32>>,
    ) -> Self {
        let manifest = Manifest {
            format_version: VERSION,
            kind,
            lora,
            selection: None,
            base_model: base_model.clone(),
            description: None,
            usage: Usage::default(),
            chat_template: None,
            made_from: None,
        };
        Self { origin: Default::default(), manifest, tensors, critic: None, table_copies: BTreeMap::new() }
    }

    /// The description in a folder's manifest, without reading its tensors.
    pub(crate) fn description_in(folder: &Path) -> Option<String> {
        read_json::<Manifest>(&folder.join(MANIFEST), COPY_AGAIN).ok()?.description
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let (mut manifest, mut of_critic) = (serde_json::json!(self.manifest), Vec::new());
        if let Some(critic) = &self.critic {
            (manifest[HEADS], of_critic) = (serde_json::json!(critic.spec), critic.vectors()?);
        }
        let tensors = self.tensors.iter().chain(of_critic.iter().map(|(name, values)| (name, values)));
        let tensors = Vec::from_iter(tensors.map(|(name, values)| (&name[..], &values[..])));
        vectors::write(&folder.join(TENSORS), VERSION, &(), &tensors)?;
        write_json(&folder.join(MANIFEST), &manifest)
    }

    /// A hash of its tensors.
    pub(crate) fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, values) in &self.tensors {
            hasher.update(name.as_bytes()).update(bytemuck::cast_slice(values));
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }

    /// That of its value heads.
    pub(crate) fn decoding(&self) -> Option<&Decoding> {
        self.critic.as_ref().map(|critic| &critic.spec.decoding)
    }

    /// The folder that it was read from.
    pub(crate) fn folder(&self) -> &Path {
        folder_of(&self.origin[0])
    }

    /// Its manifest, for messages.
    pub(crate) fn place(&self) -> impl std::fmt::Display {
        self.origin[0].display()
    }

    /// An error placed at the manifest.
    pub(crate) fn fault(&self, problem: impl std::fmt::Display, remedy: &str) -> Error {
        Error::input(self.place(), problem, remedy)
    }
}
