//! How a run ended, and the file that says so.

use crate::config::Metric;
use crate::error::Result;
use crate::files::{read_versioned, write_versioned};
use crate::task::{Difference, Score, Split};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

pub const SUMMARY: &str = "summary.json";

const VERSION: u64 = 1;

/// How a run ended: the untouched model against the best adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// What the scores measure. Higher is better, except for `loss`, `value_error` and the `error` of column physics.
    pub metric: String,
    /// The test split, or validation if there is none. Validation also picked the adapter, so it flatters.
    pub split: Split,
    /// Without the adapter.
    pub base: Score,
    /// With it.
    pub tuned: Score,
    /// Tuned minus base.
    pub difference: Difference,
    /// Every metric of the base model by name, if more than one was measured.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_metrics: BTreeMap<String, f64>,
    /// The same with the adapter.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tuned_metrics: BTreeMap<String, f64>,
    /// The step that scored best on validation. 0 is the untouched model.
    pub best_step: usize,
    /// The steps taken.
    pub steps: usize,
    /// The time taken, added up over resumptions.
    pub seconds: f64,
}

impl Summary {
    /// Whether less is better.
    pub(crate) fn is_error(&self) -> bool {
        Metric::is_error(&self.metric)
    }

    /// What should temper the reading of its figures.
    pub(crate) fn caveats(&self) -> Vec<&'static str> {
        let Difference { low, high, .. } = self.difference;
        let all = [
            (low <= 0.0 && high >= 0.0, "The interval includes 0, so these rows do not prove a gain."),
            (if self.is_error() { low > 0.0 } else { high < 0.0 }, "The tuned model is worse on these rows."),
            (
                self.split != Split::Test,
                "These rows also picked the step, which flatters it. Test data would give a fair figure.",
            ),
        ];
        all.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat)).collect()
    }

    /// `None` if the run has not finished.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        const REMEDY: &str = "delete it, and `temper train --resume` will write it again";
        let path = folder.join(SUMMARY);
        path.exists().then(|| read_versioned(&path, VERSION, REMEDY)).transpose()
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        write_versioned(path, VERSION, self)
    }
}
