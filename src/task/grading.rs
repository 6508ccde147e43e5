//! Grades batches of replies, in parallel over threads and ranks.

use rayon::prelude::*;
use serde::Serialize;

use super::definition::Task;
use super::example::Example;
use super::graders::Grade;
use crate::distributed::world;
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

/// How many replies each thread grades between two reports of progress.
const REPLIES_PER_THREAD: usize = 32;

/// A reply with its grade, as it is saved in a run's outputs.
#[derive(Debug, Clone, Serialize)]
pub struct GradedReply<'a> {
    pub input: &'a str,
    pub target: &'a str,
    /// The name of the adapter that dispatch routed the input to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert: Option<String>,
    pub text: String,
    #[serde(flatten)]
    pub grade: Grade,
}

/// Returns the score of a reply on which the grader failed: 0, which is wrong, or the lowest of `scores` if that is
/// less.
pub fn failure_score(scores: impl IntoIterator<Item = f64>) -> f64 {
    scores.into_iter().fold(0.0, f64::min)
}

/// Replaces each `None`, which is a failure of the grader, with 0 or with the lowest score if that is less.
///
/// The scores should be those of replies that are compared with each other.
pub fn scores_with_failures(scores: &[Option<f64>]) -> Vec<f64> {
    let failure_score = failure_score(scores.iter().flatten().copied());
    scores.iter().map(|score| score.unwrap_or(failure_score)).collect()
}

impl<'a> Task<'a> {
    /// Grades the text of each reply against its example, on this rank alone.
    pub fn grade_local(&self, replies: &[(&Example, &str)], monitor: &dyn Monitor) -> Result<Vec<Grade>> {
        let grade_one = |&(example, text): &(&Example, &str)| {
            check_stop(monitor)?;
            self.grader.grade(example, text, monitor)
        };
        let chunk_size = if self.grader.is_serial() { 1 } else { REPLIES_PER_THREAD * rayon::current_num_threads() };
        let mut grades = Vec::new();
        for chunk in replies.chunks(chunk_size) {
            monitor.progress(Stage::Grade, grades.len() as u64, replies.len() as u64);
            grades.extend(chunk.par_iter().with_max_len(1).map(grade_one).collect::<Result<Vec<_>>>()?);
        }
        monitor.progress(Stage::Grade, grades.len() as u64, replies.len() as u64);
        Ok(grades)
    }

    /// Grades the text of each reply against its example. The ranks share the work, and each gets all the grades.
    ///
    /// It is an error if the grader fails on all the replies.
    pub fn grade(&self, replies: &[(&'a Example, &str)], monitor: &dyn Monitor) -> Result<Vec<GradedReply<'a>>> {
        let grades = world().map_sharded(replies, |shard| self.grade_local(shard, monitor))?;
        if let Some((first_example, _)) = replies.first() {
            Grade::check_any_scored(first_example, grades.iter())?;
        }
        let graded = replies.iter().zip(grades).map(|(&(example, text), grade)| GradedReply {
            input: &example.input,
            target: &example.target,
            expert: None,
            text: text.to_owned(),
            grade,
        });
        Ok(graded.collect())
    }

    /// Grades the replies as [`Self::grade`] does, and warns if the grader failed on some of them.
    pub fn grade_and_warn<'b>(
        &self,
        replies: impl Iterator<Item = (&'a Example, &'b str)>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<GradedReply<'a>>> {
        let graded = self.grade(&replies.collect::<Vec<_>>(), monitor)?;
        let failures: Vec<&Grade> =
            graded.iter().map(|reply| &reply.grade).filter(|grade| grade.score.is_none()).collect();
        if let Some(first) = failures.first() {
            monitor.warning(&format!(
                "the grader failed on {} of {} replies, which count as wrong; the first time: {:?}",
                failures.len(),
                graded.len(),
                first.remark.as_deref().unwrap_or_default()
            ));
        }
        Ok(graded)
    }
}
