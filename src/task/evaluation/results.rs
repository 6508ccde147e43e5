//! The results of an evaluation row by row: their metrics, their file, and their comparison with another model's.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::confidence::{Difference, Exposure, RowDifference, ScoreScale};
use super::score::Score;
use crate::backend::lm_head::TokenScore;
use crate::config::{Metric, TaskKind};
use crate::data::read_rows;
use crate::data::thinking::UNCLOSED_REMARK;
use crate::generate::{FinishReason, Reply};
use crate::task::definition::Task;
use crate::task::example::Example;
use crate::task::graders::items::INVALID_REMARK;
use crate::task::graders::text_overlap;
use crate::task::grading::{GradedReply, failure_score};
use crate::task::splits::Split;
use crate::task::splits::dedup::{RowKey, text_key};
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;

/// A metric that compares the text of a reply with its target.
struct TextMetric {
    metric: Metric,
    compute: fn(reply: &str, target: &str) -> f64,
}

const TEXT_METRICS: [TextMetric; 3] = [
    TextMetric { metric: Metric::ExactMatch, compute: text_overlap::exact_match },
    TextMetric { metric: Metric::TokenF1, compute: text_overlap::token_f1 },
    TextMetric { metric: Metric::RougeL, compute: text_overlap::rouge_l },
];

/// The column of the length of a generated reply.
pub const REPLY_TOKENS: &str = "reply_tokens";
/// The column of the difference between the implicit rewards of a pair's two replies.
pub const REWARD_MARGIN: &str = "reward_margin";
/// The column that says whether the model finds a pair's chosen reply likelier than the rejected one.
pub const CHOSEN_LIKELIER: &str = "chosen_likelier";

/// What was measured of one model on each row of a split.
#[derive(Clone)]
pub struct EvalResults {
    /// The main metric, which is reported first.
    pub metric: Metric,
    /// The metric that a row's `score` column holds.
    grader_metric: Metric,
    /// Whether [`TEXT_METRICS`] are computed for each reply.
    has_text_metrics: bool,
    /// One object for each example, as it is saved. It lacks the keys of what was not measured on it.
    rows: Vec<Map<String, Value>>,
    /// The key of each row's input. Rows with the same key are one cluster in a confidence interval.
    clusters: Vec<RowKey>,
    /// What a reply on which the grader failed is worth. Its saved `score` is null.
    failure_score: f64,
}

/// The value of a metric on one row.
#[derive(Clone, Copy)]
struct RowValue {
    value: f64,
    /// The row's weight in the mean: its number of tokens or of items, or 1.
    weight: f64,
}

/// The main metric of two models on one row.
pub struct PairedValue {
    /// The index of the row.
    pub row: usize,
    pub baseline: f64,
    pub value: f64,
    /// The row's weight in the mean, and in that of the baseline.
    weight: f64,
    baseline_weight: f64,
}

impl EvalResults {
    /// Returns results for `examples` in which nothing is measured yet.
    pub fn new(task: &Task, examples: &[Example], metric: Metric) -> Self {
        let has_free_text =
            task.is_supervised() && task.settings.kind != TaskKind::Choice && !task.settings.kind.has_schema();
        Self {
            metric,
            grader_metric: task.grader_metric(),
            has_text_metrics: has_free_text || TEXT_METRICS.iter().any(|text_metric| text_metric.metric == metric),
            rows: examples.iter().map(initial_row).collect(),
            clusters: examples.iter().map(Example::input_key).collect(),
            failure_score: 0.0,
        }
    }

    /// Returns empty results that will get only replies. A teacher-forced metric is replaced with the grader's.
    pub fn for_replies(task: &Task, examples: &[Example]) -> Self {
        let metric = if task.metric().is_teacher_forced() { task.grader_metric() } else { task.metric() };
        Self::new(task, examples, metric)
    }

