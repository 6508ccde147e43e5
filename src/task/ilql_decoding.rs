//! The settings with which ILQL's value heads steer decoding.

use std::path::PathBuf;

use super::definition::Task;
use crate::adapter::value_heads::IlqlDecoding;
use crate::config::TaskKind;
use crate::generate::read_transitions;
use crate::pretrained::ModelFiles;
use crate::util::error::Result;

/// The default weight of the advantage in the logits.
const DEFAULT_BETA: f32 = 4.0;

/// Settings that replace those which were saved with value heads. `None` keeps the saved one.
#[derive(Default)]
pub struct DecodingOverrides {
    /// The weight of the advantage in the logits.
    pub beta: Option<f32>,
    pub temperature: Option<f32>,
    /// How many of the likeliest tokens may be sampled, where 0 is no limit.
    pub top_k: Option<usize>,
    /// A file that says which tokens may follow which.
    pub mask: Option<PathBuf>,
}

impl DecodingOverrides {
    /// Returns `decoding` with these settings in place of its own.
    pub fn apply(&self, mut decoding: IlqlDecoding, files: &ModelFiles) -> Result<IlqlDecoding> {
        if let Some(path) = &self.mask {
            decoding.transitions = read_transitions(path, &files.tokenizer, files.config.vocab_size)?;
        }
        decoding.beta = self.beta.unwrap_or(decoding.beta);
        decoding.temperature = self.temperature.unwrap_or(decoding.temperature);
        decoding.top_k = self.top_k.or(decoding.top_k).filter(|&top_k| top_k > 0);
        Ok(decoding)
    }
}

impl Task<'_> {
    /// Returns the settings for decoding with value heads: the config's, over those that were `saved` with the heads.
    ///
    /// Only ILQL's own tasks are evaluated by sampling. Any other task decodes greedily.
    pub fn ilql_decoding(&self, files: &ModelFiles, saved: Option<&IlqlDecoding>) -> Result<IlqlDecoding> {
        let method = &self.config.settings.method;
        let overrides = if self.is_ilql() {
            DecodingOverrides {
                beta: method.beta.map(|beta| beta as f32),
                temperature: method.temperature.map(|temperature| temperature as f32),
                top_k: method.top_k,
                mask: method.mask.clone(),
            }
        } else {
            let top_k = if saved.is_some() { None } else { Some(0) };
            DecodingOverrides { temperature: Some(0.0), top_k, ..DecodingOverrides::default() }
        };
        let decoding = saved.cloned().unwrap_or_else(|| IlqlDecoding {
            beta: DEFAULT_BETA,
            raw: self.settings.kind == TaskKind::Text,
            opens_with_start: self.always_add_bos,
            ..IlqlDecoding::default()
        });
        overrides.apply(decoding, files)
    }
}
