//! A model's files, opened in steps so that a mistake is found before the large ones are fetched or read.

use std::collections::BTreeMap;

use jiff::civil::Date;

use crate::adapter::{Adapter, BaseModel, Factors, Overlay};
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
        let sites = adapter.sites(self.decoder.architecture.sites());
        let logits = adapter.flatten_for(&self.identity, &sites)?;
        Ok(self.factors.svf(&sites, monitor)?.overlay(&logits))
    }
}
