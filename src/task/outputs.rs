//! Graded replies: their mean, their file, and their comparison with others.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::graders::Verdict;
use super::{Difference, Example, Task};
use crate::data::Table;
use crate::error::{Error, Result};
use crate::files::write_atomically;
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
    /// An accuracy from 0 to 1, or a mean reward.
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

/// Writes JSON lines that `temper eval --predictions` and `--against` read.
pub fn save_outputs(path: &Path, graded: &[Graded]) -> Result<()> {
    let lines: String = graded.iter().map(|row| format!("{}\n", serde_json::json!(row))).collect();
    write_atomically(path, lines.as_bytes())
}

/// The scores in a file of outputs for these very examples.
pub fn read_scores(path: &Path, examples: &[Example]) -> Result<Vec<Option<f64>>> {
    const REMEDY: &str = "give the outputs of an evaluation on the same rows";
    let rows = Table::read(path)?.rows;
    if rows.len() != examples.len() {
        return Err(Error::input(
            path.display(),
            format!("it has {} rows, and not {}", rows.len(), examples.len()),
            REMEDY,
        ));
    }
    let scores = rows.iter().zip(examples).map(|(row, example)| match row.get("score") {
        Some(score) if (score.is_number() || score.is_null()) && row.text("input")? == example.input => {
            Ok(score.as_f64())
        }
        _ => Err(Error::input(
            &row.place,
            format!("it has no number as the `score` of the input of {}", example.row.place),
            REMEDY,
        )),
    });
    scores.collect()
}

/// `graded` less `others`, over the rows that both have a score for.
pub fn compare(task: &Task, graded: &[Graded], others: impl IntoIterator<Item = Option<f64>>) -> Difference {
    let differences = graded.iter().zip(others).filter_map(|(row, other)| Some(row.verdict.score? - other?));
    Difference::paired(differences, task.gives_rewards())
}
