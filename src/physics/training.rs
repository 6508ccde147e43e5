//! What the training loop does for column physics.

use std::path::Path;
use std::time::Instant;

use rand_distr::{Distribution, StandardNormal};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::config::{Config, Settings, TrainSettings};
use super::data::{Seen, Splits, Start as Window};
use super::eval::{EvalReport, Forecast, LongRun, forecast};
use super::loss::Loss;
use super::memory;
use super::network::Network;
use super::spec::{MODEL_FILE, NetworkSpec};
use crate::backend::TransformerOps;
use crate::distributed::{ParallelGroups, ParamPartition, world};
use crate::optim::{AdamW, AdamWConfig, NamedTensors, OptimizerState, ParameterInfo, UpdateRule};
use crate::task::Split;
use crate::train::StepMetrics;
use crate::train::checkpoint::{Checkpoint, CheckpointHeader};
use crate::train::run_dir::RunDir;
use crate::train::run_identity::{InputDigest, LoopConfig, RunIdentity};
use crate::train::sampler::{EpochSampler, LastBatch};
use crate::train::train_loop::{TrainLoop, TrainTask, ValidationResult};
use crate::train::{Start, Summary};
use crate::util::error::Result;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// Within a run's folder.
pub const EVALUATION: &str = "evaluation";
/// Added to the error of a network whose long run leaves the bounds, so that every stable one is preferred to it.
const UNSTABLE: f64 = 1e3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub physics: Settings,
    pub design: NetworkSpec,
    data: String,
    pub backend: String,
}

impl RunIdentity for Identity {
    type Settings = Settings;

    const COMMAND: &'static str = "temper physics train";

    const FREE_KEYS: &'static [&'static str] =
        &["train.steps", "train.checkpoint_every", "train.patience", "data.train", "data.validation", "data.test"];

    fn settings(&self) -> &Settings {
        &self.physics
    }

    fn to_toml(&self) -> std::result::Result<String, toml::ser::Error> {
        toml::to_string(&self.physics)
    }

    fn loop_config(&self) -> LoopConfig {
        let TrainSettings { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps, .. } =
            self.physics.train;
        LoopConfig { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps }
    }

    fn backend(&self) -> &str {
        &self.backend
    }

    fn is_better(&self, score: f64, other: f64) -> bool {
        score < other
    }

    fn inputs(&self) -> Vec<InputDigest<'_>> {
        vec![InputDigest { key: "data.train", description: "records", digest: Some(&self.data) }]
    }
}

struct Training<'a, B: TransformerOps> {
    settings: &'a Settings,
    design: &'a NetworkSpec,
    splits: &'a Splits,
    windows: &'a [Window<'a>],
    order: EpochSampler,
    optimizer: AdamW<B>,
    infos: Vec<ParameterInfo>,
    device: B::Device,
    monitor: &'a dyn Monitor,
}

pub fn train<B: TransformerOps>(
    config: &Config,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<(Summary, EvalReport)> {
    let started = Instant::now();
    let start = RunDir::check(out, start)?;
    config.document.warnings.iter().for_each(|warning| monitor.warning(warning));
    let mut settings = config.settings.clone();
    let splits = &Splits::load(&settings.data, monitor)?;
    let design = &NetworkSpec { seen: Seen::of(splits), ..NetworkSpec::new(&settings.model, splits.train()) };
    let levels = design.num_levels();
    if settings.model.input_levels.is_some_and(|seen| seen.iter().any(|&seen| seen > levels)) {
        let problem = format!("the data have only {levels} levels");
        return Err(config.document.error("model.input_levels", problem, "name no more than those"));
    }
    let windows = &splits.train().windows(settings.data.window - 1, settings.data.stride);
    let order = EpochSampler::new(windows.len(), settings.train.batch_size, LastBatch::Keep);
    if let Some(epochs) = settings.train.epochs.take() {
        settings.train.steps = order.steps_in(epochs);
    }
    memory::check_training(&settings, design, splits, order.batch_size, &config.document)?;

    let initial = design.initial(settings.seed);
    monitor.note(&format!("Data     {}", splits.describe()));
    monitor.note(&format!("Learns   from {} windows of {} states", windows.len(), settings.data.window));
    monitor.note(&format!(
        "Network  {} parameters on {}{}",
        initial.len(),
        B::describe(),
        ParallelGroups::current().describe()
    ));
    if splits.get(Split::Validation).is_none() {
        monitor.note("Picks    its step on the training data, since there are none for validation");
    }
    let identity =
        Identity { physics: settings.clone(), design: design.clone(), data: splits.digest(), backend: B::describe() };
    let folder = RunDir::open(out, start)?;
    let infos: Vec<_> = design
        .tensors()
        .into_iter()
        .map(|(name, shape)| ParameterInfo::new(name, shape, UpdateRule::NoDecay))
        .collect();
    let adamw = AdamWConfig {
        learning_rate: settings.train.learning_rate,
        scheduler: identity.loop_config().lr_scheduler(),
        beta1: 0.9,
        beta2: 0.999,
        weight_decay: 0.0,
        max_grad_norm: settings.train.max_grad_norm,
    };
    let mut optimizer = AdamW::<B>::new(adamw, infos.clone(), &initial, &device);
    let checkpoint = if start == Start::Resume {
        Checkpoint::resume(
            &RunDir::latest_checkpoint(out, monitor)?,
            identity,
            &mut optimizer,
            ParamPartition::default(),
            &config.document,
            monitor,
        )?
    } else {
        Checkpoint::new(identity, initial, ParamPartition::default())
    };
    let mut training =
        Training::<B> { settings: &settings, design, splits, windows, order, optimizer, infos, device, monitor };
    TrainLoop::new(folder, checkpoint, started, monitor).run(&mut training)
}

impl<B: TransformerOps> Training<'_, B> {
    /// The first state of a window, with the noise of this step.
    fn initial(&self, row: usize, step: usize) -> Vec<f32> {
        let ((series, start), noise) = (self.windows[row], self.settings.train.noise as f32);
        let mut state = series.states[start].clone();
        if noise > 0.0 {
            let mut random = stream(self.settings.seed, "noise", &[step as u64, row as u64]);
            for (value, scale) in state.iter_mut().zip(&self.design.scale) {
                let draw: f32 = StandardNormal.sample(&mut random);
                *value += noise * scale * draw;
            }
        }
        state
    }

    /// Adds the gradient of half the sum of the weights' squares, times `train.l2`, and returns that term.
    fn penalise(&self, parameters: &[f32], gradient: &mut [f32]) -> f64 {
        let (l2, mut penalty) = (self.settings.train.l2, 0.0);
        let entries = self
            .design
            .split(parameters)
            .into_iter()
            .flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
        for ((_, &value), slope) in entries.zip(gradient).filter(|((name, _), _)| l2 > 0.0 && name.ends_with("weight"))
        {
            penalty += l2 / 2.0 * f64::from(value).powi(2);
            *slope += l2 as f32 * value;
        }
        penalty
    }
}

