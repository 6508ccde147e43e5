//! The end of a run with labels: the last fit of a probe, the calibration, the baseline, and the suspected rows.

use std::sync::Arc;

use super::probe::{PROBE_STEP, fit_probe};
use super::summary::BaselineScore;
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::config::Metric;
use crate::linear::{Calibration, LabelMode};
use crate::pretrained::Pretrained;
use crate::task::{
    Difference, EvalResults, Exposure, HeldOutRow, LabelPrediction, NgramBaseline, RunEvaluators, Score, Split,
    Suspect, Task, find_suspects,
};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// With fewer validation rows than this, a probe keeps the calibration of its own cross-validation.
const MIN_CALIBRATION_ROWS: usize = 200;
/// With more training rows than this, the validation rows add too little to be worth another fit.
const MAX_ROWS_FOR_REFIT: usize = 20_000;

pub struct LabelReview<'a, B: TransformerOps> {
    task: &'a Task<'a>,
    mode: LabelMode,
    model: &'a Pretrained<B>,
    evaluators: &'a RunEvaluators<'a>,
    monitor: &'a dyn Monitor,
    /// The splits that the final model has learned from.
    pub learned_splits: &'static [Split],
    /// The calibration of generated labels.
    pub calibration: Option<Calibration>,
    /// The rows of the user's training file as a probe scores them, if the final model is one.
    probe_rows: Option<Vec<HeldOutRow<'a>>>,
    /// What the final model predicted for the calibration, which a run without test rows is also judged by.
    validation_predictions: Option<Vec<LabelPrediction>>,
}

/// How the tuned model compares with the baseline, and what the two make of the training rows.
pub struct Verdict<'a> {
    pub baseline: BaselineScore,
    pub baseline_results: EvalResults,
    pub over_baseline: Difference,
    pub suspects: Vec<Suspect<'a>>,
}

impl<'a, B: TransformerOps> LabelReview<'a, B> {
    /// Returns `None` for a task without labels, and for a distillation that is not judged by labels.
    pub fn new(
        task: &'a Task<'a>,
        model: &'a Pretrained<B>,
        evaluators: &'a RunEvaluators<'a>,
        monitor: &'a dyn Monitor,
    ) -> Option<Self> {
        let mode = task.label_mode().filter(|_| !task.has_ungradable_rows() && task.metric() != Metric::TeacherKl)?;
        Some(Self {
            task,
            mode,
            model,
            evaluators,
            monitor,
            learned_splits: &[Split::Train],
            calibration: None,
            probe_rows: None,
            validation_predictions: None,
        })
    }

    /// Turns the adapters of the best step into those that are saved. `probe_rows` are what the probe made of its own
    /// rows, unless the run has been resumed since.
    pub fn finalize(
        &mut self,
        best: &mut ActiveAdapters<B>,
        best_step: usize,
        probe_rows: Option<&Vec<HeldOutRow<'a>>>,
    ) -> Result<()> {
        let Self { task, model, monitor, .. } = *self;
        let probe_config =
            best.classification_head.as_ref().filter(|_| best_step == PROBE_STEP).map(|head| &head.config);
        if let Some(config) = probe_config {
            // Test rows still judge the run, so the rows that were held out of the training file can be learned too.
            let is_small = task.examples(Split::Train).len() <= MAX_ROWS_FOR_REFIT;
            if task.has_held_out_validation() && task.final_split() == Split::Test && is_small {
                monitor.note("The probe is fitted again, with the rows that were held out for validation");
                self.learned_splits = &[Split::Train, Split::Validation];
                let probe = fit_probe(task, self.learned_splits, config, model, best, monitor)?;
                best.classification_head = Some(Arc::new(probe.head));
                self.probe_rows = Some(probe.held_out);
                return Ok(());
            }
            self.probe_rows = Some(match probe_rows {
                Some(rows) => rows.clone(),
                None => fit_probe(task, &[Split::Train], config, model, best, monitor)?.held_out,
            });
        }
        self.calibrate(best)
    }

