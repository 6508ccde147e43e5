//! What a model made of each row of a split: the metrics, their file, and their comparison with another model's.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::graders::{overlap, thinking};
use super::grading::failure_score;
use super::interval::{RowChange, Scale};
use super::repeats::RowKey;
use super::{Difference, Example, Exposure, GradedReply, Score, Split, Task};
use crate::backend::lm_head::TokenScore;
use crate::config::{Metric, TaskKind};
use crate::data::Table;
use crate::generate::FinishReason;
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;

/// Compares a reply with its target.
type Measure = fn(&str, &str) -> f64;

const OVERLAPS: [(Metric, Measure); 3] = [
    (Metric::ExactMatch, overlap::exact_match),
    (Metric::TokenF1, overlap::token_f1),
    (Metric::RougeL, overlap::rouge_l),
];

#[derive(Clone)]
pub struct EvalResults {
    /// The one that is reported first.
    pub metric: Metric,
    /// That of the `score` of a row.
    graded_by: Metric,
    with_overlaps: bool,
    /// One for each example, as it is saved. A row lacks what was not measured on it.
    rows: Vec<Map<String, Value>>,
    /// For each row, what it shares with the others of the same input.
    clusters: Vec<RowKey>,
    /// What a reply that broke the grader is worth. Its saved `score` is null.
    failure_score: f64,
}

impl EvalResults {
    /// With nothing measured yet.
    pub fn new(task: &Task, examples: &[Example], metric: Metric) -> Self {
        let row = |example: &Example| {
            let logged = example.rating.map(|_| ("target".into(), example.target.clone().into()));
            [("input".into(), example.input.clone().into())].into_iter().chain(logged).collect()
        };
        let is_free = task.is_supervised() && task.settings.kind != TaskKind::Choice;
        let with_overlaps = is_free || OVERLAPS.iter().any(|(overlap, _)| *overlap == metric);
        Self {
            metric,
            graded_by: task.grader_metric(),
            with_overlaps,
            rows: examples.iter().map(row).collect(),
            clusters: examples.iter().map(Example::input_key).collect(),
            failure_score: 0.0,
        }
    }

    /// For replies alone. A metric that they cannot give makes way for the grader's.
    pub fn for_replies(task: &Task, examples: &[Example]) -> Self {
        let metric = Some(task.metric()).filter(|metric| !metric.is_teacher_forced()).unwrap_or(task.grader_metric());
        Self::new(task, examples, metric)
    }

    pub fn failure_score(&self) -> f64 {
        self.failure_score
    }

    /// Takes in a `score` that was seen. Assessments that are compared must have seen the same, or the one with the
    /// better replies would lose less by breaking the grader.
    pub fn lower_failure_score(&mut self, score: f64) {
        self.failure_score = failure_score([self.failure_score, score]);
    }

    pub fn add_reply(&mut self, row: usize, graded: &GradedReply, finish_reason: Option<FinishReason>) {
        self.lower_failure_score(graded.grade.score.unwrap_or_default());
        let row = &mut self.rows[row];
        row.extend(json!(graded).as_object().cloned().unwrap_or_default());
        row.extend(finish_reason.map(|reason| ("finish_reason".into(), json!(reason))));
        if self.with_overlaps && !graded.target.is_empty() {
            // A reply whose thinking never ends has no verdict on its words.
            let text = if graded.grade.remark.as_deref() == Some(thinking::UNCLOSED) { "" } else { &graded.text };
            row.extend(OVERLAPS.map(|(metric, measure)| (metric.name().into(), measure(text, graded.target).into())));
        }
    }

    /// The scores of the tokens of a row's reference answers.
    pub fn add_forced(&mut self, row: usize, scores: &[TokenScore]) {
        let mean = |value: fn(&TokenScore) -> f64| scores.iter().map(value).sum::<f64>() / scores.len() as f64;
        let measured = [
            (Metric::Loss.name(), json!(mean(|scores| (-scores.log_prob).into()))),
            (Metric::TokenAccuracy.name(), json!(mean(|scores| scores.is_argmax.into()))),
            ("tokens", json!(scores.len())),
        ];
        self.rows[row]
            .extend(measured.into_iter().filter(|_| !scores.is_empty()).map(|(key, value)| (key.into(), value)));
    }

    pub fn add_rating(&mut self, row: usize, rating: f64, expected: f64) {
        let measured =
            [("rating", rating), ("expected", expected), (Metric::ValueError.name(), (expected - rating).powi(2))];
        self.rows[row].extend(measured.map(|(key, value)| (key.into(), value.into())));
    }

