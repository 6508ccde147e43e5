//! Graded replies, and their mean.

use serde::{Deserialize, Serialize};

use super::graders::Verdict;
use crate::monitor::Monitor;

/// A reply with its verdict, as saved in a run's outputs.
#[derive(Debug, Clone, Serialize)]
pub struct Graded<'a> {
    pub input: &'a str,
    pub target: &'a str,
    /// The one that dispatch chose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert: Option<String>,
    pub text: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// A mean over rows.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// A share from 0 to 1, a mean reward, or a loss.
    pub score: f64,
    /// The number of rows, less any on which the grader failed.
    pub n: usize,
}

impl Score {
    pub(crate) fn of<'a>(graded: impl IntoIterator<Item = &'a Graded<'a>>) -> Self {
        let scores: Vec<f64> = graded.into_iter().filter_map(|row| row.verdict.score).collect();
        Self { score: scores.iter().sum::<f64>() / scores.len() as f64, n: scores.len() }
    }
}

/// Says so if the grader failed on any of the rows.
pub fn warn_of_failures(graded: &[Graded], monitor: &dyn Monitor) {
    let mut failed = graded.iter().filter(|row| row.verdict.score.is_none());
    if let Some(first) = failed.next() {
        let (count, remark) = (1 + failed.count(), first.verdict.remark.as_deref().unwrap_or_default());
        monitor.warning(&format!(
            "the grader failed on {count} of {} replies, which are left out; the first time: {remark:?}",
            graded.len()
        ));
    }
}
