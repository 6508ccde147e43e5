//! The options of generation.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::overrides::{FormatOverrides, non_empty};
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::data::template_variables;
use crate::util::error::{Error, RangeCheck, Result, check_ranges};
use crate::util::random::{SeededRng, stream};

/// How replies are generated. The default is greedy, for up to 256 tokens.
///
/// With an adapter, the prefill, choices, stop strings and limits that are left at their defaults are those of its
/// training.
#[derive(Debug, Clone, PartialEq)]
#[doc(alias = "GenerationConfig")]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in a reply. A reply also ends where the model's context does.
    pub max_new_tokens: usize,
    /// End-of-sequence tokens are forbidden until a reply has this many tokens.
    pub min_new_tokens: usize,
    /// The sampling temperature. 0 is greedy decoding.
    pub temperature: f32,
    /// Samples only from this many of the likeliest tokens; 0 is all. `None` is the value that was saved with any value
    /// heads, or else all.
    pub top_k: Option<usize>,
    /// Samples only from the likeliest tokens that together reach this probability.
    pub top_p: Option<f32>,
    /// The seed of the sampling. A prompt's random numbers depend on it and on the prompt's index, and on nothing else.
    pub seed: u64,
    /// The stop strings. A reply ends before the first that it contains.
    pub stop: Vec<String>,
    /// The start of every reply, which the model continues.
    pub prefill: String,
    /// If there are any choices, every reply is exactly one of them, whatever the limits on new tokens.
    pub choices: Vec<String>,
    /// A JSON schema that every reply keeps to. It takes the place of an adapter's labels, schema, prefill and stop
    /// strings. A reply that reaches `max_new_tokens` is unfinished JSON.
    #[doc(alias = "response_format")]
    pub schema: Option<Value>,
    /// Further variables for the chat template, such as `enable_thinking`. They take the place of those of an
    /// adapter's training.
    #[doc(alias = "chat_template_kwargs")]
    pub template_variables: Map<String, Value>,
    /// How strongly the value heads of ILQL steer, if the adapter or the model has any. `None` is the value that was
    /// saved with them.
    pub beta: Option<f32>,
    /// A JSON file that lists for a token those that may follow it. `None` is the mask that was saved with the value
    /// heads.
    pub mask: Option<PathBuf>,
    /// Whether an adapter is used as it was trained: with its system turn, prompt, prefill, labels, stop strings and
    /// limits.
    pub as_trained: bool,
    /// Whether the other fields already hold what an adapter's training asks for, so that all of them count as set.
    pub(crate) is_resolved: bool,
    /// Whether `max_new_tokens` and `stop` cut a choice or JSON short too. [`FormatOverrides::limits_bind_labels`] has the
    /// rule.
    pub(crate) limits_bind_labels: bool,
    /// The JSON schema of the adapter's task.
    pub(crate) trained_schema: Option<Value>,
    /// Whether the adapter's classification head answers.
    pub(crate) uses_head: bool,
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
            schema: None,
            template_variables: Map::new(),
            beta: None,
            mask: None,
            as_trained: true,
            is_resolved: false,
            limits_bind_labels: false,
            trained_schema: None,
            uses_head: false,
        }
    }
}

impl GenerateOptions {
    /// Returns options with the prefill, labels, limits and temperature of the task that `adapter` was trained on.
    ///
    /// Whatever is then changed in them stands, even if it is changed to its default.
    pub fn as_trained(adapter: &Adapter) -> Self {
        Self::from_training(&adapter.manifest.prompt_format, adapter.decoding(), &FormatOverrides::default())
    }

    /// Returns the options that a `trained` prompt format with these `overrides` asks for, at the temperature that was
    /// `saved` with any value heads. The other options are the defaults.
    pub(crate) fn from_training(
        trained: &PromptFormat,
        saved: Option<&IlqlDecoding>,
        overrides: &FormatOverrides,
    ) -> Self {
        let temperature = saved.map_or(0.0, |saved| saved.temperature);
        Self { temperature, ..Self::default() }.with_format(trained, overrides)
    }

    /// Returns these options with the `trained` value for each field that is at its default.
    pub(super) fn resolve(&self, trained: &PromptFormat) -> Self {
        if self.is_resolved {
            return self.clone();
        }
        self.clone().with_format(trained, &self.non_default_fields())
    }

