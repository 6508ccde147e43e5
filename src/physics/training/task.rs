//! The training step, the validation and the final evaluation of column physics.

use std::path::Path;

use rand_distr::{Distribution, StandardNormal};
use serde_json::json;

use super::gradients::GradientSum;
use super::identity::PhysicsIdentity;
use super::micro_batches::MicroBatching;
use super::ranking::{LongTermStability, Ranking};
use crate::backend::TransformerOps;
use crate::distributed::{ParamPartition, is_main_process, world};
use crate::optim::{AdamW, NamedTensors, OptimizerState, UpdateCount};
use crate::physics::config::{Init, Settings, StableNnPhysKeys};
use crate::physics::data::{Splits, WindowStart};
use crate::physics::eval::forecast::{Forecast, ForecastWindows};
use crate::physics::eval::response::LinearResponse;
use crate::physics::eval::{EVALUATION_DIR, EvalReport, LongRun, has_growing_mode, html_sections};
use crate::physics::factory::ModelFactory;
use crate::physics::linear::LinearFit;
use crate::physics::loss::RolloutLoss;
use crate::physics::spec::MODEL_FILE;
use crate::physics::variables::PerVariable;
use crate::task::Split;
use crate::train::checkpoint::{CheckpointHeader, StepScore};
use crate::train::run_dir::RunDir;
use crate::train::sampler::EpochSampler;
use crate::train::train_loop::{TrainLoop, TrainTask, ValidationResult};
use crate::train::{StepMetrics, Summary};
use crate::util::error::Result;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

pub struct PhysicsTask<'a, B: TransformerOps> {
    pub settings: Settings,
    pub stablenn_phys: Option<&'a StableNnPhysKeys>,
    pub splits: &'a Splits,
    /// All training windows, which `sampler` draws indices into.
    pub windows: Vec<WindowStart<'a>>,
    pub sampler: EpochSampler,
    pub micro_batching: MicroBatching,
    /// The baseline of the final evaluation.
    pub linear: LinearFit,
    /// What `train.l2` draws each weight towards.
    pub l2_anchors: NamedTensors<B>,
    pub factory: ModelFactory<B>,
    pub optimizer: AdamW<B>,
    pub monitor: &'a dyn Monitor,
}

impl<B: TransformerOps> PhysicsTask<'_, B> {
    /// Returns the number of time steps in the rollouts of `step`, which grows linearly up to the whole window.
    fn rollout_steps(&self, step: usize) -> usize {
        let whole = self.settings.data.rollout_steps();
        match self.settings.train.window_growth_steps {
            Some(growth_steps) if step < growth_steps => (whole * step).div_ceil(growth_steps),
            _ => whole,
        }
    }

    /// Returns what to tell the user first if the run has kept the weights of step 0. `scores` begin with that step's.
    fn untrained_alert(&self, scores: &[StepScore]) -> String {
        let start = match self.settings.train.init {
            Some(Init::Linear) => "those of the linear model",
            Some(Init::Zeros) | None => "which have learned nothing",
        };
        let error = |validation: &StepScore| Ranking::from_score(validation.score).error;
        let advice = if scores.iter().any(|later| error(later) < error(&scores[0])) {
            "Later steps were more accurate, but less stable. Try a longer `data.window`, or a higher `train.l2`."
        } else {
            "Try another `train.learning_rate`, more `train.steps`, or more data."
        };
        format!("No training step beat step 0, so the network keeps its untrained weights, {start}. {advice}")
    }

    /// Returns the first state of a window with the noise of `train.noise`, which is drawn anew in each step.
    fn noisy_initial_state(&self, window: usize, step: usize) -> Vec<f32> {
        let mut state = self.windows[window].state().to_vec();
        let noise = self.settings.train.noise as f32;
        if noise > 0.0 {
            let mut rng = stream(self.settings.seed, "noise", &[step as u64, window as u64]);
            for (value, scale) in state.iter_mut().zip(&self.factory.spec.input_scale) {
                let sample: f32 = StandardNormal.sample(&mut rng);
                *value += noise * scale * sample;
            }
        }
        state
    }
}