impl<B: TransformerOps> TrainTask for Training<'_, B> {
    type Identity = Identity;
    type Outcome = (Summary, EvalReport);

    fn optimizer(&self) -> &dyn OptimizerState {
        &self.optimizer
    }

    fn step(&mut self, step: usize) -> Result<StepMetrics> {
        let parameters = self.optimizer.parameters.to_flat();
        let Settings { seed, data, train, .. } = self.settings;
        let (all, ranks) = (self.order.batch(*seed, step), world());
        let rows = ranks.shard(&all);
        let windows = Vec::from_iter(rows.iter().map(|&row| self.windows[row]));
        let initial = Vec::from_iter(rows.iter().map(|&row| self.initial(row, step)));
        let network = Network::<B>::new(self.design, &parameters, true, &self.device);
        let loss = Loss { mode: train.loss, steps: data.window - 1, count: all.len() }
            .differentiate(&network, &windows, &initial);
        let mut gradient = network.gradient();
        let penalty = if ranks.rank == 0 { self.penalise(&parameters, &mut gradient) } else { 0.0 };
        let [loss] = ranks.all_reduce_f64([loss + penalty]);
        let grads =
            NamedTensors::from_flat(self.infos.iter().map(ParameterInfo::name_and_shape), &gradient, &self.device);
        let update = self.optimizer.step(step, grads, &ParamPartition::default())?;
        let statistics = json!({ "loss": loss, "learning_rate": update.learning_rate, "grad_norm": update.grad_norm });
        Ok(StepMetrics { metrics: statistics, status: format!("loss {loss:.3}"), flat_reward_advice: None })
    }

    fn validate(&self, _: &mut CheckpointHeader<Identity>, _: &RunDir) -> Result<ValidationResult> {
        let network = Network::<B>::new(self.design, &self.optimizer.parameters.to_flat(), false, &self.device);
        let eval = &self.settings.eval;
        let (_, record) = self.splits.latest(Split::Validation);
        let forecast = Forecast::of(&network, record, &forecast::windows(record, eval.leads));
        let run = LongRun::repeating(&network, &self.splits.up_to(Split::Validation), eval);
        let (error, [s, q]) = (forecast.score(), forecast.mean_error());
        let statistics = json!({
            "metric": "error",
            "score": error,
            "s_error": s,
            "q_error": q,
            "stable": run.blow_up.is_none(),
            "bounded_steps": run.steps,
        });
        let stability = run.blow_up.as_ref().map_or("stable".into(), |end| format!("unstable at step {}", end.step));
        let score = error.min(UNSTABLE) + if run.blow_up.is_some() { UNSTABLE } else { 0.0 };
        Ok(ValidationResult {
            score,
            metrics: statistics,
            status: format!("error {error:.3} ({s:.2} K, {q:.2} g/kg), {stability}"),
        })
    }

    fn save_best(&self, best: &[f32], folder: &Path) -> Result<()> {
        self.design.save(best, &folder.join(MODEL_FILE))
    }

    fn selection_split(&self) -> Split {
        self.splits.latest(Split::Validation).0
    }

    fn finish(&self, run: &TrainLoop<Identity>) -> Result<(Summary, EvalReport)> {
        let (header, network) =
            (&run.checkpoint.header, Network::<B>::new(self.design, &run.checkpoint.best, false, &self.device));
        if header.best().is_some_and(|best| best.score >= UNSTABLE) {
            self.monitor.warning(
                "no step stayed within `eval.bounds` in its long run, so the most accurate is kept. \
                 Try a longer `data.window`, more `train.steps`, or `model.relaxation_days`.",
            );
        }
        let split = self.splits.latest(Split::Test).0;
        let findings = EvalReport::of(&network, self.splits, split, &self.settings.eval, self.monitor)?;
        run.run_dir.write(EVALUATION, |path| findings.save(path))?;
        let mut summary = findings.summary(header.exposure(split), header.best_step(), header.step, run.seconds());
        summary.diagnostics.picked_on_train = header.picked_on_train;
        run.run_dir.write_report_and_summary(&summary, "Column physics", || super::eval::sections(&findings))?;
        Ok((summary, findings))
    }
}
