//! The result of a finished run, which `summary.json` holds.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::config::{Metric, RUN_SUMMARY};
use crate::task::{Difference, RepeatedRows, Score, Split};
use crate::util::error::Result;
use crate::util::files::{read_versioned, write_versioned};

const FORMAT_VERSION: u64 = 1;

/// How a run ended: the model that it started from against the best adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// What the scores measure. Higher is better, except for `loss`, `value_error` and the `error` of column physics.
    pub metric: String,
    /// The rows that the scores are measured on: the test split; without one, validation; and without that, the
    /// training rows, which prove nothing.
    pub split: Split,
    /// The score before the run: that of the untouched model, or of the adapter that the run continued.
    pub base: Score,
    /// The score with the adapter of the best step.
    pub tuned: Score,
    /// The tuned score minus the base score, with its paired 95% interval. On validation rows the interval is widened,
    /// because those rows also picked the best step.
    pub difference: Difference,
    /// In a task with labels, the score of a linear model on n-grams that learned from the same rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<BaselineScore>,
    /// The tuned score minus the baseline's, with its paired 95% interval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub over_baseline: Option<Difference>,
    /// In column physics, the errors of the network and of each of its baselines.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forecasts: Vec<ForecastScore>,
    /// Every metric of the base model by name, if more than one was measured.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_metrics: BTreeMap<String, f64>,
    /// Every metric of the tuned model by name, if more than one was measured.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tuned_metrics: BTreeMap<String, f64>,
    /// The number of rows in each split. A run of column physics, or of an earlier release, has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<RowCounts>,
    /// The step that scored best on validation. 0 is the model that the run started from.
    pub best_step: usize,
    /// The number of steps that were taken.
    pub steps: usize,
    /// The wall-clock time of the run, added up over all its resumptions.
    pub seconds: f64,
    /// What else a reader of the scores should know.
    #[serde(flatten)]
    pub diagnostics: Diagnostics,
}

/// The number of rows in each split of a run, without those that were left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RowCounts {
    /// The rows that were trained on.
    pub train: usize,
    /// The rows that picked the best step.
    pub validation: usize,
    /// The rows that were kept for the final score.
    pub test: usize,
}

/// The score of the simple model that a run with labels is compared with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BaselineScore {
    /// Which model it is.
    pub name: String,
    /// What the score measures. It is the run's metric, unless that is measured on tokens.
    pub metric: String,
    /// The score.
    pub score: f64,
    /// The number of rows.
    pub n: usize,
}

/// One error of one forecast of column physics.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ForecastScore {
    /// Which forecast it is: `network`, `linear`, `persistence`, `time_mean` or `network_off`.
    pub forecast: String,
    /// What the score measures: `s_error` in K, or `q_error` in g/kg.
    pub metric: String,
    /// The mean absolute error.
    pub score: f64,
    /// The ends of its 95% block-bootstrap interval, unless there are too few windows for one.
    pub interval: Option<[f64; 2]>,
}

/// What a reader of the scores in a [`Summary`] should know. In `summary.json` these fields stand beside the summary's.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Diagnostics {
    /// Whether `base` is the adapter of `adapter.start`.
    pub base_is_start_adapter: bool,
    /// Whether the training rows picked the best step, because there are no validation rows.
    pub picked_on_train: bool,
    /// The repeated rows that were left out of their split.
    pub repeated_rows: RepeatedRows,
    /// The replies that reached `task.max_new_tokens`. They are graded as they are.
    pub cut_replies: ReplyCounts,
    /// The replies on which the grader failed. They count as wrong.
    pub ungraded_replies: ReplyCounts,
    /// Where replies keep to labels or to a schema, the share of rows on which the tuned model gives the same reply and
    /// stops when it is decoded without that constraint, as an export is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unconstrained_agreement: Option<f64>,
    /// The expected calibration error of the tuned model's answers to the test rows, in ten bins of equal width.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration_error: Option<f64>,
    /// What has gone wrong with the reward, such as replies that have collapsed into one text, with the likely remedy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reward_problems: Vec<String>,
    /// If a run of column physics has kept the weights of step 0, a sentence that says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub untrained: Option<String>,
}

/// A number of replies of each of the two models in a [`Summary`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplyCounts {
    /// The count for the model that the run started from.
    pub base: usize,
    /// The count for the tuned model.
    pub tuned: usize,
}

