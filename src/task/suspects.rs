//! Finds the training rows that are most likely mislabelled.
//!
//! A model that has not seen a row gives its labels a probability. The rows with the lowest are the suspects, which is
//! the self-confidence score of confident learning (Northcutt et al., 2021).

use serde::Serialize;

use super::labelled::LabelledRow;
use crate::adapter::classification_head::reply_with_labels;
use crate::linear::LabelMode;

/// One row in this many is listed.
const ROWS_PER_SUSPECT: usize = 10;

/// A row with the logits of a model that has not learned from it.
#[derive(Clone)]
pub struct HeldOutRow<'a> {
    pub row: LabelledRow<'a>,
    pub logits: Vec<f32>,
}

/// A line of a run's `outputs/suspects.jsonl`.
#[derive(Serialize)]
pub struct Suspect<'a> {
    /// The row's file and line.
    pub location: String,
    pub input: &'a str,
    pub target: &'a str,
    /// What the model would answer.
    pub suggested: String,
    /// The probability that the model gives to the target.
    pub probability: f64,
}

/// Returns the tenth of the `rows` whose labels are least likely, the least likely first.
pub fn find_suspects<'a>(rows: &[HeldOutRow<'a>], labels: &[String], mode: LabelMode) -> Vec<Suspect<'a>> {
    let mut ranked: Vec<(f64, &HeldOutRow)> =
        rows.iter().map(|held_out| (mode.probability_of(&held_out.row.labels, &held_out.logits), held_out)).collect();
    ranked.sort_by(|(left, _), (right, _)| left.total_cmp(right));
    ranked.truncate(rows.len().div_ceil(ROWS_PER_SUSPECT));

    let mut suspects = Vec::new();
    for (probability, HeldOutRow { row, logits }) in ranked {
        // The folder is left out, so that the file is the same wherever the data lie.
        let location = row.example.row.location.to_string();
        suspects.push(Suspect {
            location: location.rsplit(std::path::MAIN_SEPARATOR).next().unwrap_or_default().to_owned(),
            input: &row.example.input,
            target: &row.example.target,
            suggested: reply_with_labels(labels, &mode.decide(logits), mode),
            probability,
        });
    }
    suspects
}
