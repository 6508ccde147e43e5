//! A model's score on one split of a task.

use std::collections::BTreeMap;

use serde::Serialize;

use super::evaluator::{Evaluator, PromptOrigin};
use crate::adapter::Adapter;
use crate::config::Config;
use crate::task::{DecodingOverrides, EvalResults, Score, Split};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// A model's score on one split.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// What the score measures. Higher is better, except for `loss` and `value_error`.
    pub metric: String,
    /// A share from 0 to 1, a mean reward, or a loss.
    pub score: f64,
    /// The number of rows.
    pub n: usize,
    /// Every metric by name, if more than one was measured.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
    /// Whether the rows are ones that the adapter was trained on, so that the score says nothing of other rows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_training_rows: bool,
    /// The number of rows of the split that were left out, because they repeat rows that were trained on or that belong
    /// to the test.
    #[serde(skip_serializing_if = "is_zero")]
    pub repeated_rows: usize,
    /// The number of replies that reached the limit on their tokens. They are graded as they are.
    #[serde(skip_serializing_if = "is_zero")]
    pub cut_replies: usize,
    /// The number of replies on which the grader failed. They count as wrong.
    #[serde(skip_serializing_if = "is_zero")]
    pub ungraded_replies: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Evaluation {
    /// Summarises the per-row `results` that `evaluator` returned.
    pub(crate) fn from_results(results: &EvalResults, evaluator: &Evaluator) -> Self {
        let Score { score, n } = results.score();
        let repeated_rows = evaluator.task.repeated_rows();
        Self {
            metric: results.metric.name().to_owned(),
            score,
            n,
            metrics: results.metrics(),
            on_training_rows: evaluator.split == Split::Train,
            repeated_rows: match evaluator.split {
                Split::Train => repeated_rows.train,
                Split::Validation => repeated_rows.validation,
                Split::Test => repeated_rows.test,
            },
            cut_replies: results.cut_replies(),
            ungraded_replies: results.ungraded_replies(),
        }
    }
}

/// Evaluates the model on one split of the task in `config`, as the end of a run does.
///
/// An adapter is used as it was trained: its system turn, prompt and labels take the place of the config's. Rows that
/// its run trained on are left out.
pub fn evaluate(config: &Config, adapter: Option<&Adapter>, split: Split, monitor: &dyn Monitor) -> Result<Evaluation> {
    let evaluator = Evaluator::new(config, adapter.as_slice(), Some(split), PromptOrigin::Adapter, monitor)?;
    let results = evaluator.evaluate_model(adapter, &[DecodingOverrides::default()])?;
    Ok(Evaluation::from_results(&results[0], &evaluator))
}