impl<B: TransformerOps> TrainTask for PhysicsTask<'_, B> {
    type Identity = PhysicsIdentity;
    type Outcome = (Summary, EvalReport);

    fn step(&mut self, step: usize) -> Result<StepMetrics> {
        let Settings { seed, train, .. } = &self.settings;
        let batch = self.sampler.batch(*seed, step);
        let mut starts = Vec::new();
        let mut initial_states = Vec::new();
        for &window in world().shard(&batch) {
            starts.push(self.windows[window]);
            initial_states.extend(self.noisy_initial_state(window, step));
        }

        let num_steps = self.rollout_steps(step);
        let rollout_loss = RolloutLoss { mode: train.loss, num_steps, batch_size: batch.len() };
        let mut sum = GradientSum::new(&self.factory, &self.optimizer.parameters);
        sum.add_rollouts(&rollout_loss, &starts, &initial_states, &self.micro_batching);
        // The ranks' gradients are added up, so only one of them may add the penalty.
        if let Some(l2) = train.l2
            && l2 > 0.0
            && is_main_process()
        {
            sum.add_l2_penalty(l2, &self.l2_anchors);
        }
        let (local_loss, grads) = sum.finish();
        let [loss] = world().all_reduce_f64([local_loss]);
        let update = self.optimizer.step(UpdateCount { step, update: step }, grads, &ParamPartition::default())?;
        Ok(StepMetrics {
            metrics: json!({
                "loss": loss,
                "learning_rate": update.learning_rate,
                "grad_norm": update.grad_norm,
                "window": num_steps + 1,
            }),
            status: format!("loss {loss:.3}"),
            ..StepMetrics::default()
        })
    }

    fn optimizer(&self) -> &dyn OptimizerState {
        &self.optimizer
    }

    fn validate(&self, _header: &mut CheckpointHeader<PhysicsIdentity>, _run_dir: &RunDir) -> Result<ValidationResult> {
        let model = self.factory.model(&self.optimizer.parameters);
        let eval = &self.settings.eval;
        let (_, record) = self.splits.get_or_earlier(Split::Validation);
        let forecast = Forecast::rollout(&model, &ForecastWindows::new(record, eval.leads));
        let long_run = LongRun::with_repeated_forcing(&model, &self.splits.records_up_to(Split::Validation), eval);
        let response =
            LinearResponse::at_training_mean(&self.factory.frozen_autodiff_model(&self.optimizer.parameters));
        let grows = has_growing_mode(&response.jacobian, &self.factory.spec, eval);

        let error = forecast.score();
        let PerVariable { s: s_error, q: q_error } = forecast.mean_error();
        let metrics = json!({
            "metric": "error",
            "score": error,
            "s_error": s_error,
            "q_error": q_error,
            "stable": long_run.blow_up.is_none(),
            "growing_mode": grows,
            "bounded_steps": long_run.bounded_steps,
        });
        let (stability, in_words) = match long_run.blow_up {
            Some(blow_up) => (LongTermStability::BlowsUp, format!("unstable at step {}", blow_up.step)),
            None if grows => (LongTermStability::GrowingMode, "bounded, but a mode grows".to_owned()),
            None => (LongTermStability::Stable, "stable".to_owned()),
        };
        let status = format!("error {error:.3} ({s_error:.2} K, {q_error:.2} g/kg), {in_words}");
        Ok(ValidationResult { score: Ranking { stability, error }.to_score(), metrics, status })
    }

    fn save_best(&self, best: &[f32], run_dir: &Path) -> Result<()> {
        self.factory.spec.save(best, &run_dir.join(MODEL_FILE))
    }

    fn selection_split(&self) -> Split {
        let (split, _) = self.splits.get_or_earlier(Split::Validation);
        split
    }

    fn finish(&self, run: &TrainLoop<PhysicsIdentity>) -> Result<(Summary, EvalReport)> {
        let header = &run.checkpoint.header;
        if header.best().is_some_and(|best| Ranking::from_score(best.score).stability == LongTermStability::BlowsUp) {
            self.monitor.warning(
                "no step stayed within `eval.bounds` in its long run, so the most accurate is kept. \
                 Try a longer `data.window`, more `train.steps`, or `model.relaxation_days`.",
            );
        }
        let (split, _) = self.splits.get_or_earlier(Split::Test);
        let best = self.factory.upload(&run.checkpoint.best);
        let report = EvalReport::compute(
            &self.factory,
            &best,
            &self.linear,
            self.splits,
            split,
            &self.settings.eval,
            self.monitor,
        )?;
        run.run_dir.write(EVALUATION_DIR, |path| report.save(path))?;

        let mut summary = report.summary(header.exposure(split), header.best_step(), header.step, run.seconds());
        summary.diagnostics.picked_on_train = header.picked_on_train;
        summary.diagnostics.untrained = (header.best_step() == 0).then(|| self.untrained_alert(&header.scores));
        if let Some(keys) = self.stablenn_phys
            && is_main_process()
        {
            keys.write_outputs(&self.factory.spec, &run.checkpoint.best, &run.run_dir.read_metrics()?, &self.sampler)?;
        }
        run.run_dir.write_report_and_summary(&summary, "Column physics", || html_sections(&report))?;
        Ok((summary, report))
    }
}
