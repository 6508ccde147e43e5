//! How a run ended, and the file that says so.

use crate::config::{Metric, RUN_SUMMARY};
use crate::task::{Difference, RepeatedRows, Score, Split};
use crate::util::error::Result;
use crate::util::files::{read_versioned, write_versioned};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

const VERSION: u64 = 1;

/// How a run ended: the model that it started from against the best adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// What the scores measure. Higher is better, except for `loss`, `value_error` and the `error` of column physics.
    pub metric: String,
    /// The test split; without one, validation; and without that, the training rows, which prove nothing.
    pub split: Split,
    /// Before the run: the untouched model, or the adapter that the run continued.
    pub base: Score,
    /// With the run's adapter.
    pub tuned: Score,
    /// Tuned minus base. On validation rows its interval allows for their having picked the step.
    pub difference: Difference,
    /// Every metric of the base model by name, if more than one was measured.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_metrics: BTreeMap<String, f64>,
    /// The same with the adapter.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tuned_metrics: BTreeMap<String, f64>,
    /// The step that scored best on validation. 0 is the model that the run started from.
    pub best_step: usize,
    /// The steps taken.
    pub steps: usize,
    /// The time taken, added up over resumptions.
    pub seconds: f64,
    /// What else bears on the figures.
    #[serde(flatten)]
    pub diagnostics: Diagnostics,
}

/// What bears on the figures of a [`Summary`]. In `summary.json` these fields stand beside its own.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Diagnostics {
    /// Whether `base` is the adapter of `adapter.start`.
    pub base_is_start_adapter: bool,
    /// Whether the training rows picked the best step, for want of validation rows.
    pub picked_on_train: bool,
    /// Rows that were left out of their split.
    pub repeated_rows: RepeatedRows,
    /// Replies that reached the limit on their tokens. They are graded as they are.
    pub cut_replies: ReplyCounts,
    /// Replies that broke the grader. They count as wrong.
    pub ungraded_replies: ReplyCounts,
    /// In a `choice` task, the share of rows on which the tuned model gives the same label and stops when it is decoded
    /// without the constraint, as an export is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unconstrained_agreement: Option<f64>,
}

/// A number of replies of each of the two models in a [`Summary`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplyCounts {
    /// Of the model that the run started from.
    pub base: usize,
    /// Of the tuned model.
    pub tuned: usize,
}

impl Summary {
    /// Whether less is better.
    pub(crate) fn lower_is_better(&self) -> bool {
        Metric::lower_is_better(&self.metric)
    }

    /// What the tuned model is compared with, in one word.
    pub(crate) fn base_name(&self) -> &'static str {
        if self.diagnostics.base_is_start_adapter { "start" } else { "base" }
    }

    /// Sentences on how to read its figures.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let Diagnostics { repeated_rows, cut_replies, ungraded_replies, unconstrained_agreement, .. } =
            self.diagnostics;
        let Difference { low, high, .. } = self.difference;
        let is_worse = if self.lower_is_better() { low > 0.0 } else { high < 0.0 };
        let (has_moved, base) = (self.best_step > 0, self.base_name());
        let mut remarks = Vec::new();
        if self.diagnostics.base_is_start_adapter {
            remarks.push("The start is the adapter that this run continued, used as it was trained.".to_owned());
        }
        match self.split {
            Split::Train => {
                remarks.push("These rows were trained on, so they prove no gain. Give `task.test` others.".into())
            }
            _ if !has_moved => {}
            _ if is_worse => remarks.push("The tuned model is worse on these rows.".into()),
            _ if low <= 0.0 && high >= 0.0 => {
                remarks.push("The interval includes 0, so these rows do not prove a gain.".into());
            }
            _ => {}
        }
        if has_moved && self.split == Split::Validation {
            remarks.push("These rows also picked the step, and the interval is widened for that.".into());
        }
        remarks.extend(repeated_rows.describe());
        for (counts, what) in [
            (cut_replies, "cut at `task.max_new_tokens`"),
            (ungraded_replies, "that broke the grader, and count as wrong"),
        ] {
            if counts != ReplyCounts::default() {
                remarks.push(format!("Replies {what}: {base} {}, tuned {}.", counts.base, counts.tuned));
            }
        }
        if let Some(share) = unconstrained_agreement {
            let percent = 100.0 * share;
            remarks.push(format!(
                "Decoded freely, as an export is, it gives the same label on {percent:.1}% of the rows."
            ));
        }
        remarks
    }

    /// `None` if the run has not finished.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        const REMEDY: &str = "delete it, and `temper train --resume` will write it again";
        let path = folder.join(RUN_SUMMARY);
        path.exists().then(|| read_versioned(&path, VERSION, REMEDY)).transpose()
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        write_versioned(path, VERSION, self)
    }
}