    /// Reads the results that [`Self::save`] wrote, which must be for the very examples of `split`.
    pub fn read(path: &Path, task: &Task, split: Split, monitor: &dyn Monitor) -> Result<Self> {
        const HELP: &str = "give the outputs of an evaluation on the same rows";
        let file_rows = read_rows(path, &["input", "score"], monitor)?;
        let rows = task.match_rows(split, &file_rows, path, HELP)?;
        let mut results = Self::new(task, task.examples(split), task.metric());
        results.rows = rows.iter().map(|row| row.fields().clone()).collect();
        results.failure_score = failure_score(results.rows.iter().filter_map(|row| row.get("score")?.as_f64()));
        if results.score().n == 0 {
            let problem = format!("it has no number as a `{}`", results.column(results.metric));
            return Err(Error::input(path.display(), problem, HELP));
        }
        Ok(results)
    }

    /// Returns the results in `rows` that [`Self::save`] wrote, with no need of the task that they are of.
    pub fn from_saved_rows(rows: Vec<Map<String, Value>>, metric: Metric) -> Self {
        let has_own_column = rows.iter().any(|row| row.contains_key(metric.name()));
        let input_key =
            |row: &Map<String, Value>| text_key(row.get("input").and_then(Value::as_str).unwrap_or_default());
        Self {
            metric,
            grader_metric: if has_own_column { Metric::Reward } else { metric },
            has_text_metrics: false,
            clusters: rows.iter().map(input_key).collect(),
            failure_score: failure_score(rows.iter().filter_map(|row| row.get("score")?.as_f64())),
            rows,
        }
    }

    /// Records the probability that the model gives to its own answer to the example at index `row`.
    pub fn add_probability(&mut self, row: usize, probability: f64) {
        self.rows[row].insert("probability".into(), json!(probability));
    }

    /// Returns for each row that has a probability that probability, and whether the answer was wholly right.
    pub fn confidences(&self) -> Vec<(f64, bool)> {
        let confidence = |row: &Map<String, Value>| {
            Some((row.get("probability")?.as_f64()?, row.get("text")? == row.get("target")?))
        };
        self.rows.iter().filter_map(confidence).collect()
    }

    /// Writes the rows as JSON lines, which `temper eval --predictions` and `--against` read.
    pub fn save(&self, path: &Path) -> Result<()> {
        let lines: String = self.rows.iter().map(|row| format!("{}\n", json!(row))).collect();
        write_atomically(path, lines.as_bytes())
    }

    /// Returns one JSON object for each example, as it is saved.
    pub fn rows(&self) -> &[Map<String, Value>] {
        &self.rows
    }

    /// Returns what a reply on which the grader failed is worth.
    pub fn failure_score(&self) -> f64 {
        self.failure_score
    }

    /// Lowers what a failed reply is worth to `score`, if that is less.
    ///
    /// Results that are compared must have the same failure score. Otherwise the model with the better replies would
    /// lose less by breaking the grader.
    pub fn lower_failure_score(&mut self, score: f64) {
        self.failure_score = failure_score([self.failure_score, score]);
    }

    /// Records the graded reply to the example at index `row`.
    pub fn add_reply(&mut self, row: usize, reply: &GradedReply, finish_reason: Option<FinishReason>) {
        self.lower_failure_score(reply.grade.score.unwrap_or_default());
        let row = &mut self.rows[row];
        if let Value::Object(fields) = json!(reply) {
            row.extend(fields);
        }
        if let Some(finish_reason) = finish_reason {
            row.insert("finish_reason".into(), json!(finish_reason));
        }
        if self.has_text_metrics && !reply.target.is_empty() {
            // A reply whose thinking never ends has no words that count.
            let text = if reply.grade.remark.as_deref() == Some(UNCLOSED_REMARK) { "" } else { &reply.text };
            for TextMetric { metric, compute } in TEXT_METRICS {
                row.insert(metric.name().into(), json!(compute(text, reply.target)));
            }
        }
    }

