//! A model's files, opened in steps so that a mistake is found before the large ones are fetched or read.

use std::collections::BTreeMap;

use jiff::civil::Date;

use crate::adapter::{Adapter, BaseModel, Blend, Factors, Form, Overlay, Site, Space};
use crate::backend::{Kernels, Storage};
use crate::checkpoint::{Source, Weights};
use crate::config::Precision;
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::{Architecture, Decoder, audit};
use crate::monitor::Monitor;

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

    /// Fetches the weight files and checks them against the architecture, without reading a tensor.
    pub fn weights(&self, precision: Precision, monitor: &dyn Monitor) -> Result<(Weights, Storage)> {
        let weights = Weights::open(&self.source, monitor)?;
        audit(&self.architecture, &weights)?;
        let storage = match precision {
            Precision::Auto => weights.storage(),
            Precision::F32 => Storage::F32,
            Precision::Bf16 => Storage::Bf16,
        };
        Ok((weights, storage))
    }

    pub fn load<B: Kernels>(
        self,
        weights: Weights,
        storage: Storage,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<Pretrained<B>> {
        let (decoder, digests) = Decoder::load(self.architecture, &weights, storage, device.clone(), monitor)?;
        let mut fingerprint = blake3::Hasher::new();
        for (name, digest) in digests.iter().collect::<BTreeMap<_, _>>() {
            fingerprint.update(name.as_bytes()).update(digest.0.as_bytes());
        }
        let identity = BaseModel {
            source: self.source.name().to_owned(),
            fingerprint: fingerprint.finalize().to_hex()[..16].to_owned(),
            layers: decoder.architecture.layers(),
        };
        Ok(Pretrained {
            identity,
            decoder,
            tokenizer: self.tokenizer,
            factors: Factors::new(weights, digests, storage, device),
        })
    }
}

impl<B: Kernels> Pretrained<B> {
    /// The overlay for an adapter of this model, or for the model as it is.
    pub fn overlay(&self, adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<Overlay<B>> {
        let Some(adapter) = adapter else { return Ok(Overlay::default()) };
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
        let logits = experts.iter().map(|(name, expert)| match expert.manifest.lora {
            Some(_) => Err(expert.fault("a LoRA cannot be mixed", "mix only experts of kind svf")),
            None => Ok((name.clone(), expert.flatten_for(&self.identity, &sites)?)),
        });
        let (logits, svf) = (logits.collect::<Result<Vec<_>>>()?, self.factors.svf(&sites, monitor)?);
        let mix = svf.mix(&logits, blend);
        Ok(self.space(sites, Form::Mix(svf, mix)))
    }
}
