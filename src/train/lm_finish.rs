//! The end of a language model's run: the final test, the saved adapter, the summary and the report.

use serde_json::json;

use super::changes;
use super::checkpoint::CheckpointHeader;
use super::label_report::{ItemReport, confidence_section, suspects_section};
use super::label_review::{LabelReview, Verdict};
use super::lm_identity::LmIdentity;
use super::lm_task::{LmTraining, save_outputs};
use super::reward_problems::reward_problems;
use super::run_dir::OUTPUTS_DIR;
use super::step_metrics::step_lines;
use super::summary::{Diagnostics, ReplyCounts, RowCounts, Summary};
use super::train_loop::TrainLoop;
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::config::Settings;
use crate::distributed::{is_main_process, world};
use crate::linear::expected_calibration_error;
use crate::task::{Difference, EvalResults, Split};
use crate::util::error::Result;
use crate::util::files::write_atomically;

/// The training rows that may be mislabelled, in the run's `outputs` folder.
const SUSPECTS_FILE: &str = "suspects.jsonl";

impl<B: TransformerOps> LmTraining<'_, B> {
    pub(super) fn finish_run(&self, run: &TrainLoop<LmIdentity>) -> Result<Summary> {
        let header = &run.checkpoint.header;
        let split = self.task.final_split();
        let initial_evaluator = self.initial_evaluators().final_split();
        let mut base = initial_evaluator.evaluate(&self.model, &self.activate_initial()?, usize::MAX, self.monitor)?;
        base.lower_failure_score(header.failure_score);

        let mut review = LabelReview::new(self.task, &self.model, &self.evaluators, self.monitor);
        let mut tuned = base.clone();
        let mut difference = Difference::default();
        let mut unconstrained_agreement = None;
        if header.best_step() == 0 {
            self.warn_of_no_gain(header);
        } else {
            let evaluator = self.evaluators.final_split();
            let mut best = self.adapter.activate(&self.adapter.upload(&run.checkpoint.best));
            tuned = match &mut review {
                Some(review) => {
                    review.finalize(&mut best, header.best_step(), self.probe_rows.as_ref())?;
                    self.save_finalized(run, &best, review)?;
                    review.evaluate(&best)?
                }
                None => evaluator.evaluate(&self.model, &best, usize::MAX, self.monitor)?,
            };
            tuned.lower_failure_score(base.failure_score());
            base.lower_failure_score(tuned.failure_score());
            difference = tuned.difference_from(&base, header.exposure(split));
            unconstrained_agreement = evaluator.unconstrained_agreement(&self.model, &best, &tuned, self.monitor)?;
        }

        // A distillation does not read the labels of its training rows, so no baseline may learn from them.
        let review = review.filter(|_| !self.task.is_distillation());
        let verdict = review.map(|review| review.judge(&tuned, header.exposure(split))).transpose()?;
        if let Some(Verdict { baseline_results, suspects, .. }) = &verdict {
            save_outputs(&run.run_dir, baseline_results, split, "baseline")?;
            let lines: String = suspects.iter().map(|suspect| format!("{}\n", json!(suspect))).collect();
            run.run_dir
                .write(format!("{OUTPUTS_DIR}/{SUSPECTS_FILE}"), |path| write_atomically(path, lines.as_bytes()))?;
        }
        // Validation rows have set the calibration, and so cannot judge it.
        let confidences = if split == Split::Test { tuned.confidences() } else { Vec::new() };
        let mut summary = Summary {
            metric: self.task.metric().name().to_owned(),
            split,
            base: save_outputs(&run.run_dir, &base, split, "base")?,
            tuned: save_outputs(&run.run_dir, &tuned, split, "tuned")?,
            difference,
            baseline: verdict.as_ref().map(|verdict| verdict.baseline.clone()),
            over_baseline: verdict.as_ref().map(|verdict| verdict.over_baseline),
            forecasts: Vec::new(),
            base_metrics: base.metrics(),
            tuned_metrics: tuned.metrics(),
            rows: Some(RowCounts {
                train: self.task.examples(Split::Train).len(),
                validation: self.task.examples(Split::Validation).len(),
                test: self.task.examples(Split::Test).len(),
            }),
            best_step: header.best_step(),
            steps: header.step,
            seconds: run.seconds(),
            diagnostics: Diagnostics {
                base_is_start_adapter: self.start.is_some(),
                picked_on_train: self.task.selection_split() == Split::Train,
                repeated_rows: self.task.repeated_rows(),
                cut_replies: ReplyCounts { base: base.cut_replies(), tuned: tuned.cut_replies() },
                ungraded_replies: ReplyCounts { base: base.ungraded_replies(), tuned: tuned.ungraded_replies() },
                unconstrained_agreement,
                calibration_error: (!confidences.is_empty())
                    .then(|| expected_calibration_error(confidences.into_iter())),
                reward_problems: Vec::new(),
                untrained: None,
            },
        };
        summary.diagnostics.reward_problems = self.find_reward_problems(run, &summary)?;
        self.write_report(run, &summary, &base, &tuned, verdict.as_ref())?;
        Ok(summary)
    }

    /// Reads the run's metrics for what has gone wrong with its reward. All ranks must call this.
    fn find_reward_problems(&self, run: &TrainLoop<LmIdentity>, summary: &Summary) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        if is_main_process() {
            problems = reward_problems(&step_lines(&run.run_dir.read_metrics()?), !summary.proves_gain());
        }
        Ok(world().all_gather_objects(problems))
    }

    /// Saves the best adapter again, with its final head or its calibration. All ranks must call this.
    fn save_finalized(
        &self,
        run: &TrainLoop<LmIdentity>,
        best: &ActiveAdapters<B>,
        review: &LabelReview<B>,
    ) -> Result<()> {
        let Some(parameters) = run.checkpoint.gather_best() else { return Ok(()) };
        run.run_dir.write("", |run_dir| {
            if review.learned_splits.contains(&Split::Validation) {
                let mut seen = self.seen.clone();
                seen.train.extend(self.task.seen_rows().validation);
                seen.save(run_dir)?;
            }
            let mut adapter = self.to_stored(&parameters);
            adapter.classification_head.clone_from(&best.classification_head);
            adapter.manifest.calibration = review.calibration;
            self.record_prompt_format(&mut adapter);
            self.save_adapter(adapter, run_dir)
        })
    }

    fn write_report(
        &self,
        run: &TrainLoop<LmIdentity>,
        summary: &Summary,
        base: &EvalResults,
        tuned: &EvalResults,
        verdict: Option<&Verdict>,
    ) -> Result<()> {
        let Settings { model, task, adapter, method, .. } = self.settings();
        let in_words = |kind: serde_json::Value| kind.as_str().unwrap_or_default().replace('_', " ");
        let mut adapter_name = self.identity.custom_adapter.clone().unwrap_or_else(|| in_words(json!(adapter.kind)));
        if adapter.head {
            adapter_name = "classification head".to_owned();
        }
        let method_name = self.identity.custom_objective.clone().unwrap_or_else(|| in_words(json!(method.kind)));
        let title = format!("{}: {adapter_name}, {method_name}", model.source);
        // All ranks take part in this gather, and only the main one draws.
        let deltas = self.adapter.singular_value_deltas(&run.checkpoint.best, &self.model.decoder.ranks.experts);

        run.run_dir.write_report_and_summary(summary, &title, || {
            let mut sections = Vec::new();
            if let Some(items) = ItemReport::new(task.kind, self.task.labels(), tuned) {
                sections.extend([items.scores(), items.confusions(base, tuned, summary.base_name())]);
            }
            sections.extend(confidence_section(tuned));
            sections.extend(verdict.map(|verdict| suspects_section(&verdict.suspects)));
            sections.extend(changes::changed_outputs(base, tuned, summary.base_name()));
            if summary.best_step > 0 {
                sections.extend(changes::singular_values(&deltas));
            }
            sections
        })
    }

    fn warn_of_no_gain(&self, header: &CheckpointHeader<LmIdentity>) {
        let [first, .., last] = header.scores[..] else { return };
        let initial = self.initial_name();
        let split = self.task.selection_split();
        let is_flat = header.flat_steps == header.step;
        let is_worse = self.task.metric().is_better(first.score, last.score);
        let problem = if is_flat {
            "the rewards never varied, so training had nothing to learn from".to_owned()
        } else if is_worse {
            format!("training only made the model worse ({split} went from {:.3} to {:.3})", first.score, last.score)
        } else {
            format!("no step beat the {initial}'s {:.3} on {split}", first.score)
        };
        let help = if self.settings().method.kind.is_search() {
            "more rows in a step, a larger `method.population` or another `method.fitness`"
        } else if is_flat {
            "a grader that tells better replies from worse, or a prompt with which the model is sometimes right"
        } else if !is_worse {
            "more `train.steps` or a higher `train.learning_rate`"
        } else if self.task.is_ilql() {
            "more rows, or a lower `train.learning_rate` and `method.head_learning_rate`"
        } else if self.task.is_supervised() || self.task.has_pairs() || self.task.is_distillation() {
            "a lower `train.learning_rate`"
        } else {
            "a lower `train.learning_rate` or some `method.kl`"
        };
        let saved = if self.start.is_some() { "is a copy of it" } else { "changes nothing" };
        self.monitor.warning(&format!("{problem}, so the {initial} is kept: the saved adapter {saved}. Try {help}."));
    }
}