    /// Records a reply to a row that has nothing to grade it by.
    pub(super) fn add_ungradable_reply(&mut self, row: usize, reply: &Reply) {
        self.rows[row].insert("text".into(), json!(reply.text));
        self.rows[row].insert("finish_reason".into(), json!(reply.finish_reason));
    }

    pub(super) fn add_number(&mut self, row: usize, column: &str, value: f64) {
        self.rows[row].insert(column.into(), json!(value));
    }

    /// Records the loss and the token accuracy of a row, from the scores of its teacher-forced tokens.
    pub(super) fn add_token_scores(&mut self, row: usize, scores: &[TokenScore]) {
        if scores.is_empty() {
            return;
        }
        let num_tokens = scores.len() as f64;
        let loss = scores.iter().map(|score| f64::from(-score.log_prob)).sum::<f64>() / num_tokens;
        let accuracy = scores.iter().map(|score| f64::from(score.is_argmax)).sum::<f64>() / num_tokens;
        let row = &mut self.rows[row];
        row.insert(Metric::Loss.name().into(), json!(loss));
        row.insert(Metric::TokenAccuracy.name().into(), json!(accuracy));
        row.insert("tokens".into(), json!(scores.len()));
    }

    /// Records a row's logged rating, the model's prediction of it, and their squared error.
    pub(super) fn add_rating(&mut self, row: usize, rating: f64, predicted: f64) {
        let row = &mut self.rows[row];
        row.insert("rating".into(), json!(rating));
        row.insert("expected".into(), json!(predicted));
        row.insert(Metric::ValueError.name().into(), json!((predicted - rating).powi(2)));
    }

    /// Returns the mean of the main metric.
    pub fn score(&self) -> Score {
        self.mean(self.metric)
    }

