//! What the loop does for a language model: a method's steps, judged by the task and saved as an adapter.

use std::path::Path;

use serde_json::json;

use super::changes;
use super::checkpoint::CheckpointHeader;
use super::lm_identity::LmIdentity;
use super::optimization::Optimization;
use super::run_dir::{ADAPTER_DIR, MODEL_DIR, OUTPUTS_DIR, RunDir};
use super::start_adapter::StartAdapter;
use super::step_metrics::StepMetrics;
use super::summary::{Diagnostics, ReplyCounts, Summary};
use super::train_data::{StepInputs, TrainData};
use super::train_loop::{TrainLoop, TrainTask, ValidationResult};
use crate::adapter::{ActiveAdapters, Adapter, TrainableAdapter};
use crate::backend::TransformerOps;
use crate::config::{Precision, Settings, WeightInit};
use crate::export::Exporter;
use crate::optim::{OptimizerState, StateVector};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::ExpertScores;
use crate::task::{Difference, EvalResults, RunEvaluators, Score, SeenRows, Split, Task};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The metrics that a validation's line on the terminal shows beside the one that picks the step.
const SHOWN_METRICS: [&str; 6] = ["accuracy", "reward", "value_error", "loss", "rouge_l", "finished"];

pub struct LmTraining<'a, B: TransformerOps> {
    pub task: &'a Task<'a>,
    pub identity: LmIdentity,
    pub model: Pretrained<B>,
    pub adapter: TrainableAdapter<B>,
    pub data: TrainData<'a>,
    pub optimization: Optimization<'a, B>,
    pub evaluators: RunEvaluators<'a>,
    pub start: Option<&'a StartAdapter>,
    /// The evaluators of step 0, if it is deployed with another prompt than this run's.
    pub start_evaluators: Option<RunEvaluators<'a>>,
    /// The rows that this run's adapter, or one that it is made from, learns from.
    pub seen: SeenRows,
    /// The routing scores that have just selected the run's experts.
    pub expert_scores: Option<ExpertScores>,
    pub monitor: &'a dyn Monitor,
}

