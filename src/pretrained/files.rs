//! A model's files, opened in steps so that a mistake is found before the large ones are fetched or read.

use std::collections::HashMap;
use std::sync::OnceLock;

use jiff::civil::Date;
use serde_json::Value;

use super::Pretrained;
use crate::adapter::value_heads::{self, IlqlDecoding, StoredValueHeads, ValueHeadsConfig};
use crate::adapter::{Adapter, BaseModel, BaseWeights, ExportRecord, PromptFormat, SvdCache, peft, prompt_template};
use crate::backend::{TransformerOps, WeightDtype};
use crate::checkpoint::{ModelSource, TensorDigest, Weights};
use crate::config::{Config, PLAIN_TEMPLATE, Precision, WeightInit};
use crate::data::{Tokenizer, TokenizerModelInfo, template_in_config, template_variables};
use crate::distributed::ParallelGroups;
use crate::model::{Decoder, MemoryLimits, ModelConfig};
use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, parent_dir, read_json};
use crate::util::monitor::Monitor;
use crate::util::text::{DecodedText, decode, read_decompressed};

/// A model's config and tokenizer, which are small, and the way to its weights.
pub struct ModelFiles {
    pub source: ModelSource,
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    /// How the model will be spread when it is loaded.
    pub ranks: ParallelGroups,
    pub limits: MemoryLimits,
    /// The day that the chat template is told.
    pub date: Date,
    /// The checkpoint's own value heads, once [`Self::open_weights`] has looked.
    pub value_heads: Option<StoredValueHeads>,
    /// How the adapter that an export merged into this model was prompted.
    pub prompt_format: PromptFormat,
    /// The digests of all adapters that exports have merged into it.
    pub merged_adapters: Vec<String>,
    /// The config of value heads that were exported with the model.
    exported_value_heads: Option<ValueHeadsConfig>,
    /// The seed of random weights, if they are to stand for the checkpoint's.
    random_init_seed: Option<u64>,
}

impl Tokenizer {
    /// Returns this tokenizer, set to prompt as `adapter` was trained.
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
    /// Opens a folder or a name on the hub. `date` defaults to today in UTC.
    pub fn open(name: &str, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let source = ModelSource::open(name, monitor)?;
        let config_path = source
            .required_file("config.json", "give a model in the Hugging Face layout, or NeMo's shards", monitor)
            .map_err(|missing| lora_given_as_model(&source, monitor).unwrap_or(missing))?;
        let record_path = source.optional_file(ExportRecord::FILE, monitor)?;
        let export_record = record_path.map(|path| ExportRecord::read(&path)).transpose()?;
        if export_record.as_ref().is_some_and(|record| record.has_classification_head) {
            let help = "give Temper the run's folder, as in `temper predict RUN FILE`";
            return Err(Error::input(name, "this export has a classification head, and is for `transformers`", help));
        }
        let generation_config = source.optional_file("generation_config.json", monitor)?;
        let mut config = ModelConfig::read(&config_path, generation_config.as_deref())?;
        let date = date.unwrap_or_else(|| jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date());
        let model_info = TokenizerModelInfo {
            model_type: &config.model_type,
            vocab_size: config.vocab_size,
            max_position_embeddings: config.max_position_embeddings,
            eos_token_ids: &config.eos_token_ids,
        };
        let mut tokenizer = Tokenizer::load(&source, &model_info, date, monitor)?;
        config.eos_token_ids = tokenizer.stop_token_ids();
        let exported_value_heads = source
            .optional_file(value_heads::SETTINGS_FILE, monitor)?
            .map(|path| ValueHeadsConfig::read(&path))
            .transpose()?;
        tokenizer.always_add_bos = exported_value_heads.as_ref().is_some_and(|heads| heads.decoding.opens_with_start);
        let mut prompt_format = PromptFormat::default();
        let mut merged_adapters = Vec::new();
        if let Some(record) = export_record {
            ExportRecord { prompt_format, merged_adapters, .. } = record;
            // Temper applies the prompt itself, so that it can also keep to the labels, or leave the prompt out.
            tokenizer = tokenizer.map_templates(&prompt_template::without_prompt);
        }
        let ranks = ParallelGroups::current();
        Ok(Self {
            source,
            config,
            tokenizer,
            ranks,
            limits: MemoryLimits::default(),
            date,
            value_heads: None,
            prompt_format,
            merged_adapters,
            exported_value_heads,
            random_init_seed: None,
        })
    }

    /// Opens the model of a config, with the chat template and the limits on memory that it asks for.
    pub fn for_config(config: &Config, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let model = &config.settings.model;
        let mut files = Self::open(&model.source, config.template_date().or(date), monitor)?;
        files.random_init_seed = (model.init == WeightInit::Random).then_some(config.settings.seed);
        files.limits = MemoryLimits {
            kv_cache_bytes: model.kv_cache_gb.map(|gigabytes| gigabytes * 1e9),
            loss_chunk_tokens: config.settings.train.loss_chunk_tokens,
        };
        match &model.template {
            None => {}
            Some(name) if name == PLAIN_TEMPLATE => files.tokenizer = files.tokenizer.with_plain_template(),
            Some(path) if !path.is_file() => {
                let help = format!("give a Jinja file, or {PLAIN_TEMPLATE:?}; without the key the model's own is used");
                return Err(config.error("model.template", format!("there is no file {}", path.display()), help));
            }
            Some(path) => {
                let DecodedText { text: source, warning } = decode(path, read_decompressed(path)?)?;
                if let Some(warning) = warning {
                    monitor.warning(&warning);
                }
                let source = template_in_config(&source).unwrap_or(source);
                files.tokenizer = files.tokenizer.with_template(path.display(), &source);
            }
        }
        if let Some(variables) = model.template_variables.as_ref().filter(|variables| !variables.is_empty()) {
            let source = files.tokenizer.template.combined_source();
            let location = config.location("model.template_variables");
            for warning in template_variables::unused_warnings(&source, variables) {
                monitor.warning(&format!("{location}: {warning}"));
            }
            let origin = files.tokenizer.template.origin.clone();
            files.tokenizer =
                files.tokenizer.with_template(origin, &template_variables::with_defaults(&source, variables));
        }
        Ok(files)
    }

