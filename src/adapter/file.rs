//! An adapter as data, and its folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::critic::{CriticSpec, Decoding, StoredCritic};
use super::{AdapterKind, Lora, Site, Slot, esft, peft};
use crate::checkpoint::vectors;
use crate::error::{Error, Result};
use crate::files::{check_version, read_json, write_json};
use crate::monitor::Monitor;

const VERSION: u64 = 1;
const MANIFEST: &str = "adapter.json";
const TENSORS: &str = "adapter.safetensors";
/// The manifest's key for a critic.
const HEADS: &str = "ilql";
/// In a folder of experts, the one that picks among the others.
pub const CLASSIFIER: &str = "classifier";
const COPY_AGAIN: &str = "copy the adapter again, or have its run write it anew with `temper train --resume`";

/// What training made: an expert, a LoRA or a fully tuned model's tensors, and after ILQL its value heads. It works on any backend.
#[derive(Debug, Clone)]
pub struct Adapter {
    /// The files of its manifest and of its tensors, for messages.
    origin: [PathBuf; 2],
    pub(crate) manifest: Manifest,
    pub(crate) tensors: BTreeMap<String, Vec<f32>>,
    pub(crate) critic: Option<StoredCritic>,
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BaseModel {
    pub source: String,
    /// A hash of all the weights. PEFT's folders have neither this nor the layers.
    pub fingerprint: Option<String>,
    pub layers: Option<usize>,
}

/// How a task turns an input into a prompt, and what replies it allows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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

/// The names and lengths of a site's tensors, in the order of the flat parameters.
fn parts(lora: Option<Lora>, site: &Site) -> Vec<(String, usize)> {
    match lora {
        None => vec![(site.name.clone(), site.rank())],
        Some(lora) => ["A", "B"]
            .map(|factor| format!("{}.lora_{factor}", site.name))
            .into_iter()
            .zip(lora.lengths(site))
            .collect(),
    }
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
        let manifest: Value = read_json(&path, COPY_AGAIN)?;
        check_version(&path, manifest["format_version"].as_u64(), VERSION)?;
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
        Ok(Self { origin: Default::default(), manifest, tensors, critic })
    }

