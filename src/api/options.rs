//! How replies are made.

use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::util::error::{Error, Result, check_ranges};
use crate::util::random::{SeededRng, stream};
use std::path::PathBuf;

/// How replies are made. The default is greedy, for up to 256 tokens.
///
/// With an adapter, the prefill, choices, stop strings and limits that are left at their defaults are those of its training.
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
    /// Whether an adapter is used as it was trained: with its system turn, prompt, prefill, labels, stop strings and limits.
    pub as_trained: bool,
    /// Whether the other fields already hold what an adapter's training asks for, so that all of them count as set.
    pub(crate) is_filled_in: bool,
    /// Whether `max_new_tokens` and `stop` cut a choice short too, as they must where a request sets them.
    pub(crate) cuts_choices: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_new_tokens: PromptFormat::DEFAULT_MAX_NEW_TOKENS,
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
            as_trained: true,
            is_filled_in: false,
            cuts_choices: false,
        }
    }
}

impl GenerateOptions {
    /// With the prefill, labels, limits and temperature of the task that `adapter` was trained on. Whatever is then changed
    /// in them stands, even if it is changed to its default.
    pub fn as_trained(adapter: &Adapter) -> Self {
        Self::of(&adapter.manifest.usage, adapter.decoding())
    }

    /// What `usage` and the decoding that was `saved` with value heads ask for, and otherwise the defaults.
    pub(crate) fn of(usage: &PromptFormat, saved: Option<&IlqlDecoding>) -> Self {
        let temperature = saved.map_or(0.0, |saved| saved.temperature);
        Self { temperature, ..Self::default() }.filled_in(usage)
    }

    /// With what `usage` has for each field that is at its default.
    pub(super) fn filled_in(mut self, usage: &PromptFormat) -> Self {
        if self.is_filled_in {
            return self;
        }
        let sets_limits = self.max_new_tokens != PromptFormat::DEFAULT_MAX_NEW_TOKENS
            || self.min_new_tokens > 0
            || !self.stop.is_empty();
        self.cuts_choices = sets_limits && self.choices.is_empty();
        if self.max_new_tokens == PromptFormat::DEFAULT_MAX_NEW_TOKENS {
            self.max_new_tokens =
                usage.max_new_tokens.unwrap_or(PromptFormat::DEFAULT_MAX_NEW_TOKENS).max(self.min_new_tokens);
        }
        if self.min_new_tokens == 0 {
            self.min_new_tokens = usage.min_new_tokens.unwrap_or(0).min(self.max_new_tokens);
        }
        if self.stop.is_empty() {
            self.stop.clone_from(&usage.stop);
        }
        if self.prefill.is_empty() {
            self.prefill.clone_from(&usage.prefill);
        }
        if self.choices.is_empty() {
            self.choices.clone_from(&usage.labels);
        }
        Self { is_filled_in: true, ..self }
    }

    /// The draws of the prompt with this number.
    pub(crate) fn stream(&self, index: usize) -> SeededRng {
        stream(self.seed, "generation", &[index as u64])
    }

    pub(super) fn usage(&self) -> PromptFormat {
        PromptFormat { prefill: self.prefill.clone(), labels: self.choices.clone(), ..PromptFormat::default() }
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
