//! An adapter as data, and its folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::validate::parts;
use super::value_heads::{IlqlDecoding, StoredValueHeads, ValueHeadsConfig};
use super::{AdapterKind, Lora, PromptFormat, TargetModule, esft, peft};
use crate::backend::HostMatrix;
use crate::checkpoint::tensor_file;
use crate::util::error::{Error, Result};
use crate::util::files::{parent_dir, read_json, read_versioned, write_json};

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
    pub(crate) value_heads: Option<StoredValueHeads>,
    /// The copies of the model's embedding and head that PEFT may save beside a LoRA, by the model's names for them.
    pub(crate) embedding_copies: BTreeMap<String, HostMatrix>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    format_version: u64,
    pub kind: AdapterKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<Lora>,
    /// The name of its [`LinearAdapter`](super::LinearAdapter), if its kind is `custom`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom: Option<String>,
    /// The experts of a sparse model that it was limited to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selection: Option<esft::ExpertSelection>,
    pub base_model: BaseModel,
    /// What it is good at, for dispatch.
    pub description: Option<String>,
    pub usage: PromptFormat,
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
            false if folder.join(esft::CONFIG_FILE).exists() => {
                (esft::read(&folder)?, [esft::CONFIG_FILE, "*.safetensors"])
            }
            false => (peft::read(&folder)?, [peft::CONFIG_FILE, peft::TENSORS_FILE]),
        };
        let origin = files.map(|name| folder.join(name));
        if adapter.tensors.is_empty() && adapter.value_heads.is_none() {
            return Err(Error::input(origin[1].display(), "it holds no tensors", COPY_AGAIN));
        }
        Ok(Self { origin, ..adapter })
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let manifest: Value = read_versioned(&path, VERSION, COPY_AGAIN)?;
        let damaged = |cause| Error::input(path.display(), cause, COPY_AGAIN);
        let spec: Option<ValueHeadsConfig> = serde_json::from_value(manifest[HEADS].clone()).map_err(damaged)?;
        spec.iter().try_for_each(|spec| spec.check(&path))?;
        let manifest: Manifest = serde_json::from_value(manifest).map_err(damaged)?;
        let is_consistent = match manifest.kind {
            AdapterKind::Svf | AdapterKind::Full | AdapterKind::Experts | AdapterKind::Custom => {
                manifest.lora.is_none()
            }
            AdapterKind::Lora => manifest.lora.is_some_and(|lora| lora.rank > 0),
            AdapterKind::Mix => false,
        };
        if manifest.custom.is_some() != (manifest.kind == AdapterKind::Custom) {
            return Err(Error::input(path.display(), "`kind` and `custom` do not fit together", COPY_AGAIN));
        }
        if !is_consistent {
            return Err(Error::input(path.display(), "`kind` and `lora` do not fit together", COPY_AGAIN));
        }
        let mut tensors = tensor_file::read::<()>(&folder.join(TENSORS), VERSION, COPY_AGAIN)?.vectors;
        let critic = spec
            .map(|spec| StoredValueHeads::from_flat_tensors(spec, &mut tensors, &folder.join(TENSORS)))
            .transpose()?;
        Ok(Self {
            origin: Default::default(),
            manifest,
            tensors,
            value_heads: critic,
            embedding_copies: BTreeMap::new(),
        })
    }

    /// The adapter folder that `folder` is or holds.
    pub(crate) fn find(folder: &Path) -> Option<PathBuf> {
        let is_adapter = |folder: &PathBuf| {
            [MANIFEST, peft::CONFIG_FILE, esft::CONFIG_FILE].iter().any(|name| folder.join(name).exists())
        };
        [folder.join("adapter"), folder.to_owned(), folder.join("hf_model")].into_iter().find(is_adapter)
    }

    /// From one flat vector in the order of `sites`: that of a LoRA, or else logits.
    pub(crate) fn from_flat(base_model: &BaseModel, lora: Option<Lora>, sites: &[TargetModule], flat: &[f32]) -> Self {
        let (mut flat, parts) = (flat.iter().copied(), sites.iter().flat_map(|site| parts(lora, site)));
        let tensors = parts.map(|(name, length)| (name, flat.by_ref().take(length).collect())).collect();
        Self::from_tensors(base_model, if lora.is_some() { AdapterKind::Lora } else { AdapterKind::Svf }, lora, tensors)
    }

    pub(super) fn from_tensors(
        base_model: &BaseModel,
        kind: AdapterKind,
        lora: Option<Lora>,
        tensors: BTreeMap<String, Vec<f32>>,
    ) -> Self {
        let manifest = Manifest {
            format_version: VERSION,
            kind,
            lora,
            custom: None,
            selection: None,
            base_model: base_model.clone(),
            description: None,
            usage: PromptFormat::default(),
            chat_template: None,
            made_from: None,
        };
        Self { origin: Default::default(), manifest, tensors, value_heads: None, embedding_copies: BTreeMap::new() }
    }

    /// The description in a folder's manifest, without reading its tensors.
    pub(crate) fn read_description(folder: &Path) -> Option<String> {
        read_json::<Manifest>(&folder.join(MANIFEST), COPY_AGAIN).ok()?.description
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let (mut manifest, mut of_critic) = (serde_json::json!(self.manifest), Vec::new());
        if let Some(critic) = &self.value_heads {
            (manifest[HEADS], of_critic) = (serde_json::json!(critic.spec), critic.flat_tensors()?);
        }
        let tensors = self.tensors.iter().chain(of_critic.iter().map(|(name, values)| (name, values)));
        let tensors = Vec::from_iter(tensors.map(|(name, values)| (&name[..], &values[..])));
        tensor_file::write(&folder.join(TENSORS), VERSION, &(), &tensors)?;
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
    pub(crate) fn decoding(&self) -> Option<&IlqlDecoding> {
        self.value_heads.as_ref().map(|critic| &critic.spec.decoding)
    }

    /// The folder that it was read from.
    pub(crate) fn folder(&self) -> &Path {
        parent_dir(&self.origin[0])
    }

    /// Refuses a custom adapter, whose code is not part of Temper.
    pub(crate) fn require_built_in(&self) -> Result<()> {
        let Some(name) = &self.manifest.custom else { return Ok(()) };
        let problem = format!("it is the custom adapter `{name}`, which only a program that implements it can run");
        Err(self.error(problem, "use it from that program, through `Model::with_adapter_type`"))
    }

    /// Its manifest, for messages.
    pub(crate) fn location(&self) -> impl std::fmt::Display {
        self.origin[0].display()
    }

    /// An error placed at the manifest.
    pub(crate) fn error(&self, problem: impl std::fmt::Display, remedy: &str) -> Error {
        Error::input(self.location(), problem, remedy)
    }
}
