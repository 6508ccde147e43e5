//! A model's files, opened in steps so that a mistake is found before the large ones are fetched or read.

use super::Pretrained;
use crate::adapter::critic::{self, CriticSpec, Decoding, StoredCritic};
use crate::adapter::{Adapter, BaseModel, ExportRecord, Factors, Originals, Usage, peft, prompt_template};
use crate::backend::{Kernels, Storage};
use crate::checkpoint::{Digest, Source, Weights};
use crate::config::{Config, Init, PLAIN, Precision};
use crate::data::{ModelFacts, Tokenizer, template_in_config};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::files::{FETCH_AGAIN, folder_of, read_json};
use crate::model::{Architecture, Decoder};
use crate::monitor::Monitor;
use crate::text::{decode, unpacked};
use jiff::civil::Date;
use serde_json::Value;
use std::collections::HashMap;
use std::sync::OnceLock;

/// The small files.
pub struct ModelFiles {
    pub source: Source,
    pub architecture: Architecture,
    pub tokenizer: Tokenizer,
    /// How the model will be spread when it is loaded.
    pub ranks: Ranks,
    /// The day that the chat template is told.
    pub date: Date,
    /// The checkpoint's own value heads, once [`Self::weights`] has looked.
    pub critic: Option<StoredCritic>,
    /// How the adapter that an export merged into this model was prompted.
    pub usage: Usage,
    /// The digests of all adapters that exports have merged into it.
    pub merged_adapters: Vec<String>,
    /// That of heads which were exported with the model.
    exported: Option<CriticSpec>,
    /// The seed of random weights, if they are to stand for the checkpoint's.
    seed: Option<u64>,
}

impl Tokenizer {
    /// Set to prompt as `adapter` was trained.
    pub fn for_adapter(&self, adapter: Option<&Adapter>) -> Self {
        let mut tokenizer = self.inheriting(adapter.and_then(|adapter| adapter.manifest.chat_template.as_deref()));
        if let Some(adapter) = adapter {
            tokenizer.opens_with_start = adapter.decoding().is_some_and(|decoding| decoding.opens_with_start);
        }
        tokenizer
    }
}

impl ModelFiles {
    /// `date` defaults to today in UTC.
    pub fn open(name: &str, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let source = Source::open(name, monitor)?;
        let config =
            source.required("config.json", "give a model in the Hugging Face layout, or NeMo's shards", monitor);
        let config = config.map_err(|missing| lora_in(&source, monitor).unwrap_or(missing))?;
        let generation_config = source.optional("generation_config.json", monitor)?;
        let mut architecture = Architecture::read(&config, generation_config.as_deref())?;
        let date = date.unwrap_or_else(|| jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date());
        let facts = ModelFacts {
            family: &architecture.family,
            vocabulary: architecture.vocabulary,
            context: architecture.context,
            end_tokens: &architecture.end_tokens,
        };
        let mut tokenizer = Tokenizer::load(&source, &facts, date, monitor)?;
        architecture.end_tokens = tokenizer.end_tokens();
        let exported = source.optional(critic::SETTINGS, monitor)?.map(|path| CriticSpec::read(&path)).transpose()?;
        tokenizer.opens_with_start = exported.as_ref().is_some_and(|spec| spec.decoding.opens_with_start);
        let (mut usage, mut merged_adapters) = (Usage::default(), Vec::new());
        if let Some(path) = source.optional(ExportRecord::FILE, monitor)? {
            ExportRecord { usage, merged_adapters, .. } = ExportRecord::read(&path)?;
            // Temper applies the prompt itself, so that it can also keep to the labels, or leave the prompt out.
            tokenizer = tokenizer.with_changed_templates(&prompt_template::without_prompt);
        }
        let ranks = Ranks::current();
        Ok(Self {
            source,
            architecture,
            tokenizer,
            ranks,
            date,
            critic: None,
            usage,
            merged_adapters,
            exported,
            seed: None,
        })
    }

    /// The model of a config, with the chat template that it asks for.
    pub fn of(config: &Config, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let model = &config.settings.model;
        let mut files = Self::open(&model.source, config.template_date().or(date), monitor)?;
        files.seed = (model.init == Init::Random).then_some(config.settings.seed);
        match &model.template {
            None => {}
            Some(name) if name == PLAIN => files.tokenizer = files.tokenizer.with_plain_template(),
            Some(path) if !path.is_file() => {
                let remedy = format!("give a Jinja file, or {PLAIN:?}; without the key the model's own is used");
                return Err(config.fault("model.template", format!("there is no file {}", path.display()), remedy));
            }
            Some(path) => {
                let (source, guess) = decode(path, unpacked(path)?)?;
                guess.iter().for_each(|guess| monitor.warning(guess));
                let source = template_in_config(&source).unwrap_or(source);
                files.tokenizer = files.tokenizer.with_template(path.display(), &source);
            }
        }
        Ok(files)
    }

