//! How a task's replies are steered, and how its ratings become returns.

use std::path::PathBuf;

use super::{Split, Task};
use crate::adapter::critic::{Decoding, Returns};
use crate::config::{MethodSettings, TaskKind};
use crate::error::Result;
use crate::generate::read_transitions;
use crate::pretrained::ModelFiles;

/// Settings that take the place of those saved with value heads.
#[derive(Default)]
pub struct Steering {
    pub beta: Option<f32>,
    pub temperature: Option<f32>,
    /// 0 is no limit.
    pub top_k: Option<usize>,
    pub mask: Option<PathBuf>,
}

impl Steering {
    pub fn apply(&self, mut decoding: Decoding, files: &ModelFiles) -> Result<Decoding> {
        if let Some(path) = &self.mask {
            decoding.transitions = read_transitions(path, &files.tokenizer, files.architecture.vocabulary)?;
        }
        Ok(Decoding {
            beta: self.beta.unwrap_or(decoding.beta),
            temperature: self.temperature.unwrap_or(decoding.temperature),
            top_k: self.top_k.or(decoding.top_k).filter(|&count| count > 0),
            ..decoding
        })
    }
}

impl Task<'_> {
    /// The config's settings over those that were `saved`. Only ILQL's own tasks are judged by sampling.
    pub fn decoding(&self, files: &ModelFiles, saved: Option<&Decoding>) -> Result<Decoding> {
        let MethodSettings { beta, temperature, top_k, mask, .. } = self.config.settings.method.clone();
        let [beta, temperature] = [beta, temperature].map(|value| value.map(|value| value as f32));
        let own = match self.is_rated() {
            true => Steering { beta, temperature, top_k, mask },
            false => Steering { temperature: Some(0.0), top_k: saved.is_none().then_some(0), ..Steering::default() },
        };
        let new = || Decoding {
            beta: 4.0,
            raw: self.settings.kind == TaskKind::Text,
            opens_with_start: self.opens_with_start,
            ..Decoding::default()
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

    pub fn returns(&self) -> Returns {
        match self.ratings() {
            _ if !self.config.settings.method.normalize_rewards => Returns { offset: 0.0, scale: 1.0 },
            [mean, deviation] => Returns { offset: mean, scale: if deviation > 0.0 { deviation } else { 1.0 } },
        }
    }
}