    /// Fetches the weight files and checks them against the config.
    pub fn open_weights(&mut self, precision: Precision, monitor: &dyn Monitor) -> Result<(Weights, WeightDtype)> {
        let weights = match self.random_init_seed {
            Some(seed) => self.config.random_weights(self.source.name().as_ref(), seed),
            None => self.open_checkpoint(monitor)?,
        };
        let dtype = precision.weight_dtype().unwrap_or_else(|| weights.lossless_dtype());
        Ok((weights, dtype))
    }

    fn open_checkpoint(&mut self, monitor: &dyn Monitor) -> Result<Weights> {
        let mut weights = Weights::open(&self.source, monitor)?;
        let decoding = IlqlDecoding { raw: !self.tokenizer.has_template(), ..IlqlDecoding::default() };
        self.value_heads = StoredValueHeads::take_from(&mut weights, decoding)?;
        if weights.names().next().is_none()
            && let Some(error) = lora_given_as_model(&self.source, monitor)
        {
            return Err(error);
        }
        if let Some(heads_config) = self.exported_value_heads.clone() {
            let help =
                format!("copy it from the export, or remove {} to do without the heads", value_heads::SETTINGS_FILE);
            self.value_heads = Some(StoredValueHeads::open(
                heads_config,
                self.source.required_file(value_heads::TENSORS_FILE, &help, monitor)?,
            )?);
        }
        self.config.validate_state_dict(&mut weights)?;
        if let Some(heads) = &self.value_heads {
            heads.check_compatible(self.config.hidden_size, self.config.vocab_size)?;
        }
        Ok(weights)
    }

    /// Returns the value heads that steer with `adapter`. The checkpoint's own read the states of no other model.
    pub fn value_heads_for<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a StoredValueHeads> {
        adapter.map_or(self.value_heads.as_ref(), |adapter| adapter.value_heads.as_ref())
    }

    /// Returns a digest of the model's `config.json`, apart from the keys that only tell how it was saved.
    pub fn config_digest(&self, monitor: &dyn Monitor) -> Result<String> {
        let path = self.source.required_file("config.json", REDOWNLOAD_HELP, monitor)?;
        let mut config: Value = read_json(&path, REDOWNLOAD_HELP)?;
        if let Some(keys) = config.as_object_mut() {
            keys.retain(|key, _| !["_name_or_path", "transformers_version", "use_cache"].contains(&key.as_str()));
        }
        config.sort_all_objects();
        Ok(blake3::hash(config.to_string().as_bytes()).to_hex().to_string())
    }

    /// Returns a digest of the chat templates in use.
    pub fn template_digest(&self) -> String {
        let sources: Vec<_> = self.tokenizer.template.sources().into_iter().map(|named| named.source).collect();
        blake3::hash(sources.join("\0").as_bytes()).to_hex().to_string()
    }

    /// Returns the model's identity, given the digest of each of its tensors.
    pub fn identity(&self, digests: &HashMap<String, TensorDigest>) -> BaseModel {
        BaseModel {
            source: self.source.name().to_owned(),
            fingerprint: Some(self.config.fingerprint(digests)),
            layers: Some(self.config.num_layers()),
            merged_adapters: self.merged_adapters.clone(),
        }
    }

    /// Reads the weights onto the device.
    pub fn load<B: TransformerOps>(
        &self,
        weights: Weights,
        dtype: WeightDtype,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<Pretrained<B>> {
        let (mut decoder, digests) =
            Decoder::load(self.config.clone(), &weights, dtype, self.ranks.clone(), device.clone(), monitor)?;
        decoder.limits = self.limits;
        let identity = self.identity(&digests);
        let base_weights = BaseWeights::new(weights, digests);
        Ok(Pretrained {
            identity,
            decoder,
            tokenizer: self.tokenizer.clone(),
            prompt_format: self.prompt_format.clone(),
            svd_cache: SvdCache::new(base_weights, dtype, device),
            custom_adapters: Vec::new(),
            teacher: None,
            value_heads: self.value_heads.clone(),
            loaded_value_heads: OnceLock::new(),
        })
    }
}

/// The warning for when an adapter without value heads is put on a checkpoint with some.
pub const VALUE_HEADS_UNUSED: &str =
    "the checkpoint's own value heads read the states of the model without an adapter, and are left out";

/// Returns an error that says so, if what was given as a model is a LoRA.
fn lora_given_as_model(source: &ModelSource, monitor: &dyn Monitor) -> Option<Error> {
    let path = source.optional_file(peft::CONFIG_FILE, monitor).ok()??;
    let help =
        format!("give {} as the adapter, and its `base_model_name_or_path` as the model", parent_dir(&path).display());
    Some(Error::input(source.name(), "this is a LoRA, and no whole model", help))
}