    /// Returns the mean of every metric that was measured, by name. It is empty if there is only one.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let mut metrics = BTreeMap::new();
        let other_metrics = [
            self.grader_metric,
            Metric::Loss,
            Metric::TokenAccuracy,
            Metric::ValueError,
            Metric::PreferenceAccuracy,
            Metric::TeacherKl,
        ];
        for metric in other_metrics.into_iter().chain(TEXT_METRICS.map(|text_metric| text_metric.metric)) {
            metrics.insert(metric.name().to_owned(), self.mean(metric).score);
        }
        metrics.insert("perplexity".into(), metrics[Metric::Loss.name()].exp());
        for column in [REWARD_MARGIN, CHOSEN_LIKELIER, REPLY_TOKENS] {
            let values: Vec<f64> = self.rows.iter().filter_map(|row| row.get(column)?.as_f64()).collect();
            metrics.insert(column.into(), values.iter().sum::<f64>() / values.len() as f64);
        }
        if self.has_text_metrics {
            let num_replies = self.rows.iter().filter(|row| row.contains_key("finish_reason")).count();
            let num_finished = self.count_rows_with("finish_reason", &json!(FinishReason::Stop));
            metrics.insert("finished".into(), num_finished as f64 / num_replies as f64);
        }
        if self.grader_metric.is_micro_averaged() {
            let num_replies = self.rows.iter().filter(|row| row.contains_key("score")).count() as f64;
            let num_invalid = self.count_rows_with("remark", &json!(INVALID_REMARK)) as f64;
            metrics.insert("all_right".into(), self.count_rows_with("score", &json!(1.0)) as f64 / num_replies);
            metrics.insert("valid".into(), 1.0 - num_invalid / num_replies);
        }
        // The mean of a metric that no row has is NaN.
        metrics.retain(|_, value| value.is_finite());
        if metrics.len() > 1 { metrics } else { BTreeMap::new() }
    }

    /// Returns the number of replies that reached the limit on new tokens.
    pub fn cut_replies(&self) -> usize {
        self.count_rows_with("finish_reason", &json!(FinishReason::Length))
    }

    /// Returns the number of replies on which the grader failed.
    pub fn ungraded_replies(&self) -> usize {
        self.count_rows_with("score", &Value::Null)
    }

    /// Returns how many rows dispatch routed to each adapter, by its name.
    pub fn dispatch_counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for row in &self.rows {
            if let Some(Value::String(name)) = row.get("expert") {
                *counts.entry(name.as_str()).or_default() += 1;
            }
        }
        counts
    }

    /// Returns the share of rows that have the same reply here and in `other`, or `None` if no row has one in both.
    pub fn agreement_with(&self, other: &Self) -> Option<f64> {
        let replies =
            self.rows.iter().zip(&other.rows).filter_map(|(row, other)| row.get("text").zip(other.get("text")));
        let are_equal: Vec<bool> = replies.map(|(reply, other_reply)| reply == other_reply).collect();
        let num_equal = are_equal.iter().filter(|&&is_equal| is_equal).count();
        (!are_equal.is_empty()).then(|| num_equal as f64 / are_equal.len() as f64)
    }

    /// Returns the main metric here and in `baseline`, for each row on which both have a value.
    pub fn paired_values(&self, baseline: &Self) -> Vec<PairedValue> {
        let mut pairs = Vec::new();
        for (row, (fields, baseline_fields)) in self.rows.iter().zip(&baseline.rows).enumerate() {
            if let Some(RowValue { value, weight }) = self.row_value(fields, self.metric)
                && let Some(baseline) = baseline.row_value(baseline_fields, self.metric)
            {
                pairs.push(PairedValue {
                    row,
                    baseline: baseline.value,
                    value,
                    weight,
                    baseline_weight: baseline.weight,
                });
            }
        }
        pairs
    }

    /// Returns the main metric here minus that in `baseline`, over the rows on which both have a value.
    pub fn difference_from(&self, baseline: &Self, exposure: Exposure) -> Difference {
        let pairs = self.paired_values(baseline);
        if self.metric.is_micro_averaged() {
            return self.difference_of_ratios(&pairs, exposure);
        }
        let scale = if matches!(self.metric, Metric::Accuracy | Metric::ExactMatch) {
            ScoreScale::Binary
        } else {
            let values = || pairs.iter().flat_map(|pair| [pair.value, pair.baseline]);
            ScoreScale::Continuous { range: values().fold(f64::MIN, f64::max) - values().fold(f64::MAX, f64::min) }
        };
        let row_difference = |pair: &PairedValue| RowDifference {
            difference: pair.value - pair.baseline,
            weight: pair.weight,
            cluster: self.clusters[pair.row],
        };
        Difference::paired(&pairs.iter().map(row_difference).collect::<Vec<_>>(), scale, exposure)
    }

    /// Returns the difference between two weighted means whose weights differ, as those of two F1 scores do.
    ///
    /// By the delta method, each row counts with its first-order influence on either mean.
    fn difference_of_ratios(&self, pairs: &[PairedValue], exposure: Exposure) -> Difference {
        let influences = |values: Vec<RowValue>| -> Vec<f64> {
            let mean = weighted_mean(&values);
            let mean_weight = values.iter().map(|row| row.weight).sum::<f64>() / values.len() as f64;
            let influence = |row: &RowValue| row.weight * (row.value - mean) / mean_weight.max(f64::MIN_POSITIVE);
            values.iter().map(|row| mean + influence(row)).collect()
        };
        let own = influences(pairs.iter().map(|pair| RowValue { value: pair.value, weight: pair.weight }).collect());
        let of_baseline = influences(
            pairs.iter().map(|pair| RowValue { value: pair.baseline, weight: pair.baseline_weight }).collect(),
        );
        let mut rows = Vec::new();
        for (index, pair) in pairs.iter().enumerate() {
            let difference = own[index] - of_baseline[index];
            rows.push(RowDifference { difference, weight: 1.0, cluster: self.clusters[pair.row] });
        }
        let Difference { mean, low, high } = Difference::paired(&rows, ScoreScale::Continuous { range: 1.0 }, exposure);
        Difference { mean, low: low.max(-1.0), high: high.min(1.0) }
    }

    /// Returns the key under which a row holds `metric`.
    fn column(&self, metric: Metric) -> &'static str {
        if metric == self.grader_metric { "score" } else { metric.name() }
    }

    /// Returns `None` if `metric` was not measured on the row.
    fn row_value(&self, row: &Map<String, Value>, metric: Metric) -> Option<RowValue> {
        let weight = match metric {
            Metric::Loss | Metric::TokenAccuracy => row.get("tokens")?.as_f64()?,
            Metric::MicroF1 | Metric::FieldF1 => row.get("items").map_or(Some(1.0), Value::as_f64)?,
            _ => 1.0,
        };
        let value = match row.get(self.column(metric))? {
            Value::Null if metric == self.grader_metric => self.failure_score,
            value => value.as_f64()?,
        };
        Some(RowValue { value, weight })
    }

    /// Returns the weighted mean of `metric` over the rows that have it, which is NaN if there are none.
    fn mean(&self, metric: Metric) -> Score {
        let values: Vec<RowValue> = self.rows.iter().filter_map(|row| self.row_value(row, metric)).collect();
        Score { score: weighted_mean(&values), n: values.len() }
    }

    fn count_rows_with(&self, key: &str, value: &Value) -> usize {
        self.rows.iter().filter(|row| row.get(key) == Some(value)).count()
    }
}

