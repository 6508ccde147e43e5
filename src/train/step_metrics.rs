//! What a step reports to the loop, and summaries of many numbers for its line of `metrics.jsonl`.

use serde_json::{Value, json};

use super::rollout_log::SavedGroup;

/// What a task reports of a step.
#[derive(Default)]
pub struct StepMetrics {
    /// An object for `metrics.jsonl`, which leaves out the entries that are null.
    pub metrics: Value,
    /// A few words for the progress bar.
    pub status: String,
    /// Set if the rewards did not vary. It says what happened, and what to try.
    pub flat_reward_advice: Option<String>,
    /// Some of the groups of replies that the step has sampled.
    pub saved_groups: Vec<SavedGroup>,
    /// Two lines that the console shows if the step is validated.
    pub best_and_worst_replies: Option<String>,
}

/// Returns whether a line of `metrics.jsonl` is that of a validation. Only those name a split.
pub fn is_validation(line: &Value) -> bool {
    line.get("split").is_some()
}

/// Returns the lines of `metrics.jsonl` that belong to training steps.
pub fn step_lines(metrics: &[Value]) -> Vec<&Value> {
    metrics.iter().filter(|line| !is_validation(line)).collect()
}

/// Returns `None` if there are no values.
pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// Returns the mean, the standard deviation, the minimum and the maximum, or null if there are no values.
pub fn distribution<T: Into<f64>>(values: impl IntoIterator<Item = T>) -> Value {
    let values: Vec<f64> = values.into_iter().map(T::into).collect();
    let Some(mean) = mean(&values) else { return Value::Null };
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64;
    json!({
        "mean": mean,
        "std": variance.sqrt(),
        "min": values.iter().copied().reduce(f64::min),
        "max": values.iter().copied().reduce(f64::max),
    })
}
