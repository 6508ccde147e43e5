//! A model's files, opened in steps so that a mistake is found before the large ones are fetched or read.

use super::Pretrained;
use crate::adapter::value_heads::{self, IlqlDecoding, StoredValueHeads, ValueHeadsConfig};
use crate::adapter::{Adapter, BaseModel, BaseWeights, ExportRecord, PromptFormat, SvdCache, peft, prompt_template};
use crate::backend::{TransformerOps, WeightDtype};
use crate::checkpoint::{ModelSource, TensorDigest, Weights};
use crate::config::{Config, PLAIN_TEMPLATE, Precision, WeightInit};
use crate::data::{Tokenizer, TokenizerModelInfo, template_in_config};
use crate::distributed::ParallelGroups;
use crate::model::{Decoder, ModelConfig};
use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, parent_dir, read_json};
use crate::util::monitor::Monitor;
use crate::util::text::{decode, read_decompressed};
use jiff::civil::Date;
use serde_json::Value;
use std::collections::HashMap;
use std::sync::OnceLock;

/// The small files.
pub struct ModelFiles {
    pub source: ModelSource,
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    /// How the model will be spread when it is loaded.
    pub ranks: ParallelGroups,
    /// The day that the chat template is told.
    pub date: Date,
    /// The checkpoint's own value heads, once [`Self::weights`] has looked.
    pub value_heads: Option<StoredValueHeads>,
    /// How the adapter that an export merged into this model was prompted.
    pub usage: PromptFormat,
    /// The digests of all adapters that exports have merged into it.
    pub merged_adapters: Vec<String>,
    /// That of heads which were exported with the model.
    exported: Option<ValueHeadsConfig>,
    /// The seed of random weights, if they are to stand for the checkpoint's.
    seed: Option<u64>,
}

impl Tokenizer {
    /// Set to prompt as `adapter` was trained.
    pub fn for_adapter(&self, adapter: Option<&Adapter>) -> Self {
        let mut tokenizer =
            self.with_adapter_template(adapter.and_then(|adapter| adapter.manifest.chat_template.as_deref()));
        if let Some(adapter) = adapter {
            tokenizer.always_add_bos = adapter.decoding().is_some_and(|decoding| decoding.opens_with_start);
        }
        tokenizer
    }
}

impl ModelFiles {
    /// `date` defaults to today in UTC.
    pub fn open(name: &str, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let source = ModelSource::open(name, monitor)?;
        let config =
            source.required_file("config.json", "give a model in the Hugging Face layout, or NeMo's shards", monitor);
        let config = config.map_err(|missing| lora_in(&source, monitor).unwrap_or(missing))?;
        let generation_config = source.optional_file("generation_config.json", monitor)?;
        let mut architecture = ModelConfig::read(&config, generation_config.as_deref())?;
        let date = date.unwrap_or_else(|| jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date());
        let facts = TokenizerModelInfo {
            model_type: &architecture.model_type,
            vocab_size: architecture.vocab_size,
            max_position_embeddings: architecture.max_position_embeddings,
            eos_token_ids: &architecture.eos_token_ids,
        };
        let mut tokenizer = Tokenizer::load(&source, &facts, date, monitor)?;
        architecture.eos_token_ids = tokenizer.stop_token_ids();
        let exported = source
            .optional_file(value_heads::SETTINGS_FILE, monitor)?
            .map(|path| ValueHeadsConfig::read(&path))
            .transpose()?;
        tokenizer.always_add_bos = exported.as_ref().is_some_and(|spec| spec.decoding.opens_with_start);
        let (mut usage, mut merged_adapters) = (PromptFormat::default(), Vec::new());
        if let Some(path) = source.optional_file(ExportRecord::FILE, monitor)? {
            ExportRecord { usage, merged_adapters, .. } = ExportRecord::read(&path)?;
            // Temper applies the prompt itself, so that it can also keep to the labels, or leave the prompt out.
            tokenizer = tokenizer.map_templates(&prompt_template::without_prompt);
        }
        let ranks = ParallelGroups::current();
        Ok(Self {
            source,
            config: architecture,
            tokenizer,
            ranks,
            date,
            value_heads: None,
            usage,
            merged_adapters,
            exported,
            seed: None,
        })
    }