    fn calibrate(&mut self, best: &mut ActiveAdapters<B>) -> Result<()> {
        let rows = self.task.labelled_rows(Split::Validation);
        let Some(prompt_set) = self.evaluators.selection.prompt_set.as_ref().filter(|_| !rows.is_empty()) else {
            return Ok(());
        };
        let predictions = prompt_set.predict_labels(self.model, best, self.monitor)?;
        let logits: Vec<Vec<f32>> = predictions.iter().map(|prediction| prediction.logits.clone()).collect();
        // Calibrating a head changes its predictions.
        self.validation_predictions = best.classification_head.is_none().then_some(predictions);
        if self.probe_rows.is_none() || rows.len() >= MIN_CALIBRATION_ROWS {
            let labels: Vec<Vec<usize>> = rows.iter().map(|row| row.labels.clone()).collect();
            let calibration = Calibration::fit(&logits, &labels, self.mode);
            match &mut best.classification_head {
                Some(head) => Arc::make_mut(head).calibrate(calibration),
                None => self.calibration = Some(calibration),
            }
        }
        if let Some(probe_rows) = &mut self.probe_rows
            && self.task.has_held_out_validation()
        {
            probe_rows.extend(rows.into_iter().zip(logits).map(|(row, logits)| HeldOutRow { row, logits }));
        }
        Ok(())
    }

    /// Evaluates the finalised adapters on the final split, and records the probability of each answer.
    pub fn evaluate(&mut self, best: &ActiveAdapters<B>) -> Result<EvalResults> {
        let Self { task, mode, model, monitor, .. } = *self;
        let evaluator = self.evaluators.final_split();
        let has_head = best.classification_head.is_some();
        // A generated list has no probability of its own.
        let Some(prompt_set) = evaluator.prompt_set.as_ref().filter(|_| has_head || mode == LabelMode::Single) else {
            return evaluator.evaluate(model, best, usize::MAX, monitor);
        };
        let predictions = match self.validation_predictions.take() {
            Some(predictions) if task.final_split() == Split::Validation => predictions,
            _ => prompt_set.predict_labels(model, best, monitor)?,
        };
        let mut results = match has_head {
            true => task.grade_labels(task.final_split(), &predictions, mode, monitor)?,
            false => evaluator.evaluate_with_predictions(model, best, &predictions, monitor)?,
        };
        for (row, LabelPrediction { labels, mut logits }) in predictions.into_iter().enumerate() {
            if let Some(calibration) = self.calibration {
                calibration.apply(&mut logits);
            }
            results.add_probability(row, mode.probability_of(&labels, &logits));
        }
        Ok(results)
    }

    /// Fits the baseline to the rows that the tuned model has learned from, and compares the two.
    pub fn judge(&self, tuned: &EvalResults, exposure: Exposure) -> Result<Verdict<'a>> {
        let Self { task, mode, monitor, .. } = *self;
        let mut baseline = NgramBaseline::fit(task, self.learned_splits, mode, monitor)?;
        let split = task.final_split();
        let mut baseline_results = task.grade_labels(split, &baseline.predict(task, split), mode, monitor)?;

        // The baseline has no loss on tokens, so under such a metric the two are compared by the grader's.
        let mut tuned = tuned.clone();
        tuned.metric = baseline_results.metric;
        tuned.lower_failure_score(baseline_results.failure_score());
        baseline_results.lower_failure_score(tuned.failure_score());

        if self.probe_rows.is_none() && task.has_held_out_validation() {
            let rows = task.labelled_rows(Split::Validation).into_iter().zip(baseline.predict(task, Split::Validation));
            baseline.held_out.extend(rows.map(|(row, prediction)| HeldOutRow { row, logits: prediction.logits }));
        }
        let Score { score, n } = baseline_results.score();
        Ok(Verdict {
            baseline: BaselineScore {
                name: NgramBaseline::NAME.to_owned(),
                metric: tuned.metric.name().to_owned(),
                score,
                n,
            },
            over_baseline: tuned.difference_from(&baseline_results, exposure),
            baseline_results,
            suspects: find_suspects(self.probe_rows.as_ref().unwrap_or(&baseline.held_out), task.labels(), mode),
        })
    }
}