    fn non_default_fields(&self) -> FormatOverrides {
        let sets_maximum = self.max_new_tokens != PromptFormat::DEFAULT_MAX_NEW_TOKENS;
        FormatOverrides {
            prefill: (!self.prefill.is_empty()).then(|| self.prefill.clone()),
            labels: non_empty(&self.choices),
            stop: non_empty(&self.stop),
            max_new_tokens: sets_maximum.then_some(Some(self.max_new_tokens)),
            min_new_tokens: (self.min_new_tokens > 0).then_some(Some(self.min_new_tokens)),
            has_schema: self.schema.is_some(),
            ..FormatOverrides::default()
        }
    }

    /// Replaces the prefill, choices, stop strings and limits by those of `trained` with these `overrides`.
    fn with_format(self, trained: &PromptFormat, overrides: &FormatOverrides) -> Self {
        let format = overrides.apply(trained);
        let mut max_new_tokens = format.max_new_tokens.unwrap_or(PromptFormat::DEFAULT_MAX_NEW_TOKENS);
        let mut min_new_tokens = format.min_new_tokens.unwrap_or(0);
        // Where the two limits conflict, one that the caller did not set gives way.
        if overrides.min_new_tokens.is_none() {
            min_new_tokens = min_new_tokens.min(max_new_tokens);
        } else if overrides.max_new_tokens.is_none() {
            max_new_tokens = max_new_tokens.max(min_new_tokens);
        }
        Self {
            max_new_tokens,
            min_new_tokens,
            stop: format.stop,
            prefill: format.prefill,
            choices: format.labels,
            trained_schema: format.schema,
            uses_head: format.head,
            is_resolved: true,
            limits_bind_labels: overrides.limits_bind_labels(),
            ..self
        }
    }

    /// Returns the random number generator for the prompt at `index`.
    pub(crate) fn rng(&self, index: usize) -> SeededRng {
        stream(self.seed, "generation", &[index as u64])
    }

    /// Returns a prompt format that holds only the prefill, the choices and any schema of the training.
    pub(super) fn reply_format(&self) -> PromptFormat {
        let schema = self.trained_schema.clone().filter(|_| self.choices.is_empty() && !self.uses_head);
        PromptFormat { prefill: self.prefill.clone(), labels: self.choices.clone(), schema, ..PromptFormat::default() }
    }

    /// Returns an error for the first option that is out of range.
    pub(crate) fn check(&self) -> Result<()> {
        if self.schema.is_some() && (!self.choices.is_empty() || self.uses_head) {
            let problem = "a reply cannot both keep to it and be one of the labels";
            return Err(Error::input("option schema", problem, "set it in options that have no labels"));
        }
        if let Some(problem) = template_variables::find_problem(&self.template_variables) {
            return Err(Error::input("option template-variable", problem, "correct it, or leave it out"));
        }
        let ranges = [
            RangeCheck::new("max-new-tokens", self.max_new_tokens > 0, "at least 1"),
            RangeCheck::new("min-new-tokens", self.min_new_tokens <= self.max_new_tokens, "at most max-new-tokens"),
            RangeCheck::new("min-new-tokens", self.min_new_tokens == 0 || self.schema.is_none(), "0 beside a schema"),
            RangeCheck::new("temperature", self.temperature.is_finite() && self.temperature >= 0.0, "0 or more"),
            RangeCheck::new("top-p", self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0), "above 0 and at most 1"),
            RangeCheck::new("beta", self.beta.is_none_or(|beta| beta.abs() <= 1e6), "a number within a million of 0"),
            RangeCheck::new("stop", self.stop.iter().all(|stop| !stop.is_empty()), "some text"),
        ];
        check_ranges(ranges, |name| format!("option {name}"))
    }
}

/// Returns an error if `beta` asks for steering and no value heads were `saved`.
pub(super) fn check_can_steer(beta: Option<f32>, saved: Option<&IlqlDecoding>) -> Result<()> {
    if saved.is_none() && beta.is_some_and(|beta| beta != 0.0) {
        let help = "give an adapter or a model that was trained with ILQL, or leave it out";
        return Err(Error::input("option beta", "there are no value heads to steer with", help));
    }
    Ok(())
}
