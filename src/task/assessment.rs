//! What a model made of each row of a split: the metrics, their file, and their comparison with another model's.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::graders::overlap;
use super::{Difference, Example, Graded, Score, Task};
use crate::backend::head::Scores;
use crate::config::{Metric, TaskKind};
use crate::data::Table;
use crate::error::{Error, Result};
use crate::files::write_atomically;
use crate::generate::FinishReason;
use crate::monitor::Monitor;

/// Compares a reply with its target.
type Measure = fn(&str, &str) -> f64;

const OVERLAPS: [(Metric, Measure); 3] = [
    (Metric::ExactMatch, overlap::exact_match),
    (Metric::TokenF1, overlap::token_f1),
    (Metric::RougeL, overlap::rouge_l),
];

#[derive(Clone)]
pub struct Assessment {
    /// The one that is reported first.
    pub metric: Metric,
    /// That of the `score` of a row.
    graded_by: Metric,
    with_overlaps: bool,
    /// One for each example, as it is saved. A row lacks what was not measured on it.
    rows: Vec<Map<String, Value>>,
}

impl Assessment {
    /// With nothing measured yet.
    pub fn new(task: &Task, examples: &[Example], metric: Metric) -> Self {
        let row = |example: &Example| {
            let logged = example.rating.map(|_| ("target".into(), example.target.clone().into()));
            [("input".into(), example.input.clone().into())].into_iter().chain(logged).collect()
        };
        let is_free = task.is_supervised() && task.settings.kind != TaskKind::Choice;
        let with_overlaps = is_free || OVERLAPS.iter().any(|(overlap, _)| *overlap == metric);
        Self { metric, graded_by: task.graded_by(), with_overlaps, rows: examples.iter().map(row).collect() }
    }

    /// Of replies alone, in the examples' order. A metric that they cannot give makes way for the grader's.
    pub fn of_replies(task: &Task, examples: &[Example], graded: &[Graded]) -> Self {
        let metric = Some(task.metric()).filter(|metric| !metric.is_teacher_forced()).unwrap_or(task.graded_by());
        let mut assessment = Self::new(task, examples, metric);
        graded.iter().enumerate().for_each(|(row, graded)| assessment.add_reply(row, graded, None));
        assessment
    }

    pub fn add_reply(&mut self, row: usize, graded: &Graded, finish_reason: Option<FinishReason>) {
        let row = &mut self.rows[row];
        row.extend(json!(graded).as_object().cloned().unwrap_or_default());
        row.extend(finish_reason.map(|reason| ("finish_reason".into(), json!(reason))));
        if self.with_overlaps && !graded.target.is_empty() {
            row.extend(
                OVERLAPS.map(|(metric, measure)| (metric.name().into(), measure(&graded.text, graded.target).into())),
            );
        }
    }

    /// The scores of the tokens of a row's reference answers.
    pub fn add_forced(&mut self, row: usize, scores: &[Scores]) {
        let mean = |value: fn(&Scores) -> f64| scores.iter().map(value).sum::<f64>() / scores.len() as f64;
        let measured = [
            (Metric::Loss.name(), json!(mean(|scores| (-scores.log_prob).into()))),
            (Metric::TokenAccuracy.name(), json!(mean(|scores| scores.is_likeliest.into()))),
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
            Some((row.get(self.column(metric))?.as_f64()?, weight))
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

    /// How often dispatch chose each expert.
    pub fn experts(&self) -> BTreeMap<&str, usize> {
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
    pub fn against(&self, other: &Self) -> Difference {
        let pairs = self.values(self.metric).zip(other.values(self.metric)).filter_map(|(own, other)| own.zip(other));
        let changes = Vec::from_iter(pairs.map(|((own, weight), (other, _))| (own - other, weight)));
        if matches!(self.metric, Metric::Accuracy | Metric::ExactMatch) {
            return Difference::paired(changes.iter().map(|(change, _)| *change), false);
        }
        // Rows are what was sampled, so each counts once, by how far it pulls the weighted mean.
        let (mean, usual) =
            (weighted_mean(&changes), changes.iter().map(|(_, weight)| weight).sum::<f64>() / changes.len() as f64);
        Difference::paired(changes.iter().map(|(change, weight)| mean + (change - mean) * weight / usual), true)
    }

    /// Writes JSON lines that `temper eval --predictions` and `--against` read.
    pub fn save(&self, path: &Path) -> Result<()> {
        write_atomically(path, self.rows.iter().map(|row| format!("{}\n", json!(row))).collect::<String>().as_bytes())
    }

    /// The saved assessment of these very examples.
    pub fn read(path: &Path, task: &Task, examples: &[Example], monitor: &dyn Monitor) -> Result<Self> {
        const REMEDY: &str = "give the outputs of an evaluation on the same rows";
        let rows = Table::read(path, &["input", "score"], monitor)?.rows;
        if rows.len() != examples.len() {
            return Err(Error::input(
                path.display(),
                format!("it has {} rows, and not {}", rows.len(), examples.len()),
                REMEDY,
            ));
        }
        if let Some((row, example)) =
            rows.iter().zip(examples).find(|(row, example)| row.text("input").ok().as_ref() != Some(&example.input))
        {
            return Err(Error::input(
                &row.place,
                format!("it does not have the input of {}", example.row.place),
                REMEDY,
            ));
        }
        let read =
            Self { rows: rows.iter().map(|row| row.fields().clone()).collect(), ..Self::new(task, &[], task.metric()) };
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
            let mut new = Assessment {
                metric: Metric::Loss,
                graded_by: Metric::TokenF1,
                with_overlaps: false,
                rows: vec![Map::new(); 4],
            };
            for (row, loss) in losses.into_iter().enumerate() {
                new.add_forced(
                    row,
                    &vec![Scores { log_prob: -loss, is_likeliest: row == 0, divergence: 0.0, entropy: 0.0 }; row + 1],
                );
            }
            new
        };
        let (base, tuned) = (assessment([2.0; 3]), assessment([2.0, 0.5, 1.0]));
        assert_eq!((tuned.score(), tuned.metrics()["token_accuracy"]), (Score { score: 1.0, n: 3 }, 1.0 / 6.0));
        assert_eq!(tuned.metrics()["perplexity"], std::f64::consts::E);
        // The rows pull by 0.5, -0.5 and 0, so the margin is 4.303 × 0.5 / √3.
        let Difference { mean, low, .. } = tuned.against(&base);
        assert!(mean == -1.0 && (low + 2.242).abs() < 1e-3, "{mean} {low}");
    }
}