/// If no row has any weight, as where no row has a label and none is predicted, all count alike.
fn weighted_mean(values: &[RowValue]) -> f64 {
    let total_weight: f64 = values.iter().map(|row| row.weight).sum();
    if total_weight == 0.0 {
        return values.iter().map(|row| row.value).sum::<f64>() / values.len() as f64;
    }
    values.iter().map(|row| row.value * row.weight).sum::<f64>() / total_weight
}

/// Returns what is saved of an example even if nothing is measured on it: its input, and its reply if that is rated.
fn initial_row(example: &Example) -> Map<String, Value> {
    let mut row = Map::new();
    row.insert("input".into(), json!(example.input));
    if example.rating.is_some() {
        row.insert("target".into(), json!(example.target));
    }
    row
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns four rows, of which the first three have 1, 2 and 3 tokens with these losses.
    fn results_with_losses(losses: [f32; 3]) -> EvalResults {
        let mut results = EvalResults {
            metric: Metric::Loss,
            grader_metric: Metric::TokenF1,
            has_text_metrics: false,
            rows: vec![Map::new(); 4],
            clusters: vec![0, 1, 2, 3],
            failure_score: 0.0,
        };
        for (row, loss) in losses.into_iter().enumerate() {
            results.add_token_scores(row, &vec![TokenScore { log_prob: -loss, is_argmax: row == 0 }; row + 1]);
        }
        results
    }

    #[test]
    fn the_loss_is_a_mean_over_tokens_and_its_interval_is_over_rows() {
        let base = results_with_losses([2.0; 3]);
        let tuned = results_with_losses([2.0, 0.5, 1.0]);
        assert_eq!(tuned.score(), Score { score: 1.0, n: 3 });
        assert_eq!(tuned.metrics()["token_accuracy"], 1.0 / 6.0);
        assert_eq!(tuned.metrics()["perplexity"], std::f64::consts::E);
        // The differences 0, -1.5 and -1 weigh 1, 2 and 3, which makes 18/7 effective rows. Their variance is 5/12, the
        // largest is 1.5, and t at 11/7 degrees of freedom is 5.6477.
        let Difference { mean, low, .. } = tuned.difference_from(&base, Exposure::HeldOut);
        assert!(mean == -1.0 && (low + 6.120).abs() < 1e-3, "{mean} {low}");
    }
}