    /// The model of a config, with the chat template that it asks for.
    pub fn for_config(config: &Config, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let model = &config.settings.model;
        let mut files = Self::open(&model.source, config.template_date().or(date), monitor)?;
        files.seed = (model.init == WeightInit::Random).then_some(config.settings.seed);
        match &model.template {
            None => {}
            Some(name) if name == PLAIN_TEMPLATE => files.tokenizer = files.tokenizer.with_plain_template(),
            Some(path) if !path.is_file() => {
                let remedy =
                    format!("give a Jinja file, or {PLAIN_TEMPLATE:?}; without the key the model's own is used");
                return Err(config.error("model.template", format!("there is no file {}", path.display()), remedy));
            }
            Some(path) => {
                let (source, guess) = decode(path, read_decompressed(path)?)?;
                guess.iter().for_each(|guess| monitor.warning(guess));
                let source = template_in_config(&source).unwrap_or(source);
                files.tokenizer = files.tokenizer.with_template(path.display(), &source);
            }
        }
        Ok(files)
    }

    /// Fetches the weight files and checks them against the architecture.
    pub fn open_weights(&mut self, precision: Precision, monitor: &dyn Monitor) -> Result<(Weights, WeightDtype)> {
        let weights = match self.seed {
            Some(seed) => self.config.random_weights(self.source.name().as_ref(), seed),
            None => self.checkpoint(monitor)?,
        };
        let storage = match precision {
            Precision::Auto => weights.lossless_dtype(),
            Precision::F32 => WeightDtype::F32,
            Precision::Bf16 => WeightDtype::Bf16,
            Precision::Int8 => WeightDtype::Int8,
        };
        Ok((weights, storage))
    }

    fn checkpoint(&mut self, monitor: &dyn Monitor) -> Result<Weights> {
        let mut weights = Weights::open(&self.source, monitor)?;
        let decoding = IlqlDecoding { raw: !self.tokenizer.has_template(), ..IlqlDecoding::default() };
        self.value_heads = StoredValueHeads::take_from(&mut weights, decoding)?;
        if let Some(refusal) = weights.names().next().is_none().then(|| lora_in(&self.source, monitor)).flatten() {
            return Err(refusal);
        }
        if let Some(spec) = self.exported.clone() {
            let remedy =
                format!("copy it from the export, or remove {} to do without the heads", value_heads::SETTINGS_FILE);
            self.value_heads = Some(StoredValueHeads::open(
                spec,
                self.source.required_file(value_heads::TENSORS_FILE, &remedy, monitor)?,
            )?);
        }
        self.config.validate_state_dict(&mut weights)?;
        self.value_heads
            .iter()
            .try_for_each(|critic| critic.check_compatible(self.config.hidden_size, self.config.vocab_size))?;
        Ok(weights)
    }

    /// The value heads that steer with `adapter`. The checkpoint's own read the states of no other model.
    pub fn value_heads_for<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a StoredValueHeads> {
        adapter.map_or(self.value_heads.as_ref(), |adapter| adapter.value_heads.as_ref())
    }

    /// A digest of the model's `config.json`, apart from the keys that only tell how it was saved.
    pub fn config_digest(&self, monitor: &dyn Monitor) -> Result<String> {
        let path = self.source.required_file("config.json", REDOWNLOAD_HELP, monitor)?;
        let mut config: Value = read_json(&path, REDOWNLOAD_HELP)?;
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
    pub fn identity(&self, digests: &HashMap<String, TensorDigest>) -> BaseModel {
        let (fingerprint, layers) = (Some(self.config.fingerprint(digests)), Some(self.config.num_layers()));
        let merged_adapters = self.merged_adapters.clone();
        BaseModel { source: self.source.name().to_owned(), fingerprint, layers, merged_adapters }
    }

    pub fn load<B: TransformerOps>(
        &self,
        weights: Weights,
        storage: WeightDtype,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<Pretrained<B>> {
        let (decoder, digests) =
            Decoder::load(self.config.clone(), &weights, storage, self.ranks.clone(), device.clone(), monitor)?;
        let (identity, originals) = (self.identity(&digests), BaseWeights::new(weights, digests));
        Ok(Pretrained {
            identity,
            decoder,
            tokenizer: self.tokenizer.clone(),
            usage: self.usage.clone(),
            svd_cache: SvdCache::new(originals, storage, device),
            custom_adapters: Vec::new(),
            value_heads: self.value_heads.clone(),
            loaded_value_heads: OnceLock::new(),
        })
    }
}

/// For when an adapter without value heads is put on a checkpoint with some.
pub const VALUE_HEADS_UNUSED: &str =
    "the checkpoint's own value heads read the states of the model without an adapter, and are left out";

/// A refusal, if what was given as a model is a LoRA.
fn lora_in(source: &ModelSource, monitor: &dyn Monitor) -> Option<Error> {
    let path = source.optional_file(peft::CONFIG_FILE, monitor).ok()??;
    let remedy =
        format!("give {} as the adapter, and its `base_model_name_or_path` as the model", parent_dir(&path).display());
    Some(Error::input(source.name(), "this is a LoRA, and no whole model", remedy))
}
