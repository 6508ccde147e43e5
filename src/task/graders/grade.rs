//! The result of grading one reply.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::task::example::Example;
use crate::util::error::{Error, Result};

/// A grader's judgement of one reply. Its fields are saved in a run's outputs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grade {
    /// The answer that was extracted from the reply.
    pub answer: Option<String>,
    /// 1 for right, 0 for wrong, or a user's reward. It is `None` if the grader failed on the reply, which then counts
    /// as wrong.
    pub score: Option<f64>,
    /// Why the generated program or the grader failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    /// The number of labels or fields in the reply and the target together, which is the row's weight in an F1 score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<usize>,
    /// What else a user's grader has said of the reply, such as the parts of its reward.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub details: Map<String, Value>,
}

impl Grade {
    pub(super) fn new(answer: Option<String>, score: Option<f64>, remark: Option<String>) -> Self {
        Self { answer, score, remark, items: None, details: Map::new() }
    }

    /// Returns an error if there are grades and none of them has a score.
    ///
    /// The first grade must belong to a reply to `first_example`, which the error names.
    pub fn check_any_scored<'a>(first_example: &Example, mut grades: impl Iterator<Item = &'a Self>) -> Result<()> {
        let Some(first) = grades.next() else { return Ok(()) };
        if first.score.is_some() || grades.any(|grade| grade.score.is_some()) {
            return Ok(());
        }
        let remark = first.remark.as_deref().unwrap_or_default();
        Err(Error::failure(
            &first_example.row.location,
            format!("the grader failed on this reply and on all the others: {remark:?}"),
            "mend the grader; a run then goes on with --resume",
        ))
    }

    /// Scores an extracted answer 1 if `is_correct` accepts it. A wrong or missing answer scores 0.
    pub(super) fn from_answer(answer: Option<String>, is_correct: impl FnOnce(&str) -> bool) -> Self {
        let score = f64::from(answer.as_deref().is_some_and(is_correct));
        Self::new(answer, Some(score), None)
    }

    /// Uses `reward` as the score. A reward that is not finite as an `f32` counts as a failure of the grader.
    pub(super) fn from_reward(reward: f64) -> Self {
        if !(reward as f32).is_finite() {
            return Self::grader_failure(format!("the reward is {reward:e}"));
        }
        Self::new(None, Some(reward), None)
    }

    /// Records that the grader failed on a reply, and why.
    pub(super) fn grader_failure(reason: String) -> Self {
        Self::new(None, None, Some(reason))
    }
}
