//! Replies put to the task's grader, and the mean of its verdicts.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::graders::Verdict;
use super::{Example, Task};
use crate::distributed::world;
use crate::error::Result;
use crate::monitor::{Monitor, Stage, check_stop};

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

impl<'a> Task<'a> {
    /// A verdict on each of this rank's own replies.
    pub fn verdicts(&self, replies: &[(&Example, &str)], monitor: &dyn Monitor) -> Result<Vec<Verdict>> {
        let grade = |&(example, text): &(&Example, &str)| {
            check_stop(monitor).and_then(|()| self.grader.grade(example, text, monitor))
        };
        let mut verdicts = Vec::new();
        for chunk in replies.chunks(if self.grader.is_serial() { 1 } else { 32 * rayon::current_num_threads() }) {
            monitor.progress(Stage::Grade, verdicts.len() as u64, replies.len() as u64);
            verdicts.extend(chunk.par_iter().with_max_len(1).map(grade).collect::<Result<Vec<_>>>()?);
        }
        monitor.progress(Stage::Grade, verdicts.len() as u64, replies.len() as u64);
        Ok(verdicts)
    }

    /// A verdict on each reply. The ranks share them out. It is an error if the grader fails on all of them.
    pub fn grade(&self, replies: &[(&'a Example, &str)], monitor: &dyn Monitor) -> Result<Vec<Graded<'a>>> {
        let verdicts = world().share(replies, |own| self.verdicts(own, monitor))?;
        let graded = Vec::from_iter(replies.iter().zip(verdicts).map(|(&(example, text), verdict)| Graded {
            input: &example.input,
            target: &example.target,
            expert: None,
            text: text.to_owned(),
            verdict,
        }));
        let verdicts = graded.iter().map(|row| &row.verdict);
        replies
            .first()
            .into_iter()
            .try_for_each(|(example, _)| Verdict::check_some(example, verdicts.clone()))
            .map(|()| graded)
    }

    /// Grades the replies, and warns if the grader failed on some.
    pub fn evaluate<'b>(
        &self,
        replies: impl Iterator<Item = (&'a Example, &'b str)>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Graded<'a>>> {
        let graded = self.grade(&replies.collect::<Vec<_>>(), monitor)?;
        warn_of_failures(&graded, monitor);
        Ok(graded)
    }
}

/// Says so if the grader failed on any of the rows.
fn warn_of_failures(graded: &[Graded], monitor: &dyn Monitor) {
    let mut failed = graded.iter().filter(|row| row.verdict.score.is_none());
    if let Some(first) = failed.next() {
        let (count, remark) = (1 + failed.count(), first.verdict.remark.as_deref().unwrap_or_default());
        monitor.warning(&format!(
            "the grader failed on {count} of {} replies, which are left out; the first time: {remark:?}",
            graded.len()
        ));
    }
}
