//! The range of values that each key may have.
//!
//! A key is checked before any key whose default follows from it, so that an error names what the user wrote.

use jiff::civil::Date;

use super::file::ConfigFile;
use super::settings::{
    AdapterSettings, FORMAT_VERSION, MethodKind, MethodSettings, ModelSettings, Settings, TaskSettings, TrainSettings,
};
use crate::adapter::AdapterKind;
use crate::data::template_variables;
use crate::util::error::Result;

/// The largest magnitude of a weight, a rate or a bound. Products of such numbers stay finite in f32.
const MAX_MAGNITUDE: f64 = 1e6;

/// Returns an error at the first key whose value is out of range.
pub fn check(settings: &Settings, file: &ConfigFile) -> Result<()> {
    let is_known_version = settings.format_version.is_none_or(|version| version == FORMAT_VERSION);
    file.check_range("format_version", is_known_version, "1")?;
    check_model(&settings.model, file)?;
    check_task(&settings.task, file)?;
    check_adapter(&settings.adapter, settings.method.kind, file)?;
    check_search(&settings.method, file)?;
    check_reinforce(&settings.method, file)?;
    check_supervised(&settings.method, file)?;
    check_ilql(&settings.method, file)?;
    check_train(&settings.train, file)
}

fn check_model(model: &ModelSettings, file: &ConfigFile) -> Result<()> {
    file.check_range("model.source", !model.source.is_empty(), "a folder or a Hugging Face name")?;
    if let Some(date) = &model.template_date {
        file.check_range("model.template_date", date.parse::<Date>().is_ok(), "a date like \"2026-01-31\"")?;
    }
    if let Some(variables) = &model.template_variables {
        const KEY: &str = "model.template_variables";
        if let Some(problem) = template_variables::find_problem(variables) {
            return Err(file.error(KEY, problem, "write it as in { enable_thinking = false }"));
        }
        // TOML's dates have no counterpart in a template, and arrive as a table with this key.
        let has_date = serde_json::json!(variables).to_string().contains("$__toml_private_datetime");
        file.check_range(KEY, !has_date, "a table whose dates are in quotes")?;
    }
    file.check_range("model.kv_cache_gb", model.kv_cache_gb.is_none_or(is_positive), "above 0")
}

fn check_task(task: &TaskSettings, file: &ConfigFile) -> Result<()> {
    if let Some(prompt) = &task.prompt {
        file.check_range("task.prompt", prompt.contains('{'), "text with {input} in it, or a column's name in braces")?;
    }
    file.check_range("task.max_new_tokens", task.max_new_tokens != Some(0), "at least 1")?;
    if let Some(stop) = &task.stop {
        file.check_range("task.stop", !stop.iter().any(String::is_empty), "a list without an empty string")?;
    }
    file.check_range("task.shots", task.shots != Some(0), "at least 1")?;
    if let Some(ids) = task.ids {
        for [first, last] in [ids.train, ids.validation, ids.test].into_iter().flatten() {
            file.check_range("task.ids", first <= last, "[first, last] for each split")?;
        }
    }
    if let Some(seconds) = task.timeout {
        let is_valid = seconds > 0.0 && is_moderate(seconds);
        file.check_range("task.timeout", is_valid, "seconds, above 0 and at most a million")?;
    }
    file.check_range("task.memory_mb", task.memory_mb != Some(0), "at least 1")
}

fn check_adapter(adapter: &AdapterSettings, method: MethodKind, file: &ConfigFile) -> Result<()> {
    if let Some(layers) = &adapter.layers {
        file.check_range("adapter.layers", !layers.is_empty(), "a list of at least one layer")?;
    }
    file.check_range(
        "adapter.top_layers",
        adapter.top_layers != Some(0) || (method == MethodKind::Ilql && adapter.kind == AdapterKind::Full),
        "at least 1; 0 trains only the heads of ilql, and goes with `adapter.kind = \"full\"`",
    )?;
    file.check_range("adapter.init_mean", adapter.init_mean.abs() <= 20.0, "between -20 and 20")?;
    file.check_range("adapter.init_std", (0.0..=20.0).contains(&adapter.init_std), "between 0 and 20")?;
    file.check_range("adapter.rank", (1..=4096).contains(&adapter.rank), "between 1 and 4096")?;
    let is_valid_alpha = is_positive(adapter.alpha) && is_moderate(adapter.alpha);
    file.check_range("adapter.alpha", is_valid_alpha, "above 0 and at most a million")?;
    check_fraction_below_one("adapter.dropout", adapter.dropout, file)?;
    for &weight in adapter.weights.as_deref().unwrap_or_default() {
        file.check_range("adapter.weights", is_moderate(weight), "numbers within a million of 0")?;
    }
    file.check_range("adapter.threshold", adapter.threshold.is_none_or(is_positive), "above 0")?;
    file.check_range("adapter.score_tokens", adapter.score_tokens > 0, "at least 1")
}