    fn column(&self, metric: Metric) -> &'static str {
        if metric == self.graded_by { "score" } else { metric.name() }
    }

    /// Each row's value, and its weight in the mean: its tokens, or 1.
    fn values(&self, metric: Metric) -> impl Iterator<Item = Option<(f64, f64)>> {
        self.rows.iter().map(move |row| {
            let weight =
                if matches!(metric, Metric::Loss | Metric::TokenAccuracy) { row.get("tokens")?.as_f64()? } else { 1.0 };
            match row.get(self.column(metric))? {
                Value::Null if metric == self.graded_by => Some((self.failure_score, weight)),
                value => Some((value.as_f64()?, weight)),
            }
        })
    }

    fn mean(&self, metric: Metric) -> Score {
        let values = Vec::from_iter(self.values(metric).flatten());
        Score { score: weighted_mean(&values), n: values.len() }
    }

    pub fn score(&self) -> Score {
        self.mean(self.metric)
    }

    /// Every metric that was measured, or none if there is only the first.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let all = [self.graded_by, Metric::Loss, Metric::TokenAccuracy, Metric::ValueError]
            .into_iter()
            .chain(OVERLAPS.map(|(metric, _)| metric));
        let mut metrics = BTreeMap::from_iter(all.map(|metric| (metric.name().to_owned(), self.mean(metric).score)));
        metrics.insert("perplexity".into(), metrics[Metric::Loss.name()].exp());
        let ends = self.rows.iter().filter(|_| self.with_overlaps).filter_map(|row| row.get("finish_reason"));
        let ends = Vec::from_iter(ends.map(|reason| (f64::from(*reason == json!(FinishReason::Stop)), 1.0)));
        metrics.insert("finished".into(), weighted_mean(&ends));
        metrics.retain(|_, value| value.is_finite());
        if metrics.len() > 1 { metrics } else { BTreeMap::new() }
    }

    /// The replies that reached the limit on their tokens.
    pub fn cut_replies(&self) -> usize {
        self.rows.iter().filter(|row| row.get("finish_reason") == Some(&json!(FinishReason::Length))).count()
    }

    /// The replies that broke the grader.
    pub fn ungraded_replies(&self) -> usize {
        self.rows.iter().filter(|row| row.get("score") == Some(&Value::Null)).count()
    }

    /// How often dispatch chose each expert.
    pub fn dispatch_counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        self.rows
            .iter()
            .filter_map(|row| row.get("expert")?.as_str())
            .for_each(|name| *counts.entry(name).or_default() += 1);
        counts
    }

    pub fn rows(&self) -> &[Map<String, Value>] {
        &self.rows
    }

    /// Each row that both have a value for, with that of `other` and then its own.
    pub fn beside(&self, other: &Self) -> Vec<(usize, [f64; 2])> {
        let pairs = other.values(self.metric).zip(self.values(self.metric)).enumerate();
        pairs.filter_map(|(row, (other, own))| Some((row, [other?.0, own?.0]))).collect()
    }

    /// This less `other`, over the rows that both have a value for.
    pub fn difference_from(&self, other: &Self, exposure: Exposure) -> Difference {
        let (mut changes, mut scores) = (Vec::new(), Vec::new());
        for ((own, other), &cluster) in self.values(self.metric).zip(other.values(self.metric)).zip(&self.clusters) {
            if let (Some((own, weight)), Some((other, _))) = (own, other) {
                changes.push(RowChange { change: own - other, weight, cluster });
                scores.extend([own, other]);
            }
        }
        let scale = if matches!(self.metric, Metric::Accuracy | Metric::ExactMatch) {
            Scale::RightOrWrong
        } else {
            let highest = scores.iter().copied().fold(f64::MIN, f64::max);
            let lowest = scores.iter().copied().fold(f64::MAX, f64::min);
            Scale::Real { range: highest - lowest }
        };
        Difference::paired(&changes, scale, exposure)
    }

    /// Writes JSON lines that `temper eval --predictions` and `--against` read.
    pub fn save(&self, path: &Path) -> Result<()> {
        write_atomically(path, self.rows.iter().map(|row| format!("{}\n", json!(row))).collect::<String>().as_bytes())
    }

    /// The saved assessment of the very examples of `split`.
    pub fn read(path: &Path, task: &Task, split: Split, monitor: &dyn Monitor) -> Result<Self> {
        const REMEDY: &str = "give the outputs of an evaluation on the same rows";
        let rows = Table::read(path, &["input", "score"], monitor)?.rows;
        let rows = task.match_rows(split, &rows, path, REMEDY)?;
        let mut read = Self::new(task, task.examples(split), task.metric());
        read.rows = rows.iter().map(|row| row.fields().clone()).collect();
        read.failure_score = failure_score(read.rows.iter().filter_map(|row| row.get("score")?.as_f64()));
        if read.score().n == 0 {
            return Err(Error::input(
                path.display(),
                format!("it has no number as a `{}`", read.column(read.metric)),
                REMEDY,
            ));
        }
        Ok(read)
    }
}

fn weighted_mean(values: &[(f64, f64)]) -> f64 {
    values.iter().map(|(value, weight)| value * weight).sum::<f64>()
        / values.iter().map(|(_, weight)| weight).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_is_a_mean_over_tokens_and_its_interval_is_over_rows() {
        let assessment = |losses: [f32; 3]| {
            let mut new = EvalResults {
                metric: Metric::Loss,
                graded_by: Metric::TokenF1,
                with_overlaps: false,
                rows: vec![Map::new(); 4],
                clusters: vec![0, 1, 2, 3],
                failure_score: 0.0,
            };
            for (row, loss) in losses.into_iter().enumerate() {
                new.add_forced(row, &vec![TokenScore { log_prob: -loss, is_argmax: row == 0 }; row + 1]);
            }
            new
        };
        let (base, tuned) = (assessment([2.0; 3]), assessment([2.0, 0.5, 1.0]));
        assert_eq!((tuned.score(), tuned.metrics()["token_accuracy"]), (Score { score: 1.0, n: 3 }, 1.0 / 6.0));
        assert_eq!(tuned.metrics()["perplexity"], std::f64::consts::E);
        // The changes 0, -1.5 and -1 weigh 1, 2 and 3, which makes 18/7 rows. Their variance is 5/12, the largest is 1.5, and
        // t at 11/7 degrees of freedom is 5.6477.
        let Difference { mean, low, .. } = tuned.difference_from(&base, Exposure::HeldOut);
        assert!(mean == -1.0 && (low + 6.120).abs() < 1e-3, "{mean} {low}");
    }
}
