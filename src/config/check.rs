//! The ranges of a config's values, and the combinations that make no sense.

use jiff::civil::Date;

use super::{Baseline, Config, FORMAT_VERSION, Fitness, MethodKind, Packing, Precision, Settings, TaskKind, TooLong};
use crate::adapter::{AdapterKind, PromptFormat};
use crate::util::error::Result;

impl Config {
    pub(super) fn check(&self) -> Result<()> {
        let Settings { format_version, model, task, adapter, method, train, .. } = &self.settings;
        let positive = |value: f64| value.is_finite() && value as f32 > 0.0;
        let at_least_zero = |value: f64| value == 0.0 || positive(value);
        let (temperature, is_ilql) = (method.temperature(), method.kind == MethodKind::Ilql);
        let (moderate, [low, high]) = (|value: f64| value.abs() <= 1e6, method.bounds);
        let ids = task.ids.iter().flat_map(|ids| [ids.train, ids.validation, ids.test]);
        let ranges = [
            ("format_version", format_version.is_none_or(|version| version == FORMAT_VERSION), "1"),
            ("model.source", !model.source.is_empty(), "a folder or a Hugging Face name"),
            (
                "model.template_date",
                model.template_date.as_ref().is_none_or(|date| date.parse::<Date>().is_ok()),
                "a date like \"2026-01-31\"",
            ),
            (
                "task.prompt",
                task.prompt.as_ref().is_none_or(|prompt| prompt.contains(PromptFormat::INPUT_PLACEHOLDER)),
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
            ("task.shots", task.shots != Some(0), "at least 1"),
            ("task.ids", ids.flatten().all(|[first, last]| first <= last), "[first, last] for each split"),
            (
                "task.timeout",
                task.timeout.is_none_or(|seconds| seconds > 0.0 && moderate(seconds)),
                "seconds, above 0 and at most a million",
            ),
            ("task.memory_mb", task.memory_mb != Some(0), "at least 1"),
            ("adapter.rank", (1..=4096).contains(&adapter.rank), "between 1 and 4096"),
            ("adapter.alpha", positive(adapter.alpha) && moderate(adapter.alpha), "above 0 and at most a million"),
            (
                "adapter.weights",
                adapter.weights.iter().flatten().all(|&weight| moderate(weight)),
                "numbers within a million of 0",
            ),
            ("method.population", (2..=1 << 16).contains(&method.population), "between 2 and 65536"),
            (
                "method.population",
                method.kind != MethodKind::Es || method.population.is_multiple_of(2),
                "even, since ES draws pairs",
            ),
            (
                "method.bounds",
                (low as f32) < high as f32 && moderate(low) && moderate(high),
                "[low, high], within a million of 0",
            ),
            ("method.moving_average", (0.0..1.0).contains(&method.moving_average), "at least 0 and below 1"),
            ("method.elite_ratio", method.elite_ratio > 0.0 && method.elite_ratio <= 1.0, "above 0 and at most 1"),
            ("method.min_deviation", (0.0..=1e6).contains(&method.min_deviation), "between 0 and a million"),
            ("method.sigma", (1e-9..=1e6).contains(&method.sigma), "between 1e-9 and a million"),
            ("train.ep_size", train.ep_size > 0, "at least 1"),
            ("method.samples", method.samples > 0, "at least 1"),
            (
                "method.temperature",
                temperature == 0.0 || (0.01..=100.0).contains(&temperature),
                "0, or between 0.01 and 100",
            ),
            ("method.reward_clip", method.reward_clip.is_none_or(positive), "above 0"),
            ("method.kl", at_least_zero(method.kl), "0 or more"),
            ("method.format_weight", (0.0..=1e6).contains(&method.format_weight), "between 0 and a million"),
            ("method.entropy", method.entropy.is_none_or(at_least_zero), "0 or more"),
            ("adapter.dropout", (0.0..1.0).contains(&adapter.dropout), "at least 0 and below 1"),
            ("method.random_concat_ratio", (0.0..=1.0).contains(&method.random_concat_ratio), "between 0 and 1"),
            (
                "train.epochs",
                train.epochs.is_none_or(|epochs| epochs > 0.0 && moderate(epochs)),
                "above 0 and at most a million",
            ),
            ("train.weight_decay", (0.0..=1e6).contains(&train.weight_decay), "between 0 and a million"),
            (
                "train.betas",
                train.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
                "two numbers of at least 0 and below 1",
            ),
            ("adapter.threshold", adapter.threshold.is_none_or(positive), "above 0"),
            ("adapter.score_tokens", adapter.score_tokens > 0, "at least 1"),
            ("method.balance", (0.0..=1e6).contains(&method.balance), "between 0 and a million"),
            ("method.tau", method.tau > 0.0 && method.tau < 1.0, "above 0 and below 1"),
            ("method.gamma", (0.0..=1.0).contains(&method.gamma), "between 0 and 1"),
            ("method.cql_scale", (0.0..=1e6).contains(&method.cql_scale), "between 0 and a million"),
            ("method.awac_scale", (0.0..=1e6).contains(&method.awac_scale), "between 0 and a million"),
            ("method.awac_beta", (0.0..=1e6).contains(&method.awac_beta), "between 0 and a million"),
            ("method.alpha", method.alpha > 0.0 && method.alpha <= 1.0, "above 0 and at most 1"),
            ("method.sync_every", method.sync_every > 0, "at least 1"),
            (
                "method.head_size",
                method.head_size.is_none_or(|size| (1..=1 << 16).contains(&size)),
                "between 1 and 65536",
            ),
            ("method.head_learning_rate", (0.0..=1e6).contains(&method.head_learning_rate), "between 0 and a million"),
            ("method.beta", method.beta.is_none_or(moderate), "a number within a million of 0"),
            (
                "adapter.top_layers",
                adapter.top_layers != Some(0) || (is_ilql && adapter.kind == AdapterKind::Full),
                "at least 1; 0 trains only the heads of ilql, and goes with `adapter.kind = \"full\"`",
            ),
            ("train.patience", train.patience != Some(0), "at least 1"),
            ("train.batch_size", train.batch_size > 0, "at least 1"),
            ("train.learning_rate", (0.0..=1e6).contains(&train.learning_rate), "between 0 and a million"),
            ("train.max_grad_norm", at_least_zero(train.max_grad_norm), "above 0, or 0 for no clipping"),
            ("train.max_length", train.max_length > 1, "at least 2"),
            ("train.micro_batch_tokens", train.micro_batch_tokens > 0, "at least 1"),
        ];
        self.document.check_ranges(ranges)?;

        if is_ilql && task.kind.has_inputs() {
            let remedy =
                "use \"text\", or \"chat\" for a chat template; `task.command` can judge the replies of either";
            return Err(self.error("task.kind", "ilql learns from rated texts or conversations", remedy));
        }
        let (is_choice, is_code) = (task.kind == TaskKind::Choice, task.kind == TaskKind::Code);
        let is_command = task.kind == TaskKind::Command || is_ilql;
        let (has_inputs, is_text) = (task.kind.has_inputs(), task.kind == TaskKind::Text);
        let misplaced = [
            ("task.prompt", task.prompt.is_some() && !has_inputs, "graded"),
            ("task.prefill", task.prefill.is_some() && !has_inputs, "graded"),
            ("task.system", task.system.is_some() && is_text, "graded and chat"),
            ("task.target", task.target.is_some() && is_text && !is_ilql, "graded and chat"),
            ("task.labels", task.labels.is_some() && !is_choice, "choice"),
            (
                "task.pattern",
                task.pattern.is_some() && (is_choice || is_code || is_command || !has_inputs),
                "exact, number, math and multiple_choice",
            ),
            ("task.ignore_case", task.ignore_case.is_some() && task.kind != TaskKind::Exact, "exact"),
            ("task.stop", task.stop.is_some() && is_choice, "free-text"),
            ("task.max_new_tokens", task.max_new_tokens.is_some() && is_choice, "free-text"),
            ("task.min_new_tokens", task.min_new_tokens.is_some() && is_choice, "free-text"),
            ("task.command", task.command.is_some() && !is_command, "command"),
            ("task.directory", task.directory.is_some() && !is_command, "command"),
            ("task.timeout", task.timeout.is_some() && !is_code && !is_command, "code and command"),
            ("task.python", task.python.is_some() && !is_code, "code"),
            ("task.memory_mb", task.memory_mb.is_some() && !is_code, "code"),
            ("task.sandbox", task.sandbox.is_some() && !is_code, "code"),
        ];
        if let Some((key, _, kinds)) = misplaced.into_iter().find(|(_, is_misplaced, _)| *is_misplaced) {
            return Err(self.error(
                key,
                format!("the key applies only to {kinds} tasks"),
                "remove it, or change `task.kind`",
            ));
        }

        if adapter.kind == AdapterKind::Mix && adapter.experts.is_empty() {
            return Err(self.error(
                "adapter.experts",
                "a mix needs experts",
                "list their folders, or a folder that holds them",
            ));
        }
        if adapter.kind.is_dense() && method.kind.is_search() {
            let remedy = "search with svf, lora or mix, or set `method.kind` to \"supervised\" or \"reinforce\"";
            return Err(self.error("adapter.kind", "a search cannot hold whole matrices for each candidate", remedy));
        }
        if adapter.kind.is_dense() && adapter.top_layers != Some(0) && model.precision == Precision::Int8 {
            let remedy = "use bf16 or f32, or train an adapter of another kind";
            return Err(self.error(
                "model.precision",
                "int8 is for frozen weights, and this adapter trains the weights themselves",
                remedy,
            ));
        }
        if method.labels_only && !(is_choice && method.keeps_replies_apart()) {
            let problem = "it needs a choice task whose prompts are masked and whose samples are not joined";
            return Err(self.error("method.labels_only", problem, "remove it"));
        }
        if method.format_weight > 0.0 && !(is_choice && (method.kind == MethodKind::Reinforce || method.labels_only)) {
            let problem = "it needs a choice task whose loss covers only the labels";
            return Err(self.error("method.format_weight", problem, "remove it"));
        }
        if is_ilql && method.too_long == TooLong::Split {
            let remedy = "raise `train.max_length`, or use \"cut\", \"cut_start\" or \"drop\"";
            return Err(self.error(
                "method.too_long",
                "a rated row cannot be split: its rating is for all of it",
                remedy,
            ));
        }
        if method.random_concat_ratio > 0.0 && method.packing == Packing::None {
            let remedy = "set `method.packing` to \"whole\", or remove this key";
            return Err(self.error("method.random_concat_ratio", "only packed samples can be joined", remedy));
        }
        if method.kind == MethodKind::Cem && method.num_elites() < 2 {
            let problem = format!(
                "it leaves {} of {} candidates, and a deviation needs two",
                method.num_elites(),
                method.population
            );
            return Err(self.error("method.elite_ratio", problem, "raise it or `method.population`"));
        }
        if method.tie_break && method.fitness == Fitness::Likelihood {
            return Err(self.error(
                "method.tie_break",
                "a likelihood has no ties to break",
                "remove it, or change `method.fitness`",
            ));
        }
        if method.samples > 1 && temperature == 0.0 && !is_ilql {
            let remedy = "raise the temperature, or set `method.samples = 1` for the paper's greedy recipe";
            return Err(self.error("method.temperature", "greedy samples of one prompt would all be the same", remedy));
        }
        if method.samples == 1 && method.baseline() == Baseline::LeaveOneOut {
            let remedy = "raise `method.samples`, or set the baseline to \"none\"";
            return Err(self.error("method.baseline", "one sample leaves no others to compare it with", remedy));
        }
        Ok(())
    }

    /// The day that chat templates are told.
    pub(crate) fn template_date(&self) -> Option<Date> {
        self.settings.model.template_date.as_ref().and_then(|date| date.parse().ok())
    }
}