fn check_search(method: &MethodSettings, file: &ConfigFile) -> Result<()> {
    file.check_range("method.population", (2..=1 << 16).contains(&method.population), "between 2 and 65536")?;
    if method.kind == MethodKind::Es {
        file.check_range("method.population", method.population.is_multiple_of(2), "even, since ES draws pairs")?;
    }
    let [low, high] = method.bounds;
    let are_valid_bounds = (low as f32) < high as f32 && is_moderate(low) && is_moderate(high);
    file.check_range("method.bounds", are_valid_bounds, "[low, high], within a million of 0")?;
    check_fraction_below_one("method.moving_average", method.moving_average, file)?;
    check_fraction_above_zero("method.elite_ratio", method.elite_ratio, file)?;
    check_non_negative("method.min_deviation", method.min_deviation, file)?;
    file.check_range("method.sigma", (1e-9..=MAX_MAGNITUDE).contains(&method.sigma), "between 1e-9 and a million")
}

fn check_reinforce(method: &MethodSettings, file: &ConfigFile) -> Result<()> {
    file.check_range("method.samples", method.samples > 0, "at least 1")?;
    let temperature = method.temperature();
    let is_valid_temperature = temperature == 0.0 || (0.01..=100.0).contains(&temperature);
    file.check_range("method.temperature", is_valid_temperature, "0, or between 0.01 and 100")?;
    file.check_range("method.reward_clip", method.reward_clip.is_none_or(is_positive), "above 0")?;
    file.check_range("method.kl", is_zero_or_positive(method.kl), "0 or more")?;
    file.check_range("method.updates", (1..=100).contains(&method.updates), "between 1 and 100")?;
    check_fraction_above_zero("method.clip_low", method.clip_low, file)?;
    file.check_range("method.clip_high", is_positive(method.clip_high), "above 0")?;
    file.check_range("method.redraws", method.redraws <= 100, "at most 100")?;
    check_non_negative("method.format_weight", method.format_weight, file)?;
    file.check_range("method.entropy", method.entropy.is_none_or(is_zero_or_positive), "0 or more")
}

fn check_supervised(method: &MethodSettings, file: &ConfigFile) -> Result<()> {
    let is_probability = (0.0..=1.0).contains(&method.random_concat_ratio);
    file.check_range("method.random_concat_ratio", is_probability, "between 0 and 1")?;
    check_non_negative("method.balance", method.balance, file)
}

fn check_ilql(method: &MethodSettings, file: &ConfigFile) -> Result<()> {
    file.check_range("method.tau", method.tau > 0.0 && method.tau < 1.0, "above 0 and below 1")?;
    file.check_range("method.gamma", (0.0..=1.0).contains(&method.gamma), "between 0 and 1")?;
    check_non_negative("method.cql_scale", method.cql_scale, file)?;
    check_non_negative("method.awac_scale", method.awac_scale, file)?;
    check_non_negative("method.awac_beta", method.awac_beta, file)?;
    check_fraction_above_zero("method.alpha", method.alpha, file)?;
    file.check_range("method.sync_every", method.sync_every > 0, "at least 1")?;
    if let Some(size) = method.head_size {
        file.check_range("method.head_size", (1..=1 << 16).contains(&size), "between 1 and 65536")?;
    }
    check_non_negative("method.head_learning_rate", method.head_learning_rate, file)?;
    file.check_range("method.beta", method.beta.is_none_or(is_moderate), "a number within a million of 0")
}

fn check_train(train: &TrainSettings, file: &ConfigFile) -> Result<()> {
    file.check_range("train.ep_size", train.ep_size > 0, "at least 1")?;
    if let Some(epochs) = train.epochs {
        file.check_range("train.epochs", epochs > 0.0 && is_moderate(epochs), "above 0 and at most a million")?;
    }
    check_non_negative("train.weight_decay", train.weight_decay, file)?;
    for beta in train.betas {
        file.check_range("train.betas", (0.0..1.0).contains(&beta), "two numbers of at least 0 and below 1")?;
    }
    file.check_range("train.patience", train.patience != Some(0), "at least 1")?;
    file.check_range("train.batch_size", train.batch_size > 0, "at least 1")?;
    check_non_negative("train.learning_rate", train.learning_rate, file)?;
    let is_valid_norm = is_zero_or_positive(train.max_grad_norm);
    file.check_range("train.max_grad_norm", is_valid_norm, "above 0, or 0 for no clipping")?;
    file.check_range("train.max_length", train.max_length > 1, "at least 2")?;
    file.check_range("train.micro_batch_tokens", train.micro_batch_tokens != Some(0), "at least 1")?;
    file.check_range("train.loss_chunk_tokens", train.loss_chunk_tokens != Some(0), "at least 1")
}

fn check_non_negative(key: &str, value: f64, file: &ConfigFile) -> Result<()> {
    file.check_range(key, (0.0..=MAX_MAGNITUDE).contains(&value), "between 0 and a million")
}

fn check_fraction_below_one(key: &str, value: f64, file: &ConfigFile) -> Result<()> {
    file.check_range(key, (0.0..1.0).contains(&value), "at least 0 and below 1")
}

fn check_fraction_above_zero(key: &str, value: f64, file: &ConfigFile) -> Result<()> {
    file.check_range(key, value > 0.0 && value <= 1.0, "above 0 and at most 1")
}

/// Returns whether `value` is finite, and still above 0 once it is rounded to f32.
fn is_positive(value: f64) -> bool {
    value.is_finite() && value as f32 > 0.0
}

fn is_zero_or_positive(value: f64) -> bool {
    value == 0.0 || is_positive(value)
}

fn is_moderate(value: f64) -> bool {
    value.abs() <= MAX_MAGNITUDE
}