    /// Each under its folder's name, or under its whole path where that is taken.
    pub(crate) fn load_named<'a>(folders: impl Iterator<Item = &'a Path>) -> Result<Vec<(String, Self)>> {
        let (mut named, mut seen) = (Vec::<(String, Self)>::new(), BTreeSet::new());
        for folder in folders {
            let short = folder.iter().rfind(|part| *part != "adapter").unwrap_or_default().to_string_lossy();
            if !seen.insert(Self::find(folder).and_then(|path| path.canonicalize().ok()).unwrap_or(folder.to_owned())) {
                return Err(Error::input(folder.display(), "the expert is given more than once", "give it once"));
            }
            let is_free = named.iter().all(|(other, _)| *other != short);
            let name = if is_free { short.into_owned() } else { folder.display().to_string() };
            named.push((name, Self::load(folder)?));
        }
        Ok(named)
    }

    /// The adapter folder that `folder` is or holds.
    pub(crate) fn find(folder: &Path) -> Option<PathBuf> {
        let is_adapter =
            |folder: &PathBuf| [MANIFEST, peft::CONFIG, esft::CONFIG].iter().any(|name| folder.join(name).exists());
        [folder.join("adapter"), folder.to_owned(), folder.join("hf_model")].into_iter().find(is_adapter)
    }

    /// The adapters and runs in a folder of experts, sorted, without its classifier.
    pub(crate) fn list(folder: &Path, monitor: &dyn Monitor) -> Result<Vec<PathBuf>> {
        const REMEDY: &str = "give a folder that holds a run or adapter folder for each expert";
        if Self::find(folder).is_some() {
            return Err(Error::input(folder.display(), "this is a single expert", REMEDY));
        }
        let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries =
            entries.map_err(|cause| Error::input(folder.display(), format!("cannot be read: {cause}"), REMEDY))?;
        let is_listed = |name: &str| !name.starts_with('.') && name != CLASSIFIER;
        let listed =
            entries.iter().filter(|entry| is_listed(&entry.file_name().to_string_lossy())).map(|entry| entry.path());
        let (mut experts, others): (Vec<_>, Vec<_>) =
            listed.filter(|path| !path.is_file()).partition(|path| Self::find(path).is_some());
        others
            .iter()
            .for_each(|path| monitor.warning(&format!("{} holds no adapter, and is left out", path.display())));
        if experts.is_empty() {
            return Err(Error::input(folder.display(), "there is no expert here", REMEDY));
        }
        experts.sort();
        Ok(experts)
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
        Self { origin: Default::default(), manifest, tensors, critic: None }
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

    /// That of its value heads.
    pub(crate) fn decoding(&self) -> Option<&Decoding> {
        self.critic.as_ref().map(|critic| &critic.spec.decoding)
    }

    /// Its manifest, for messages.
    pub(crate) fn place(&self) -> impl std::fmt::Display {
        self.origin[0].display()
    }

    /// An error placed at the manifest.
    pub(crate) fn fault(&self, problem: impl std::fmt::Display, remedy: &str) -> Error {
        Error::input(self.place(), problem, remedy)
    }

    pub(crate) fn adapts(&self, site: &Site) -> bool {
        parts(self.manifest.lora, site).iter().all(|(name, _)| self.tensors.contains_key(name))
    }

    /// Its tensors for a site that it adapts: the logits, or `A` and `B`.
    pub(crate) fn values(&self, site: &Site) -> Vec<&[f32]> {
        parts(self.manifest.lora, site).iter().map(|(name, _)| &self.tensors[name][..]).collect()
    }

    /// Those of a model's `sites` that `adapters` need decomposed.
    pub(crate) fn stretched(adapters: &[&Self], sites: impl Iterator<Item = Site>) -> Vec<Site> {
        sites
            .filter(|site| adapters.iter().any(|adapter| adapter.manifest.lora.is_none() && adapter.adapts(site)))
            .collect()
    }

    /// The first tensor that is not that of one of `sites`, by name or by length.
    pub(crate) fn misfit(&self, sites: &[Site]) -> Option<&str> {
        let adapted = sites.iter().filter(|site| self.adapts(site));
        let lengths: BTreeMap<_, _> = adapted.flat_map(|site| parts(self.manifest.lora, site)).collect();
        self.tensors.iter().find(|(name, values)| lengths.get(*name) != Some(&values.len())).map(|(name, _)| &name[..])
    }

    pub(crate) fn check_model(&self, model: &BaseModel) -> Result<()> {
        let own = &self.manifest.base_model;
        if let (Some(made_for), Some(given)) = (&own.fingerprint, &model.fingerprint)
            && made_for != given
        {
            return Err(self.fault(
                format!(
                    "the adapter was made for another model: {} (fingerprint {made_for}), not {} (fingerprint {given})",
                    own.source, model.source
                ),
                "use it with the weights that it was trained on, or carry it to a model of the same shape with `temper transfer`",
            ));
        }
        Ok(())
    }

    /// Refuses an adapter that was made for another `model`, or has a tensor that fits none of its `sites` and `slots`.
    pub(crate) fn check_fit(&self, model: &BaseModel, sites: &[Site], slots: &[Slot]) -> Result<()> {
        self.check_model(model)?;
        let misfit = if self.manifest.kind.is_dense() {
            let lengths = BTreeMap::from_iter(slots.iter().map(|slot| (&slot.name, slot.len())));
            self.tensors
                .iter()
                .find(|(name, values)| lengths.get(name) != Some(&values.len()))
                .map(|(name, _)| &name[..])
        } else {
            self.misfit(sites)
        };
        let Some(name) = misfit else { return Ok(()) };
        let own = &self.manifest.base_model;
        let remedy = match own.fingerprint {
            Some(_) => COPY_AGAIN.to_owned(),
            None if own.source.is_empty() => "use it with the model that it was trained on".to_owned(),
            None => format!("use it with the model that it was trained on, which it names as {:?}", own.source),
        };
        let place = format!("{}, tensor `{name}`", self.origin[1].display());
        Err(Error::input(place, "the model has no matrix of this name and size", remedy))
    }

    /// One flat vector in the order of `sites`, with zeros for those that it leaves alone, once it is sure that the
    /// adapter was made for `model`.
    pub(crate) fn flatten_for(&self, model: &BaseModel, sites: &[Site]) -> Result<Vec<f32>> {
        self.check_fit(model, sites, &[])?;
        let parts = sites.iter().flat_map(|site| parts(self.manifest.lora, site));
        Ok(parts
            .flat_map(|(name, length)| self.tensors.get(&name).cloned().unwrap_or_else(|| vec![0.0; length]))
            .collect())
    }
}
