//! How replies are made.

use crate::adapter::critic::Decoding;
use crate::adapter::{Adapter, Usage};
use crate::error::{Error, Result, check_ranges};
use crate::random::{Stream, stream};
use std::path::PathBuf;

/// How replies are made. The default is greedy, for up to 256 tokens.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// A reply also ends where the model's context does.
    pub max_new_tokens: usize,
    /// End tokens are forbidden until a reply has this many.
    pub min_new_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    /// Draws only from this many of the likeliest tokens; 0 is all. `None` is what was saved with any value heads, or else all.
    pub top_k: Option<usize>,
    /// Draws only from the likeliest tokens that together reach this probability.
    pub top_p: Option<f32>,
    /// A prompt's draws depend on this and on its place in the list, and on nothing else.
    pub seed: u64,
    /// A reply ends before the first of these.
    pub stop: Vec<String>,
    /// The start of every reply, which the model goes on from.
    pub prefill: String,
    /// If there are any, every reply is exactly one of these, whatever the limits on new tokens.
    pub choices: Vec<String>,
    /// How strongly the value heads of ILQL steer, if the adapter or the model has any. `None` is as they were saved.
    pub beta: Option<f32>,
    /// A JSON file that lists for a token those that may follow it. `None` is what was saved with the value heads.
    pub mask: Option<PathBuf>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_new_tokens: 256,
            min_new_tokens: 0,
            temperature: 0.0,
            top_k: None,
            top_p: None,
            seed: 0,
            stop: Vec::new(),
            prefill: String::new(),
            choices: Vec::new(),
            beta: None,
            mask: None,
        }
    }
}

impl GenerateOptions {
    /// With the prefill, labels, limits and temperature of the task that `adapter` was trained on. It goes with
    /// [`Prompt::as_trained`](crate::Prompt::as_trained).
    pub fn as_trained(adapter: &Adapter) -> Self {
        Self::of(&adapter.manifest.usage, adapter.decoding())
    }

    /// What `usage` and the decoding that was `saved` with value heads ask for, and otherwise the defaults.
    pub(crate) fn of(usage: &Usage, saved: Option<&Decoding>) -> Self {
        let usual = Self::default();
        Self {
            max_new_tokens: usage.max_new_tokens.unwrap_or(usual.max_new_tokens),
            temperature: saved.map_or(usual.temperature, |saved| saved.temperature),
            stop: usage.stop.clone(),
            prefill: usage.prefill.clone(),
            choices: usage.labels.clone(),
            ..usual
        }
    }

    /// The draws of the prompt with this number.
    pub(crate) fn stream(&self, index: usize) -> Stream {
        stream(self.seed, "generation", &[index as u64])
    }

    pub(super) fn usage(&self) -> Usage {
        Usage { prefill: self.prefill.clone(), labels: self.choices.clone(), ..Usage::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let ranges = [
            ("max-new-tokens", self.max_new_tokens > 0, "at least 1"),
            ("min-new-tokens", self.min_new_tokens <= self.max_new_tokens, "at most max-new-tokens"),
            ("temperature", self.temperature.is_finite() && self.temperature >= 0.0, "0 or more"),
            ("top-p", self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0), "above 0 and at most 1"),
            ("beta", self.beta.is_none_or(|beta| beta.abs() <= 1e6), "a number within a million of 0"),
            ("stop", self.stop.iter().all(|stop| !stop.is_empty()), "some text"),
        ];
        check_ranges(ranges, |name| format!("option {name}"))
    }
}

pub(super) fn no_heads() -> Error {
    let remedy = "give an adapter or a model that was trained with ILQL, or leave it out";
    Error::input("option beta", "there are no value heads to steer with", remedy)
}
