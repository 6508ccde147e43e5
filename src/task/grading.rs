//! Replies put to the task's grader, and the mean of its verdicts.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::graders::Grade;
use super::{Example, Task};
use crate::distributed::world;
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

/// A reply with its verdict, as saved in a run's outputs.
#[derive(Debug, Clone, Serialize)]
pub struct GradedReply<'a> {
    pub input: &'a str,
    pub target: &'a str,
    /// The one that dispatch chose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert: Option<String>,
    pub text: String,
    #[serde(flatten)]
    pub grade: Grade,
}

/// A mean over rows.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// A share from 0 to 1, a mean reward, or a loss.
    pub score: f64,
    /// The number of rows.
    pub n: usize,
}

/// What a reply on which the grader failed is worth: 0, which is wrong, or the lowest of `scores` if that is less.
pub(super) fn failure_score(scores: impl IntoIterator<Item = f64>) -> f64 {
    scores.into_iter().fold(0.0, f64::min)
}

/// The scores of replies that are compared with each other, where `None` is a failure of the grader.
pub fn scores_with_failures(scores: &[Option<f64>]) -> Vec<f64> {
    let failure = failure_score(scores.iter().flatten().copied());
    scores.iter().map(|score| score.unwrap_or(failure)).collect()
}

impl<'a> Task<'a> {
    /// A verdict on each of this rank's own replies.
    pub fn grade_local(&self, replies: &[(&Example, &str)], monitor: &dyn Monitor) -> Result<Vec<Grade>> {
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
    pub fn grade(&self, replies: &[(&'a Example, &str)], monitor: &dyn Monitor) -> Result<Vec<GradedReply<'a>>> {
        let verdicts = world().map_sharded(replies, |own| self.grade_local(own, monitor))?;
        let graded = Vec::from_iter(replies.iter().zip(verdicts).map(|(&(example, text), verdict)| GradedReply {
            input: &example.input,
            target: &example.target,
            expert: None,
            text: text.to_owned(),
            grade: verdict,
        }));
        let verdicts = graded.iter().map(|row| &row.grade);
        replies
            .first()
            .into_iter()
            .try_for_each(|(example, _)| Grade::check_any_scored(example, verdicts.clone()))
            .map(|()| graded)
    }

    /// Grades the replies, and warns if the grader failed on some.
    pub fn grade_and_warn<'b>(
        &self,
        replies: impl Iterator<Item = (&'a Example, &'b str)>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<GradedReply<'a>>> {
        let graded = self.grade(&replies.collect::<Vec<_>>(), monitor)?;
        warn_of_failures(&graded, monitor);
        Ok(graded)
    }
}

/// Says so if the grader failed on any of the rows.
fn warn_of_failures(graded: &[GradedReply], monitor: &dyn Monitor) {
    let mut failed = graded.iter().filter(|row| row.grade.score.is_none());
    if let Some(first) = failed.next() {
        let (count, remark) = (1 + failed.count(), first.grade.remark.as_deref().unwrap_or_default());
        monitor.warning(&format!(
            "the grader failed on {count} of {} replies, which count as wrong; the first time: {remark:?}",
            graded.len()
        ));
    }
}
