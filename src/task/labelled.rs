//! The rows of a `choice` or a `multi_label` task as indices of labels, and the labels that a model predicts for them.

use super::definition::Task;
use super::evaluation::EvalResults;
use super::example::Example;
use super::formats::label_lists::parse_labels;
use super::formats::labels::LabelIndex;
use super::splits::Split;
use crate::adapter::classification_head::reply_with_labels;
use crate::config::TaskKind;
use crate::generate::{FinishReason, LabelScores};
use crate::linear::LabelMode;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The most bytes of text in a sample. Their n-grams take about thirty times as much.
const MAX_SAMPLE_BYTES: usize = 32 << 20;

/// The logit of a label that a generated list has. Any other gets its negative, and calibration does the rest.
const LISTED_LOGIT: f32 = 3.0;

#[derive(Clone)]
pub struct LabelledRow<'a> {
    pub example: &'a Example,
    /// The indices of its labels, in ascending order.
    pub labels: Vec<usize>,
}

/// A model's answer to one input.
pub struct LabelPrediction {
    /// The indices of the labels that it names.
    pub labels: Vec<usize>,
    /// The logit of every label.
    pub logits: Vec<f32>,
}

impl LabelPrediction {
    pub fn from_logits(logits: Vec<f32>, mode: LabelMode) -> Self {
        Self { labels: mode.decide(&logits), logits }
    }

    pub fn from_scores(LabelScores { log_probs, greedy }: LabelScores) -> Self {
        Self { labels: vec![greedy], logits: log_probs }
    }

    /// Reads a generated list. All that it tells of a label is whether it is listed.
    pub fn from_list(reply: &str, labels: &[String]) -> Self {
        let listed = parse_labels(reply);
        let logit_of = |label| if listed.contains(label) { LISTED_LOGIT } else { -LISTED_LOGIT };
        Self::from_logits(labels.iter().map(logit_of).collect(), LabelMode::Multi)
    }
}

impl Task<'_> {
    pub fn labels(&self) -> &[String] {
        self.settings.labels.as_deref().unwrap_or_default()
    }

    /// Returns how many labels a row has, or `None` for a task without labels.
    pub fn label_mode(&self) -> Option<LabelMode> {
        match self.settings.kind {
            TaskKind::Choice => Some(LabelMode::Single),
            TaskKind::MultiLabel => Some(LabelMode::Multi),
            _ => None,
        }
    }

    /// Returns every row of a split with its labels.
    pub fn labelled_rows(&self, split: Split) -> Vec<LabelledRow<'_>> {
        let index = LabelIndex::new(self.labels());
        let labels_of =
            |example| index.indices_in(example, self.settings.kind).expect("loading has checked the labels");
        self.examples(split).iter().map(|example| LabelledRow { example, labels: labels_of(example) }).collect()
    }

    /// Returns the rows of `splits` in order, or a sample if they are more than `max_rows` or have too much text.
    ///
    /// A sample is spread evenly over the rows, and has at least the first few of every label.
    pub fn labelled_sample(&self, splits: &[Split], max_rows: usize) -> Vec<LabelledRow<'_>> {
        const MIN_ROWS_PER_LABEL: usize = 10;
        let rows: Vec<LabelledRow> = splits.iter().flat_map(|&split| self.labelled_rows(split)).collect();
        let num_bytes: usize = rows.iter().map(|row| row.example.input.len()).sum();
        let share = (max_rows as f64 / rows.len() as f64).min(MAX_SAMPLE_BYTES as f64 / num_bytes as f64);
        if share >= 1.0 {
            return rows;
        }
        let mut counts = vec![0; self.labels().len()];
        let mut sample = Vec::new();
        let mut credit = 0.0;
        for row in rows {
            credit += share;
            if credit >= 1.0 || row.labels.iter().any(|&label| counts[label] < MIN_ROWS_PER_LABEL) {
                credit -= 1.0;
                for &label in &row.labels {
                    counts[label] += 1;
                }
                sample.push(row);
            }
        }
        sample
    }

    /// Grades a prediction for each row of `split`, as if its labels had been generated.
    pub fn grade_labels(
        &self,
        split: Split,
        predictions: &[LabelPrediction],
        mode: LabelMode,
        monitor: &dyn Monitor,
    ) -> Result<EvalResults> {
        let examples = self.examples(split);
        let texts: Vec<String> =
            predictions.iter().map(|prediction| reply_with_labels(self.labels(), &prediction.labels, mode)).collect();
        let graded = self.grade_and_warn(examples.iter().zip(texts.iter().map(String::as_str)), monitor)?;
        let mut results = EvalResults::for_replies(self, examples);
        for (row, reply) in graded.iter().enumerate() {
            results.add_reply(row, reply, Some(FinishReason::Stop));
        }
        Ok(results)
    }
}
