//! How a task's replies are steered, and how its ratings become returns.

use std::path::PathBuf;

use super::{Split, Task};
use crate::adapter::value_heads::{IlqlDecoding, ReturnScaling};
use crate::config::{MethodSettings, TaskKind};
use crate::generate::read_transitions;
use crate::pretrained::ModelFiles;
use crate::util::error::Result;

/// Settings that take the place of those saved with value heads.
#[derive(Default)]
pub struct DecodingOverrides {
    pub beta: Option<f32>,
    pub temperature: Option<f32>,
    /// 0 is no limit.
    pub top_k: Option<usize>,
    pub mask: Option<PathBuf>,
}

impl DecodingOverrides {
    pub fn apply(&self, mut decoding: IlqlDecoding, files: &ModelFiles) -> Result<IlqlDecoding> {
        if let Some(path) = &self.mask {
            decoding.transitions = read_transitions(path, &files.tokenizer, files.config.vocab_size)?;
        }
        Ok(IlqlDecoding {
            beta: self.beta.unwrap_or(decoding.beta),
            temperature: self.temperature.unwrap_or(decoding.temperature),
            top_k: self.top_k.or(decoding.top_k).filter(|&count| count > 0),
            ..decoding
        })
    }
}

impl Task<'_> {
    /// The config's settings over those that were `saved`. Only ILQL's own tasks are judged by sampling.
    pub fn ilql_decoding(&self, files: &ModelFiles, saved: Option<&IlqlDecoding>) -> Result<IlqlDecoding> {
        let MethodSettings { beta, temperature, top_k, mask, .. } = self.config.settings.method.clone();
        let [beta, temperature] = [beta, temperature].map(|value| value.map(|value| value as f32));
        let own = match self.is_ilql() {
            true => DecodingOverrides { beta, temperature, top_k, mask },
            false => DecodingOverrides {
                temperature: Some(0.0),
                top_k: saved.is_none().then_some(0),
                ..DecodingOverrides::default()
            },
        };
        let new = || IlqlDecoding {
            beta: 4.0,
            raw: self.settings.kind == TaskKind::Text,
            opens_with_start: self.opens_with_start,
            ..IlqlDecoding::default()
        };
        own.apply(saved.cloned().unwrap_or_else(new), files)
    }

    /// The mean and the deviation of the ratings of the first split that has any.
    pub fn ratings(&self) -> [f64; 2] {
        let of = |split| Vec::from_iter(self.examples(split).iter().filter_map(|example| example.rating));
        let ratings = Split::ALL.into_iter().map(of).find(|ratings| !ratings.is_empty()).unwrap_or(vec![0.0]);
        // Measured from the first, so that equal ratings have a deviation of exactly 0.
        let (first, count) = (ratings[0], ratings.len() as f64);
        let mean = first + ratings.iter().map(|rating| rating - first).sum::<f64>() / count;
        [mean, (ratings.iter().map(|rating| (rating - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0)).sqrt()]
    }

    pub fn return_scaling(&self) -> ReturnScaling {
        match self.ratings() {
            _ if !self.config.settings.method.normalize_rewards => ReturnScaling { offset: 0.0, scale: 1.0 },
            [mean, deviation] => ReturnScaling { offset: mean, scale: if deviation > 0.0 { deviation } else { 1.0 } },
        }
    }
}