impl<B: TransformerOps> TrainTask for LmTraining<'_, B> {
    type Identity = LmIdentity;
    type Outcome = Summary;

    fn begin(&self, run_dir: &Path) -> Result<()> {
        self.seen.save(run_dir)?;
        if let Some(start) = self.start {
            start.save_copy(run_dir)?;
        }
        if let (Some(scores), Some(selection)) = (&self.expert_scores, &self.identity.selection) {
            scores.save(run_dir, self.settings().adapter.score, selection)?;
        }
        // An adapter is of no use without the weights that it was trained on, and random ones exist nowhere else.
        let model_dir = run_dir.join(MODEL_DIR);
        if self.settings().model.init == WeightInit::Random && !model_dir.exists() {
            let files = ModelFiles::for_config(self.task.config, None, self.monitor)?;
            Exporter::new(files, None, self.monitor)?.merged(Precision::Auto, &model_dir)?;
        }
        Ok(())
    }

    fn step(&mut self, step: usize) -> Result<StepMetrics> {
        let settings = &self.identity.settings;
        let rows = self.data.sampler(&settings.train).batch(settings.seed, step);
        let inputs = StepInputs {
            config: self.task.config,
            settings,
            pretrained: &self.model,
            adapter: &self.adapter,
            data: &self.data,
            rows: &rows,
            step,
            monitor: self.monitor,
        };
        let mut outcome = self.optimization.step(&inputs)?;
        if let Some(mix) = self.adapter.mix() {
            outcome.metrics["weights"] = mix.describe(&self.optimizer().vector(StateVector::Parameters));
        }
        Ok(outcome)
    }

    fn optimizer(&self) -> &dyn OptimizerState {
        match &self.optimization {
            Optimization::Gradient { optimizer, .. } => optimizer.as_ref(),
            Optimization::Search { position, .. } => position,
        }
    }

    fn validate(&self, header: &mut CheckpointHeader<LmIdentity>, run_dir: &RunDir) -> Result<ValidationResult> {
        let step = header.step;
        let max_generated_rows = self.settings().train.generate_rows.unwrap_or(usize::MAX);
        let mut results = if step == 0 {
            let evaluator = &self.initial_evaluators().selection;
            evaluator.evaluate(&self.model, &self.activate_initial()?, max_generated_rows, self.monitor)?
        } else {
            self.evaluators.selection.evaluate(
                &self.model,
                &self.activate_current(),
                max_generated_rows,
                self.monitor,
            )?
        };
        results.lower_failure_score(header.failure_score);
        let Score { score, n } = save_outputs(run_dir, &results, self.selection_split(), &format!("step-{step}"))?;
        header.failure_score = results.failure_score();

        let metric = results.metric.name();
        let mut metrics = json!({ "metric": metric, "score": score, "n": n });
        let mut status = format!("{metric} {score:.3}");
        for (name, value) in results.metrics() {
            if name != metric && SHOWN_METRICS.contains(&name.as_str()) {
                status += &format!(", {name} {value:.3}");
            }
            metrics[name] = json!(value);
        }
        if step == 0 {
            status += &format!(" ({})", self.initial_name());
        }
        Ok(ValidationResult { score, metrics, status })
    }

    fn save_best(&self, best: &[f32], run_dir: &Path) -> Result<()> {
        let mut adapter = self.to_stored(best);
        self.record_prompt_format(&mut adapter);
        self.save_adapter(adapter, run_dir)
    }

    fn save_initial(&self, initial: &[f32], run_dir: &Path) -> Result<()> {
        let mut adapter = match self.start {
            Some(start) => start.adapter.clone(),
            None => self.to_stored(initial),
        };
        adapter.manifest.base_model = self.model.identity.clone();
        if self.start_evaluators.is_none() {
            self.record_prompt_format(&mut adapter);
        } else if adapter.manifest.prompt_format.if_recorded().is_none() {
            adapter.manifest.prompt_format = self.model.prompt_format.clone();
        }
        self.save_adapter(adapter, run_dir)
    }

    fn selection_split(&self) -> Split {
        self.task.selection_split()
    }

    fn finish(&self, run: &TrainLoop<LmIdentity>) -> Result<Summary> {
        let header = &run.checkpoint.header;
        let split = self.task.final_split();
        let initial_evaluator = self.initial_evaluators().final_split();
        let mut base = initial_evaluator.evaluate(&self.model, &self.activate_initial()?, usize::MAX, self.monitor)?;
        base.lower_failure_score(header.failure_score);

        let mut tuned = base.clone();
        let mut difference = Difference::default();
        let mut unconstrained_agreement = None;
        if header.best_step() == 0 {
            self.warn_of_no_gain(header);
        } else {
            let evaluator = self.evaluators.final_split();
            let best = self.adapter.activate(&self.adapter.upload(&run.checkpoint.best));
            tuned = evaluator.evaluate(&self.model, &best, usize::MAX, self.monitor)?;
            tuned.lower_failure_score(base.failure_score());
            base.lower_failure_score(tuned.failure_score());
            difference = tuned.difference_from(&base, header.exposure(split));
            unconstrained_agreement = evaluator.unconstrained_agreement(&self.model, &best, &tuned, self.monitor)?;
        }

        let summary = Summary {
            metric: self.task.metric().name().to_owned(),
            split,
            base: save_outputs(&run.run_dir, &base, split, "base")?,
            tuned: save_outputs(&run.run_dir, &tuned, split, "tuned")?,
            difference,
            base_metrics: base.metrics(),
            tuned_metrics: tuned.metrics(),
            best_step: header.best_step(),
            steps: header.step,
            seconds: run.seconds(),
            diagnostics: Diagnostics {
                base_is_start_adapter: self.start.is_some(),
                picked_on_train: self.selection_split() == Split::Train,
                repeated_rows: self.task.repeated_rows(),
                cut_replies: ReplyCounts { base: base.cut_replies(), tuned: tuned.cut_replies() },
                ungraded_replies: ReplyCounts { base: base.ungraded_replies(), tuned: tuned.ungraded_replies() },
                unconstrained_agreement,
            },
        };
        self.write_report(run, &summary, &base, &tuned)?;
        Ok(summary)
    }
}

