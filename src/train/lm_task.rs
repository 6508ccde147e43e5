//! What the loop does for a language model: a method's steps, judged by the task and saved as an adapter.

use std::path::Path;

use serde_json::json;

use super::checkpoint::CheckpointHeader;
use super::lm_identity::LmIdentity;
use super::optimization::Optimization;
use super::probe::{FittedProbe, PROBE_STEP, fit_probe};
use super::run_dir::{ADAPTER_DIR, MODEL_DIR, OUTPUTS_DIR, RunDir};
use super::start_adapter::StartAdapter;
use super::step_metrics::StepMetrics;
use super::summary::Summary;
use super::train_data::{StepInputs, TrainData};
use super::train_loop::{TrainLoop, TrainTask, ValidationResult};
use crate::adapter::{ActiveAdapters, Adapter, TrainableAdapter};
use crate::backend::TransformerOps;
use crate::config::{Precision, Settings, WeightInit};
use crate::export::Exporter;
use crate::optim::{OptimizerState, StateVector};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::ExpertScores;
use crate::task::{EvalResults, HeldOutRow, RunEvaluators, Score, SeenRows, Split, Task};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The metrics that a validation's line on the terminal shows beside the one that picks the step.
const SHOWN_METRICS: [&str; 9] =
    ["reward_margin", "reply_tokens", "accuracy", "all_right", "reward", "value_error", "loss", "rouge_l", "finished"];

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
    /// What the probe made of its own rows, once this process has fitted it.
    pub probe_rows: Option<Vec<HeldOutRow<'a>>>,
    pub monitor: &'a dyn Monitor,
}

impl<B: TransformerOps> TrainTask for LmTraining<'_, B> {
    type Identity = LmIdentity;
    type Outcome = Summary;

    fn begin(&self, run_dir: &Path) -> Result<()> {
        self.seen.save(run_dir)?;
        if self.settings().train.keep_rows {
            self.task.kept_rows().save(run_dir)?;
        }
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
        if self.is_probe_step(step) {
            return self.take_probe_step();
        }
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

    fn always_validates(&self, step: usize) -> bool {
        self.is_probe_step(step)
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
        if self.start.is_none() {
            // No head has been fitted yet.
            adapter.classification_head = None;
        }
        if self.start_evaluators.is_none() && adapter.classification_head.is_none() {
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
        self.finish_run(run)
    }
}

impl<'a, B: TransformerOps> LmTraining<'a, B> {
    pub(super) fn settings(&self) -> &Settings {
        &self.identity.settings
    }

    /// Names what step 0 is.
    pub(super) fn initial_name(&self) -> &'static str {
        if self.start.is_some() { "start adapter" } else { "base model" }
    }

    pub(super) fn initial_evaluators(&self) -> &RunEvaluators<'a> {
        self.start_evaluators.as_ref().unwrap_or(&self.evaluators)
    }

    pub(super) fn activate_initial(&self) -> Result<ActiveAdapters<B>> {
        match self.start {
            Some(start) => {
                let mut active = self.model.activate_with_value_heads(Some(&start.adapter), self.monitor)?;
                // A head for another task gives none of this task's labels, so the model generates them.
                let is_for_another_task = self.start_evaluators.is_none();
                active
                    .classification_head
                    .take_if(|head| is_for_another_task && head.config.labels != self.task.labels());
                Ok(active)
            }
            None => Ok(ActiveAdapters::default()),
        }
    }

    fn is_probe_step(&self, step: usize) -> bool {
        step == PROBE_STEP && self.adapter.classification_head.is_some()
    }

    /// Fits the probe, and makes it the parameters of the head.
    fn take_probe_step(&mut self) -> Result<StepMetrics> {
        let config = self.adapter.classification_head.as_ref().expect("only a run with a head has this step");
        let FittedProbe { head, held_out } =
            fit_probe(self.task, &[Split::Train], config, &self.model, &self.activate_current(), self.monitor)?;
        let current = self.optimizer().vector(StateVector::Parameters).into_owned();
        let (of_adapter, _) = self.adapter.split_off_heads(&current);
        let parameters = [of_adapter, &head.tensors().concat()].concat();
        self.optimization.state_mut().restore(StateVector::Parameters, parameters);

        let metrics = json!({ "probe_rows": held_out.len() });
        let status = format!("fitted the probe to {} rows", held_out.len());
        self.probe_rows = Some(held_out);
        Ok(StepMetrics { metrics, status, ..StepMetrics::default() })
    }

    fn activate_current(&self) -> ActiveAdapters<B> {
        match &self.optimization {
            Optimization::Gradient { optimizer, .. } => self.adapter.activate(&optimizer.parameters),
            Optimization::Search { position, .. } => self.adapter.activate(&self.adapter.upload(&position.parameters)),
        }
    }

    pub(super) fn to_stored(&self, parameters: &[f32]) -> Adapter {
        let mut adapter = self.adapter.to_stored(&self.model.identity, parameters);
        adapter.manifest.selection.clone_from(&self.identity.selection);
        adapter
    }

    /// Records the run's own prompt in an adapter that was judged with it.
    pub(super) fn record_prompt_format(&self, adapter: &mut Adapter) {
        adapter.manifest.prompt_format = self.task.prompt_format();
        adapter.manifest.prompt_format.head = adapter.classification_head.is_some();
        adapter.manifest.chat_template.clone_from(&self.identity.template);
    }

    pub(super) fn save_adapter(&self, mut adapter: Adapter, run_dir: &Path) -> Result<()> {
        let adapter_dir = run_dir.join(ADAPTER_DIR);
        // The user may have edited the description since it was last saved.
        let edited = Adapter::read_description(&adapter_dir);
        let configured = self.settings().adapter.description.clone();
        adapter.manifest.description = edited.or(configured).or(adapter.manifest.description.take());
        if adapter.classification_head.is_some() {
            adapter.drop_untrained_lora();
        }
        let precision = self.settings().model.precision;
        adapter.manifest.precision =
            json!(precision).as_str().filter(|_| precision != Precision::Auto).map(str::to_owned);
        adapter.save(&adapter_dir)
    }
}

/// Writes an evaluation's replies to the run's `outputs` folder, and returns its score.
pub(super) fn save_outputs(run_dir: &RunDir, results: &EvalResults, split: Split, name: &str) -> Result<Score> {
    run_dir.write(format!("{OUTPUTS_DIR}/{split}-{name}.jsonl"), |path| results.save(path))?;
    Ok(results.score())
}
