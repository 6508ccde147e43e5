//! A model's files, opened in steps so that a mistake is found before the large ones are fetched or read.

use std::collections::HashMap;

use jiff::civil::Date;

use crate::adapter::{Adapter, AdapterKind, BaseModel, Blend, Factors, Form, Full, Originals, Overlay, Site, Space};
use crate::backend::{Kernels, Storage};
use crate::checkpoint::{Digest, Source, Weights};
use crate::config::{Config, PLAIN, Precision};
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::{Architecture, Decoder, audit, identify};
use crate::monitor::Monitor;
use crate::text::{decode, unpacked};

/// The small files.
pub struct ModelFiles {
    pub source: Source,
    pub architecture: Architecture,
    pub tokenizer: Tokenizer,
    /// The day that the chat template is told.
    pub date: Date,
}

/// A loaded model.
pub struct Pretrained<B: Kernels> {
    pub identity: BaseModel,
    pub decoder: Decoder<B>,
    pub tokenizer: Tokenizer,
    pub factors: Factors<B>,
}

impl Tokenizer {
    /// With the chat template that `adapter` was trained with.
    pub fn for_adapter(&self, adapter: Option<&Adapter>) -> Self {
        let template = adapter.and_then(|adapter| adapter.manifest.chat_template.as_deref());
        template.map_or_else(|| self.clone(), |source| self.with_template("the adapter", source))
    }
}

impl ModelFiles {
    /// `date` defaults to today in UTC.
    pub fn open(name: &str, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let source = Source::open(name)?;
        let config = source.required("config.json", "give a model in the Hugging Face layout", monitor)?;
        let generation_config = source.optional("generation_config.json", monitor)?;
        let mut architecture = Architecture::read(&config, generation_config.as_deref())?;
        let date = date.unwrap_or_else(|| jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date());
        let tokenizer = Tokenizer::load(&source, architecture.vocabulary, date, monitor)?;
        if let (Some(token), []) = (tokenizer.end_token, &architecture.end_tokens[..]) {
            architecture.add_end_token(token);
        }
        Ok(Self { source, architecture, tokenizer, date })
    }

    /// The model of a config, with the chat template that it asks for.
    pub fn of(config: &Config, date: Option<Date>, monitor: &dyn Monitor) -> Result<Self> {
        let model = &config.settings.model;
        let mut files = Self::open(&model.source, config.template_date().or(date), monitor)?;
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
                let in_config = serde_json::from_str::<serde_json::Value>(&source).ok();
                let in_config = in_config.as_ref().and_then(|config| config["chat_template"].as_str());
                files.tokenizer = files.tokenizer.with_template(path.display(), in_config.unwrap_or(&source));
            }
        }
        Ok(files)
    }

    /// Fetches the weight files and checks them against the architecture.
    pub fn weights(&mut self, precision: Precision, monitor: &dyn Monitor) -> Result<(Weights, Storage)> {
        let mut weights = Weights::open(&self.source, monitor)?;
        audit(&mut self.architecture, &mut weights)?;
        let storage = match precision {
            Precision::Auto => weights.storage(),
            Precision::F32 => Storage::F32,
            Precision::Bf16 => Storage::Bf16,
            Precision::Int8 => Storage::Int8,
        };
        Ok((weights, storage))
    }

    /// The model's identity, given the digest of each of its tensors.
    pub fn identity(&self, digests: &HashMap<String, Digest>) -> BaseModel {
        let (fingerprint, layers) = (Some(identify(digests)), Some(self.architecture.layers()));
        BaseModel { source: self.source.name().to_owned(), fingerprint, layers }
    }

    pub fn load<B: Kernels>(
        self,
        weights: Weights,
        storage: Storage,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<Pretrained<B>> {
        let (decoder, digests) = Decoder::load(self.architecture.clone(), &weights, storage, device.clone(), monitor)?;
        let (identity, originals) = (self.identity(&digests), Originals::new(weights, digests));
        Ok(Pretrained {
            identity,
            decoder,
            tokenizer: self.tokenizer,
            factors: Factors::new(originals, storage, device),
        })
    }
}

impl<B: Kernels> Pretrained<B> {
    /// The overlay for an adapter of this model, or for the model as it is.
    pub fn overlay(&self, adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<Overlay<B>> {
        let Some(adapter) = adapter else { return Ok(Overlay::default()) };
        if adapter.manifest.kind == AdapterKind::Full {
            let mut slots = self.decoder.architecture.tensors();
            adapter.check_fit(&self.identity, &[], &slots)?;
            slots.retain(|slot| adapter.tensors.contains_key(&slot.name));
            let values: Vec<&[f32]> = slots.iter().map(|slot| &adapter.tensors[&slot.name][..]).collect();
            let mut overlay = Overlay::default();
            Full { slots, storage: self.decoder.storage }.cover(&mut overlay, &values, &self.decoder.device);
            return Ok(overlay);
        }
        let sites: Vec<Site> = self.decoder.architecture.sites().filter(|site| adapter.adapts(site)).collect();
        let parameters = adapter.flatten_for(&self.identity, &sites)?;
        let form = match adapter.manifest.lora {
            Some(lora) => Form::Lora(lora),
            None => Form::Svf(self.factors.svf(&sites, monitor)?),
        };
        Ok(self.space(sites, form).overlay(&parameters))
    }

    pub fn space(&self, sites: Vec<Site>, form: Form<B>) -> Space<B> {
        Space { sites, form, device: self.decoder.device.clone() }
    }

    /// The mixes of named experts, on every matrix that any of them adapts.
    pub fn mixes(&self, experts: &[(String, Adapter)], blend: Blend, monitor: &dyn Monitor) -> Result<Space<B>> {
        let sites = Adapter::stretched(
            &Vec::from_iter(experts.iter().map(|(_, expert)| expert)),
            self.decoder.architecture.sites(),
        );
        let logits = experts.iter().map(|(name, expert)| match expert.manifest.kind {
            AdapterKind::Svf => Ok((name.clone(), expert.flatten_for(&self.identity, &sites)?)),
            AdapterKind::Lora => Err(expert.fault("a LoRA cannot be mixed", "mix only experts of kind svf")),
            _ => Err(expert.fault("a fully tuned model cannot be mixed", "mix only experts of kind svf")),
        });
        let (logits, svf) = (logits.collect::<Result<Vec<_>>>()?, self.factors.svf(&sites, monitor)?);
        let mix = svf.mix(&logits, blend);
        Ok(self.space(sites, Form::Mix(svf, mix)))
    }
}
