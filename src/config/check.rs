//! The ranges of a config's values, and the combinations that make no sense.

use jiff::civil::Date;

use super::{Baseline, Config, Settings, TaskKind, VERSION};
use crate::adapter::Usage;
use crate::error::Result;

impl Config {
    pub(super) fn check(&self) -> Result<()> {
        let Settings { format_version, model, task, adapter, method, train, .. } = &self.settings;
        let positive = |value: f64| value.is_finite() && value as f32 > 0.0;
        let at_least_zero = |value: f64| value == 0.0 || positive(value);
        let temperature = method.temperature();
        let ranges = [
            ("format_version", format_version.is_none_or(|version| version == VERSION), "1"),
            ("model.source", !model.source.is_empty(), "a folder or a Hugging Face name"),
            (
                "model.template_date",
                model.template_date.as_ref().is_none_or(|date| date.parse::<Date>().is_ok()),
                "a date like \"2026-01-31\"",
            ),
            (
                "task.prompt",
                task.prompt.as_ref().is_none_or(|prompt| prompt.contains(Usage::INPUT)),
                "text with {input} in it",
            ),
            ("task.max_new_tokens", task.max_new_tokens != Some(0), "at least 1"),
            ("task.stop", task.stop.iter().flatten().all(|stop| !stop.is_empty()), "a list without an empty string"),
            (
                "adapter.layers",
                adapter.layers.as_ref().is_none_or(|layers| !layers.is_empty()),
                "a list of at least one layer",
            ),
            ("adapter.init_mean", adapter.init_mean.abs() <= 20.0, "between -20 and 20"),
            ("adapter.init_std", (0.0..=20.0).contains(&adapter.init_std), "between 0 and 20"),
            ("method.samples", method.samples > 0, "at least 1"),
            (
                "method.temperature",
                temperature == 0.0 || (0.01..=100.0).contains(&temperature),
                "0, or between 0.01 and 100",
            ),
            ("method.reward_clip", method.reward_clip.is_none_or(positive), "above 0"),
            ("method.kl", at_least_zero(method.kl), "0 or more"),
            ("method.entropy", method.entropy.is_none_or(at_least_zero), "0 or more"),
            ("train.batch_size", train.batch_size > 0, "at least 1"),
            ("train.learning_rate", (0.0..=1e6).contains(&train.learning_rate), "between 0 and a million"),
            ("train.max_grad_norm", at_least_zero(train.max_grad_norm), "above 0, or 0 for no clipping"),
            ("train.max_length", train.max_length > 1, "at least 2"),
            ("train.micro_batch_tokens", train.micro_batch_tokens > 0, "at least 1"),
        ];
        if let Some((key, _, range)) = ranges.into_iter().find(|(_, holds, _)| !holds) {
            return Err(self.fault(key, "the value is out of range", format!("make it {range}")));
        }

        let is_choice = task.kind == TaskKind::Choice;
        let misplaced = [
            ("task.labels", task.labels.is_some() && !is_choice, "choice"),
            ("task.pattern", task.pattern.is_some() && is_choice, "exact and number"),
            ("task.ignore_case", task.ignore_case.is_some() && task.kind != TaskKind::Exact, "exact"),
            ("task.stop", task.stop.is_some() && is_choice, "exact and number"),
            ("task.max_new_tokens", task.max_new_tokens.is_some() && is_choice, "exact and number"),
        ];
        if let Some((key, _, kinds)) = misplaced.into_iter().find(|(_, is_misplaced, _)| *is_misplaced) {
            return Err(self.fault(
                key,
                format!("the key applies only to {kinds} tasks"),
                "remove it, or change `task.kind`",
            ));
        }

        if method.samples > 1 && temperature == 0.0 {
            let remedy = "raise the temperature, or set `method.samples = 1` for the paper's greedy recipe";
            return Err(self.fault("method.temperature", "greedy samples of one prompt would all be the same", remedy));
        }
        if method.samples == 1 && method.baseline() == Baseline::LeaveOneOut {
            let remedy = "raise `method.samples`, or set the baseline to \"none\"";
            return Err(self.fault("method.baseline", "one sample leaves no others to compare it with", remedy));
        }
        Ok(())
    }

    /// The day that chat templates are told.
    pub(crate) fn template_date(&self) -> Option<Date> {
        self.settings.model.template_date.as_ref().and_then(|date| date.parse().ok())
    }
}
