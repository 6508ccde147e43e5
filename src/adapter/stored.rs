//! An adapter as data on the host, and Temper's own folder for it: `adapter.json` and `adapter.safetensors`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::classification_head::{ClassificationHead, ClassificationHeadConfig};
use super::value_heads::{IlqlDecoding, StoredValueHeads, ValueHeadsConfig};
use super::{AdapterDefinition, AdapterKind, Lora, PromptFormat, TargetModule, esft};
use crate::backend::{HostMatrix, WeightDtype};
use crate::checkpoint::tensor_file;
use crate::linear::Calibration;
use crate::optim::{ParameterInfo, UpdateRule};
use crate::util::error::{Error, Result};
use crate::util::files::{parent_dir, read_json, read_versioned, write_json};

const VERSION: u64 = 1;
pub(super) const MANIFEST_FILE: &str = "adapter.json";
const TENSORS_FILE: &str = "adapter.safetensors";
/// The manifest's key for the config of the value heads.
const VALUE_HEADS_KEY: &str = "ilql";
/// The manifest's key for the config of a classification head.
const CLASSIFICATION_HEAD_KEY: &str = "classification_head";
pub(super) const COPY_AGAIN: &str =
    "copy the adapter again, or have its run write it anew with `temper train --resume`";

/// What training made: an SVF expert, a LoRA, a custom adapter or a fully tuned model's tensors, with any
/// classification head or ILQL's value heads. It works on any backend.
#[derive(Debug, Clone)]
pub struct Adapter {
    pub(super) files: AdapterFiles,
    pub(crate) manifest: Manifest,
    /// Each tensor's values in row-major order.
    pub(crate) tensors: BTreeMap<String, Vec<f32>>,
    pub(crate) value_heads: Option<StoredValueHeads>,
    pub(crate) classification_head: Option<Arc<ClassificationHead>>,
    /// The copies of the model's embedding and LM head that PEFT may save beside a LoRA, by the model's names for them.
    pub(crate) embedding_copies: BTreeMap<String, HostMatrix>,
}

/// The files that an adapter was read from, for messages. They are empty paths for one that was made in memory.
#[derive(Debug, Clone, Default)]
pub(super) struct AdapterFiles {
    pub manifest: PathBuf,
    pub tensors: PathBuf,
}

/// The contents of `adapter.json`.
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
    /// How it was prompted in training.
    #[serde(rename = "usage")]
    pub prompt_format: PromptFormat,
    /// The chat template that it was trained with, if that is not the model's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// The mix, transfer or import that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub made_from: Option<Value>,
    /// Calibrates the probabilities of generated labels. A classification head has its calibration in its weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    /// The `model.precision` that it was trained on, unless that was `auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<String>,
}

/// The model that an adapter is for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BaseModel {
    pub source: String,
    /// A hash of all the weights. PEFT's folders have neither this nor the number of layers.
    pub fingerprint: Option<String>,
    pub layers: Option<usize>,
    /// For a loaded model, the digests of the adapters that exports have merged into it.
    #[serde(skip)]
    pub merged_adapters: Vec<String>,
}

/// Lists the tensors that a LoRA, or else an SVF adapter, has for a module, in the order of the flat parameters.
pub(super) fn module_tensors(lora: Option<Lora>, module: &TargetModule) -> Vec<ParameterInfo> {
    match lora {
        Some(lora) => lora.parameter_infos(std::slice::from_ref(module)),
        None => vec![ParameterInfo::new(&module.name, [1, module.num_singular_values()], UpdateRule::Decay)],
    }
}

impl Manifest {
    /// Refuses keys that contradict each other. Users may have edited the file at `path`.
    fn check(&self, path: &Path) -> Result<()> {
        let lora_fits = match self.kind {
            AdapterKind::Svf | AdapterKind::Full | AdapterKind::Experts | AdapterKind::Custom => self.lora.is_none(),
            AdapterKind::Lora => self.lora.is_some_and(|lora| lora.rank > 0),
            AdapterKind::Mix => false,
        };
        if !lora_fits {
            return Err(Error::input(path.display(), "`kind` and `lora` do not fit together", COPY_AGAIN));
        }
        if self.custom.is_some() != (self.kind == AdapterKind::Custom) {
            return Err(Error::input(path.display(), "`kind` and `custom` do not fit together", COPY_AGAIN));
        }
        Ok(())
    }
}

impl Adapter {
    /// Returns the dtype of the weights that it was trained on, if that was int8 or int4.
    pub(crate) fn quantization(&self) -> Option<WeightDtype> {
        let precision = self.manifest.precision.as_deref()?;
        [WeightDtype::Int8, WeightDtype::Int4].into_iter().find(|dtype| dtype.name() == precision)
    }

    /// Reads a folder in Temper's own format.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let files = AdapterFiles { manifest: folder.join(MANIFEST_FILE), tensors: folder.join(TENSORS_FILE) };
        let damaged = |error| Error::input(files.manifest.display(), error, COPY_AGAIN);
        let json: Value = read_versioned(&files.manifest, VERSION, COPY_AGAIN)?;
        let heads_config: Option<ValueHeadsConfig> =
            serde_json::from_value(json[VALUE_HEADS_KEY].clone()).map_err(damaged)?;
        if let Some(config) = &heads_config {
            config.check(&files.manifest)?;
        }
        let classifier_config: Option<ClassificationHeadConfig> =
            serde_json::from_value(json[CLASSIFICATION_HEAD_KEY].clone()).map_err(damaged)?;
        let manifest: Manifest = serde_json::from_value(json).map_err(damaged)?;
        manifest.check(&files.manifest)?;