    /// Fetches the weight files and checks them against the architecture.
    pub fn weights(&mut self, precision: Precision, monitor: &dyn Monitor) -> Result<(Weights, Storage)> {
        let weights = match self.seed {
            Some(seed) => self.architecture.random_weights(self.source.name().as_ref(), seed),
            None => self.checkpoint(monitor)?,
        };
        let storage = match precision {
            Precision::Auto => weights.storage(),
            Precision::F32 => Storage::F32,
            Precision::Bf16 => Storage::Bf16,
            Precision::Int8 => Storage::Int8,
        };
        Ok((weights, storage))
    }

    fn checkpoint(&mut self, monitor: &dyn Monitor) -> Result<Weights> {
        let mut weights = Weights::open(&self.source, monitor)?;
        let decoding = Decoding { raw: !self.tokenizer.has_template(), ..Decoding::default() };
        self.critic = StoredCritic::take_from(&mut weights, decoding)?;
        if let Some(refusal) = weights.names().next().is_none().then(|| lora_in(&self.source, monitor)).flatten() {
            return Err(refusal);
        }
        if let Some(spec) = self.exported.clone() {
            let remedy = format!("copy it from the export, or remove {} to do without the heads", critic::SETTINGS);
            self.critic = Some(StoredCritic::open(spec, self.source.required(critic::TENSORS, &remedy, monitor)?)?);
        }
        self.architecture.audit(&mut weights)?;
        self.critic
            .iter()
            .try_for_each(|critic| critic.check_fit(self.architecture.hidden, self.architecture.vocabulary))?;
        Ok(weights)
    }

    /// The value heads that steer with `adapter`. The checkpoint's own read the states of no other model.
    pub fn critic_with<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a StoredCritic> {
        adapter.map_or(self.critic.as_ref(), |adapter| adapter.critic.as_ref())
    }

    /// A digest of the model's `config.json`, apart from the keys that only tell how it was saved.
    pub fn config_digest(&self, monitor: &dyn Monitor) -> Result<String> {
        let path = self.source.required("config.json", FETCH_AGAIN, monitor)?;
        let mut config: Value = read_json(&path, FETCH_AGAIN)?;
        if let Some(keys) = config.as_object_mut() {
            keys.retain(|key, _| !["_name_or_path", "transformers_version", "use_cache"].contains(&key.as_str()));
        }
        config.sort_all_objects();
        Ok(blake3::hash(config.to_string().as_bytes()).to_hex().to_string())
    }

    /// A digest of the chat templates in use.
    pub fn template_digest(&self) -> String {
        let sources = Vec::from_iter(self.tokenizer.template.sources().into_iter().map(|named| named.source));
        blake3::hash(sources.join("\0").as_bytes()).to_hex().to_string()
    }

    /// The model's identity, given the digest of each of its tensors.
    pub fn identity(&self, digests: &HashMap<String, Digest>) -> BaseModel {
        let (fingerprint, layers) = (Some(self.architecture.fingerprint(digests)), Some(self.architecture.layers()));
        let merged_adapters = self.merged_adapters.clone();
        BaseModel { source: self.source.name().to_owned(), fingerprint, layers, merged_adapters }
    }

    pub fn load<B: Kernels>(
        &self,
        weights: Weights,
        storage: Storage,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<Pretrained<B>> {
        let (decoder, digests) =
            Decoder::load(self.architecture.clone(), &weights, storage, self.ranks.clone(), device.clone(), monitor)?;
        let (identity, originals) = (self.identity(&digests), Originals::new(weights, digests));
        Ok(Pretrained {
            identity,
            decoder,
            tokenizer: self.tokenizer.clone(),
            usage: self.usage.clone(),
            factors: Factors::new(originals, storage, device),
            critic: self.critic.clone().map(|stored| (stored, OnceLock::new())),
        })
    }
}

/// For when an adapter without value heads is put on a checkpoint with some.
pub const HEADS_UNUSED: &str =
    "the checkpoint's own value heads read the states of the model without an adapter, and are left out";

/// A refusal, if what was given as a model is a LoRA.
fn lora_in(source: &Source, monitor: &dyn Monitor) -> Option<Error> {
    let path = source.optional(peft::CONFIG, monitor).ok()??;
    let remedy =
        format!("give {} as the adapter, and its `base_model_name_or_path` as the model", folder_of(&path).display());
    Some(Error::input(source.name(), "this is a LoRA, and no whole model", remedy))
}