impl Summary {
    /// Returns whether a lower score is the better one.
    pub(crate) fn lower_is_better(&self) -> bool {
        Metric::lower_is_better(&self.metric)
    }

    /// Returns one word for the model that the tuned model is compared with.
    pub(crate) fn base_name(&self) -> &'static str {
        if self.diagnostics.base_is_start_adapter { "start" } else { "base" }
    }

    /// Returns the sentences that open the result, since they call its scores into question.
    pub(crate) fn alerts(&self) -> Vec<String> {
        let Diagnostics { untrained, reward_problems, .. } = self.diagnostics.clone();
        untrained.into_iter().chain(self.baseline_warning()).chain(reward_problems).collect()
    }

    /// Returns whether the run has kept the base model. In column physics, step 0 is not the base.
    pub(crate) fn keeps_base(&self) -> bool {
        self.best_step == 0 && self.diagnostics.untrained.is_none()
    }

    /// Returns a sentence if the baseline has beaten the tuned model on held-out rows.
    fn baseline_warning(&self) -> Option<String> {
        let Difference { mean, high, .. } =
            self.over_baseline.filter(|over| over.mean < 0.0 && self.split != Split::Train)?;
        let doubt = if high < 0.0 { "" } else { ", though these rows do not prove that" };
        Some(format!("The baseline wins: a linear model on n-grams beats the tuned model by {:.3}{doubt}.", -mean))
    }

    /// Returns sentences on how to read the scores, for the terminal and the report.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let diagnostics = &self.diagnostics;
        let mut remarks: Vec<String> = Vec::new();
        if diagnostics.base_is_start_adapter {
            remarks.push("The start is the adapter that this run continued, used as it was trained.".into());
        }
        if let Some(caveat) = self.why_no_gain_is_proven() {
            remarks.push(caveat.into());
        }
        if self.best_step > 0 && self.split == Split::Validation {
            remarks.push("These rows also picked the step, and the interval is widened for that.".into());
        }
        remarks.extend(diagnostics.repeated_rows.describe());

        let mut remark_on_replies = |what: &str, counts: ReplyCounts| {
            if counts != ReplyCounts::default() {
                remarks.push(format!("Replies {what}: {} {}, tuned {}.", self.base_name(), counts.base, counts.tuned));
            }
        };
        remark_on_replies("cut at `task.max_new_tokens`", diagnostics.cut_replies);
        remark_on_replies("that broke the grader, and count as wrong", diagnostics.ungraded_replies);

        if let Some(agreement) = diagnostics.unconstrained_agreement {
            let percent = 100.0 * agreement;
            remarks.push(format!(
                "Decoded freely, as an export is, it gives the same answer on {percent:.1}% of the rows."
            ));
        }
        remarks
    }

    /// Returns whether the interval of the change lies wholly on the better side of 0.
    pub(super) fn proves_gain(&self) -> bool {
        if self.lower_is_better() { self.difference.high < 0.0 } else { self.difference.low > 0.0 }
    }

    /// Returns why the scores prove no gain. It is `None` if they prove one, or if the run kept step 0 and so claims
    /// none.
    fn why_no_gain_is_proven(&self) -> Option<&'static str> {
        if self.split == Split::Train {
            return Some("These rows were trained on, so they prove no gain. Give `task.test` others.");
        }
        if self.best_step == 0 {
            return None;
        }
        let Difference { low, high, .. } = self.difference;
        let is_worse = if self.lower_is_better() { low > 0.0 } else { high < 0.0 };
        if is_worse {
            Some("The tuned model is worse on these rows.")
        } else if low <= 0.0 && high >= 0.0 {
            Some("The interval includes 0, so these rows do not prove a gain.")
        } else {
            None
        }
    }

    /// Reads the summary of the run in `folder`. Returns `None` if the run has not finished.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(RUN_SUMMARY);
        if !path.exists() {
            return Ok(None);
        }
        let help = "delete it, and `temper train --resume` will write it again";
        Ok(Some(read_versioned(&path, FORMAT_VERSION, help)?))
    }

    /// Writes the summary to the file at `path`.
    pub(super) fn save(&self, path: &Path) -> Result<()> {
        write_versioned(path, FORMAT_VERSION, self)
    }
}