        let mut file = tensor_file::read::<()>(&files.tensors, VERSION, COPY_AGAIN)?;
        let mut classification_head = None;
        if let Some(config) = classifier_config {
            config.check(&files.manifest)?;
            let mut flat = Vec::new();
            for info in config.parameter_infos(UpdateRule::Frozen) {
                flat.extend(file.take(&info.name, info.num_elements())?);
            }
            classification_head = Some(Arc::new(ClassificationHead::from_flat(config, &flat)));
        }
        let mut tensors = file.vectors;
        let value_heads = match heads_config {
            Some(config) => Some(StoredValueHeads::from_flat_tensors(config, &mut tensors, &files.tensors)?),
            None => None,
        };
        Ok(Self { files, manifest, tensors, value_heads, classification_head, embedding_copies: BTreeMap::new() })
    }

    /// Makes a LoRA, or else an SVF adapter, from one flat vector in the order of `modules`.
    pub(crate) fn from_flat(
        base_model: &BaseModel,
        lora: Option<Lora>,
        modules: &[TargetModule],
        flat: &[f32],
    ) -> Self {
        let mut values = flat.iter().copied();
        let mut tensors = BTreeMap::new();
        for info in modules.iter().flat_map(|module| module_tensors(lora, module)) {
            let len = info.num_elements();
            tensors.insert(info.name, values.by_ref().take(len).collect());
        }
        let kind = if lora.is_some() { AdapterKind::Lora } else { AdapterKind::Svf };
        Self::from_tensors(base_model, kind, lora, tensors)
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
            prompt_format: PromptFormat::default(),
            chat_template: None,
            made_from: None,
            calibration: None,
            precision: None,
        };
        Self {
            files: AdapterFiles::default(),
            manifest,
            tensors,
            value_heads: None,
            classification_head: None,
            embedding_copies: BTreeMap::new(),
        }
    }

    /// Reads the description in a folder's manifest, and none of its tensors.
    pub(crate) fn read_description(folder: &Path) -> Option<String> {
        read_json::<Manifest>(&folder.join(MANIFEST_FILE), COPY_AGAIN).ok()?.description
    }

    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let mut manifest = json!(self.manifest);
        let mut head_tensors = Vec::new();
        if let Some(heads) = &self.value_heads {
            manifest[VALUE_HEADS_KEY] = json!(heads.config);
            head_tensors = heads.flat_tensors()?;
        }
        if let Some(head) = &self.classification_head {
            manifest[CLASSIFICATION_HEAD_KEY] = json!(head.config);
            let names = head.config.parameter_infos(UpdateRule::Frozen).into_iter().map(|info| info.name);
            head_tensors.extend(names.zip(head.tensors()));
        }
        let mut tensors: Vec<(&str, &[f32])> =
            self.tensors.iter().map(|(name, values)| (&name[..], &values[..])).collect();
        tensors.extend(head_tensors.iter().map(|(name, values)| (&name[..], &values[..])));
        tensor_file::write(&folder.join(TENSORS_FILE), VERSION, &(), &tensors)?;
        write_json(&folder.join(MANIFEST_FILE), &manifest)
    }

    /// Returns a hash of its tensors.
    pub(crate) fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, values) in &self.tensors {
            hasher.update(name.as_bytes()).update(bytemuck::cast_slice(values));
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }

    /// Removes a LoRA whose every `B` is zero, as it is beside a head that was fitted and never fine-tuned.
    pub(crate) fn drop_untrained_lora(&mut self) {
        let is_zero = |values: &Vec<f32>| values.iter().all(|&value| value == 0.0);
        let is_untrained = self.tensors.iter().all(|(name, values)| !name.ends_with("lora_B") || is_zero(values));
        if self.manifest.lora.is_some() && is_untrained {
            self.tensors.clear();
        }
    }

    /// Refuses an adapter with a classification head, for work that would lose the head. `work` is a past participle.
    pub(crate) fn refuse_classification_head(&self, work: &str, help: &str) -> Result<()> {
        if self.classification_head.is_none() {
            return Ok(());
        }
        Err(self.error(format!("it has a classification head, which cannot be {work}"), help))
    }

    /// Returns how its value heads are meant to generate, if it has any.
    pub(crate) fn decoding(&self) -> Option<&IlqlDecoding> {
        self.value_heads.as_ref().map(|heads| &heads.config.decoding)
    }

    /// Returns the folder that it was read from.
    pub(crate) fn folder(&self) -> &Path {
        parent_dir(&self.files.manifest)
    }

    /// Refuses a custom adapter, whose code is not part of Temper.
    pub(crate) fn require_built_in(&self) -> Result<()> {
        let Some(name) = &self.manifest.custom else { return Ok(()) };
        let problem = format!("it is the custom adapter `{name}`, which only a program that implements it can run");
        Err(self.error(problem, "use it from that program, through `Model::with_adapter_type`"))
    }

    /// Returns the path of its manifest, for messages.
    pub(crate) fn location(&self) -> impl Display {
        self.files.manifest.display()
    }

    /// Returns an input error that is located at its manifest.
    pub(crate) fn error(&self, problem: impl Display, help: &str) -> Error {
        Error::input(self.location(), problem, help)
    }
}