impl<'a, B: TransformerOps> LmTraining<'a, B> {
    fn settings(&self) -> &Settings {
        &self.identity.settings
    }

    /// Names what step 0 is.
    fn initial_name(&self) -> &'static str {
        if self.start.is_some() { "start adapter" } else { "base model" }
    }

    fn initial_evaluators(&self) -> &RunEvaluators<'a> {
        self.start_evaluators.as_ref().unwrap_or(&self.evaluators)
    }

    fn activate_initial(&self) -> Result<ActiveAdapters<B>> {
        match self.start {
            Some(start) => self.model.activate_with_value_heads(Some(&start.adapter), self.monitor),
            None => Ok(ActiveAdapters::default()),
        }
    }

    fn activate_current(&self) -> ActiveAdapters<B> {
        match &self.optimization {
            Optimization::Gradient { optimizer, .. } => self.adapter.activate(&optimizer.parameters),
            Optimization::Search { position, .. } => self.adapter.activate(&self.adapter.upload(&position.parameters)),
        }
    }

    fn to_stored(&self, parameters: &[f32]) -> Adapter {
        let mut adapter = self.adapter.to_stored(&self.model.identity, parameters);
        adapter.manifest.selection.clone_from(&self.identity.selection);
        adapter
    }

    /// Records the run's own prompt in an adapter that was judged with it.
    fn record_prompt_format(&self, adapter: &mut Adapter) {
        adapter.manifest.prompt_format = self.task.prompt_format();
        adapter.manifest.chat_template.clone_from(&self.identity.template);
    }

    fn save_adapter(&self, mut adapter: Adapter, run_dir: &Path) -> Result<()> {
        let adapter_dir = run_dir.join(ADAPTER_DIR);
        // The user may have edited the description since it was last saved.
        let edited = Adapter::read_description(&adapter_dir);
        let configured = self.settings().adapter.description.clone();
        adapter.manifest.description = edited.or(configured).or(adapter.manifest.description.take());
        adapter.save(&adapter_dir)
    }

    fn write_report(
        &self,
        run: &TrainLoop<LmIdentity>,
        summary: &Summary,
        base: &EvalResults,
        tuned: &EvalResults,
    ) -> Result<()> {
        let Settings { model, task, adapter, method, .. } = self.settings();
        let in_words = |kind: serde_json::Value| kind.as_str().unwrap_or_default().replace('_', " ");
        let adapter_name = self.identity.custom_adapter.clone().unwrap_or_else(|| in_words(json!(adapter.kind)));
        let method_name = self.identity.custom_objective.clone().unwrap_or_else(|| in_words(json!(method.kind)));
        let title = format!("{}: {adapter_name}, {method_name}", model.source);

        // All ranks take part in this gather, and only the main one draws.
        let deltas = self.adapter.singular_value_deltas(&run.checkpoint.best, &self.model.decoder.ranks.experts);
        run.run_dir.write_report_and_summary(summary, &title, || {
            let labels = task.labels.as_deref().unwrap_or_default();
            let mut sections = Vec::new();
            sections.extend(changes::confusion_matrix(labels, base, tuned, summary.base_name()));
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
        let split = self.selection_split();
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
        } else if self.task.is_supervised() {
            "a lower `train.learning_rate`"
        } else {
            "a lower `train.learning_rate` or some `method.kl`"
        };
        let saved = if self.start.is_some() { "is a copy of it" } else { "changes nothing" };
        self.monitor.warning(&format!("{problem}, so the {initial} is kept: the saved adapter {saved}. Try {help}."));
    }
}

/// Writes an evaluation's replies to the run's `outputs` folder, and returns its score.
fn save_outputs(run_dir: &RunDir, results: &EvalResults, split: Split, name: &str) -> Result<Score> {
    run_dir.write(format!("{OUTPUTS_DIR}/{split}-{name}.jsonl"), |path| results.save(path))?;
    Ok(results.score())
}
