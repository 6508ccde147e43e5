//! What the training loop does for column physics.

use std::path::Path;
use std::time::Instant;

use rand_distr::{Distribution, StandardNormal};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::config::{Config, Settings, TrainSettings};
use super::data::{Seen, Splits, Start as Window};
use super::design::{Design, FILE};
use super::eval::{Findings, Forecast, LongRun, forecast};
use super::footprint;
use super::loss::Loss;
use super::network::Network;
use crate::backend::Kernels;
use crate::distributed::{Partition, Ranks, world};
use crate::error::Result;
use crate::monitor::Monitor;
use crate::random::stream;
use crate::search::Position;
use crate::search::adam::{Adam, clipping};
use crate::task::Split;
use crate::train::descent::{reduce, scheduled};
use crate::train::folder::RunFolder;
use crate::train::order::Order;
use crate::train::run::{Learner, Run, Step, Verdict};
use crate::train::state::{Pace, State, Subject};
use crate::train::{Start, Summary};

/// Within a run's folder.
pub const EVALUATION: &str = "evaluation";
/// Added to the error of a network whose long run leaves the bounds, so that every stable one is preferred to it.
const UNSTABLE: f64 = 1e3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub physics: Settings,
    pub design: Design,
    data: String,
    pub backend: String,
}

impl Subject for Identity {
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

    fn pace(&self) -> Pace {
        let TrainSettings { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps, .. } =
            self.physics.train;
        Pace { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps }
    }

    fn backend(&self) -> &str {
        &self.backend
    }

    fn is_better(&self, score: f64, other: f64) -> bool {
        score < other
    }

    fn inputs(&self) -> Vec<(&'static str, &'static str, Option<&str>)> {
        vec![("data.train", "records", Some(&self.data))]
    }
}

struct Training<'a, B: Kernels> {
    settings: &'a Settings,
    design: &'a Design,
    splits: &'a Splits,
    windows: &'a [Window<'a>],
    order: Order,
    device: B::Device,
    monitor: &'a dyn Monitor,
}

pub fn train<B: Kernels>(
    config: &Config,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<(Summary, Findings)> {
    let started = Instant::now();
    let start = RunFolder::check(out, start)?;
    config.document.warnings.iter().for_each(|warning| monitor.warning(warning));
    let mut settings = config.settings.clone();
    let splits = &Splits::load(&settings.data, monitor)?;
    let design = &Design { seen: Seen::of(splits), ..Design::new(&settings.model, splits.train()) };
    let levels = design.levels();
    if settings.model.input_levels.is_some_and(|seen| seen.iter().any(|&seen| seen > levels)) {
        let problem = format!("the data have only {levels} levels");
        return Err(config.document.fault("model.input_levels", problem, "name no more than those"));
    }
    let windows = &splits.train().windows(settings.data.window - 1, settings.data.stride);
    let order = Order { rows: windows.len(), size: settings.train.batch_size.min(windows.len()), keeps_rest: true };
    if let Some(epochs) = settings.train.epochs.take() {
        settings.train.steps = order.steps_in(epochs);
    }
    footprint::check_training(&settings, design, splits, order.size, &config.document)?;

    let initial = design.initial(settings.seed);
    monitor.note(&format!("Data     {}", splits.describe()));
    monitor.note(&format!("Learns   from {} windows of {} states", windows.len(), settings.data.window));
    monitor.note(&format!("Network  {} parameters on {}{}", initial.len(), B::describe(), Ranks::current().describe()));
    if splits.get(Split::Validation).is_none() {
        monitor.note("Picks    its step on the training data, since there are none for validation");
    }
    let identity =
        Identity { physics: settings.clone(), design: design.clone(), data: splits.digest(), backend: B::describe() };
    let folder = RunFolder::open(out, start)?;
    let state = match start {
        Start::New => State::new(identity, Position::new(initial.clone()), initial, Partition::default()),
        Start::Resume => State::resume(
            &RunFolder::checkpoint(out, monitor)?,
            identity,
            [initial.len(); 2],
            Partition::default(),
            &config.document,
            monitor,
        )?,
    };
    let training = Training::<B> { settings: &settings, design, splits, windows, order, device, monitor };
    Run::new(folder, state, started, monitor).finish(&training)
}

impl<B: Kernels> Training<'_, B> {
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

impl<B: Kernels> Learner for Training<'_, B> {
    type Subject = Identity;
    type Outcome = (Summary, Findings);

    fn step(&self, step: usize, position: &mut Position) -> Result<Step> {
        let Settings { seed, data, train, .. } = self.settings;
        let (all, ranks) = (self.order.batch(*seed, step), world());
        let rows = ranks.own(&all);
        let windows = Vec::from_iter(rows.iter().map(|&row| self.windows[row]));
        let initial = Vec::from_iter(rows.iter().map(|&row| self.initial(row, step)));
        let network = Network::<B>::new(self.design, &position.parameters, true, &self.device);
        let loss = Loss { mode: train.loss, steps: data.window - 1, count: all.len() }
            .differentiate(&network, &windows, &initial);
        let mut gradient = network.gradient();
        let penalty = if ranks.rank == 0 { self.penalise(&position.parameters, &mut gradient) } else { 0.0 };
        let ([loss], norm) = (ranks.total([loss + penalty]), reduce(&mut gradient, &Partition::default(), step)?);
        let rate = train.learning_rate * scheduled(train.schedule, step, train.warmup_steps, train.steps);
        Adam { scale: clipping(norm, train.max_grad_norm), ..Adam::new(rate) }.update(position, 0, &gradient, step);
        let statistics = json!({ "loss": loss, "learning_rate": rate, "grad_norm": norm });
        Ok(Step { statistics, status: format!("loss {loss:.3}"), diagnosis: None })
    }

    fn validate(&self, state: &mut State<Identity>, _: &RunFolder) -> Result<Verdict> {
        let network = Network::<B>::new(self.design, &state.position.parameters, false, &self.device);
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
        Ok(Verdict { score, statistics, status: format!("error {error:.3} ({s:.2} K, {q:.2} g/kg), {stability}") })
    }

    fn keep(&self, best: &[f32], folder: &Path) -> Result<()> {
        self.design.save(best, &folder.join(FILE))
    }

    fn selection_split(&self) -> Split {
        self.splits.latest(Split::Validation).0
    }

    fn conclude(&self, run: &Run<Identity>) -> Result<(Summary, Findings)> {
        let (header, network) =
            (&run.state.header, Network::<B>::new(self.design, &run.state.best, false, &self.device));
        if header.best().is_some_and(|(_, score)| score >= UNSTABLE) {
            self.monitor.warning(
                "no step stayed within `eval.bounds` in its long run, so the most accurate is kept. \
                 Try a longer `data.window`, more `train.steps`, or `model.relaxation_days`.",
            );
        }
        let split = self.splits.latest(Split::Test).0;
        let findings = Findings::of(&network, self.splits, split, &self.settings.eval, self.monitor)?;
        run.folder.write(EVALUATION, |path| findings.save(path))?;
        let mut summary = findings.summary(header.exposure(split), header.best_step(), header.step, run.seconds());
        summary.diagnostics.picked_on_train = header.picked_on_train;
        run.folder.conclude(&summary, "Column physics", || super::eval::sections(&findings))?;
        Ok((summary, findings))
    }
}
