//! The loop: steps, validation, checkpoints and stopping, for whatever is trained.

use std::path::Path;
use std::time::Instant;

use serde_json::{Value, json};

use super::folder::{CHECKPOINT, RunFolder};
use super::state::{State, Subject};
use crate::distributed::world;
use crate::error::{Error, ErrorKind, Result};
use crate::monitor::{Monitor, Stage, check_stop};
use crate::search::Position;
use crate::task::Split;

/// Steps in a row without any variation in the rewards after which the user is told. The first step alone is enough.
const PATIENCE: usize = 5;

/// What the loop trains.
pub trait Learner {
    type Subject: Subject;
    /// What a finished run returns.
    type Outcome;

    /// Writes what belongs in the folder from the start. Like [`Self::keep`], it is called on one rank only.
    fn begin(&self, _folder: &Path) -> Result<()> {
        Ok(())
    }

    /// Takes this step, counted from 1. If it fails, `position` is as it was.
    fn step(&self, step: usize, position: &mut Position) -> Result<Step>;

    fn validate(&self, state: &mut State<Self::Subject>, folder: &RunFolder) -> Result<Verdict>;

    /// Saves the best parameters in the form in which they are used.
    fn keep(&self, best: &[f32], folder: &Path) -> Result<()>;

    /// The same while no step has beaten step 0.
    fn keep_initial(&self, initial: &[f32], folder: &Path) -> Result<()> {
        self.keep(initial, folder)
    }

    /// The rows that [`Self::validate`] scores.
    fn selection_split(&self) -> Split {
        Split::Validation
    }

    fn conclude(&self, run: &Run<Self::Subject>) -> Result<Self::Outcome>;
}

/// What a learner tells of a step.
pub struct Step {
    /// For `metrics.jsonl`, which leaves out those that are null.
    pub statistics: Value,
    pub status: String,
    /// If the rewards did not vary: what happened, and what to try.
    pub diagnosis: Option<String>,
}

/// What it tells of a validation.
pub struct Verdict {
    /// Picks the best step.
    pub score: f64,
    pub statistics: Value,
    pub status: String,
}

pub struct Run<'a, S> {
    pub folder: RunFolder,
    pub state: State<S>,
    started: Instant,
    /// Spent before the run was resumed.
    earlier_seconds: f64,
    /// Whether no step has yet been taken from the newest checkpoint.
    is_unproven: bool,
    monitor: &'a dyn Monitor,
}

impl<'a, S: Subject> Run<'a, S> {
    pub fn new(folder: RunFolder, state: State<S>, started: Instant, monitor: &'a dyn Monitor) -> Self {
        Self { folder, earlier_seconds: state.header.seconds, state, started, is_unproven: false, monitor }
    }

    /// Takes the run from its state to its end. If it must stop, it saves itself first.
    pub fn finish<L: Learner<Subject = S>>(mut self, learner: &L) -> Result<L::Outcome> {
        self.check_ranks()?;
        // In this order, a folder with a checkpoint always has the config that resumes it.
        self.folder.write_config(&self.state.header.identity)?;
        self.state.save(&self.folder.file(CHECKPOINT))?;
        self.folder.rewind(self.state.header.metrics_bytes)?;
        self.keep(learner)?;
        let result = self
            .folder
            .write("", |folder| learner.begin(folder))
            .and_then(|()| self.take_steps(learner))
            .and_then(|()| self.checkpoint())
            .and_then(|()| learner.conclude(&self));
        result.or_else(|error| {
            let has_diverged = error.kind() == ErrorKind::Diverged;
            if has_diverged && self.is_unproven {
                self.folder.restore_previous();
            }
            // The latest checkpoint stands. Other ranks may be anywhere, and cannot be asked to save.
            if world().size > 1 || has_diverged {
                return Err(error);
            }
            let saved = self.checkpoint();
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
            let (path, step) = (self.folder.file(CHECKPOINT), self.state.header.step);
            saved.and(Err(Error::interrupted(format!(
                "stopped after step {step} and saved in {}; go on with --resume",
                path.display()
            ))))
        })
    }

    /// Each rank has read its own copy of the inputs.
    fn check_ranks(&self) -> Result<()> {
        let header = &self.state.header;
        let digests = header.identity.inputs().into_iter().map(|(_, what, digest)| (what, json!(digest)));
        for (what, own) in digests.chain([("checkpoints", json!(header.step))]) {
            if let Some(rank) = world().dissenter(own.to_string().as_bytes()) {
                let remedy = "give all ranks the same files, best on a shared file system";
                return Err(Error::input(
                    format!("rank {rank}"),
                    format!("its {what} are not those of rank 0"),
                    remedy,
                ));
            }
        }
        Ok(())
    }

    fn keep(&self, learner: &impl Learner) -> Result<()> {
        let Some(best) = self.state.whole_best() else { return Ok(()) };
        self.folder.write("", |folder| match self.state.header.best_step() {
            0 => learner.keep_initial(&best, folder),
            _ => learner.keep(&best, folder),
        })
    }

    /// The state changes only when a step or a validation is complete, so it can be saved wherever work is stopped.
    fn take_steps(&mut self, learner: &impl Learner<Subject = S>) -> Result<()> {
        let pace = self.state.header.identity.pace();
        if pace.warmup_steps >= pace.steps.max(1) {
            let warning =
                "`train.warmup_steps` is not below the run's steps, so the learning rate never reaches its height";
            self.monitor.warning(warning);
        }
        let (mut flat_steps, mut warned, mut status) = (0, false, String::new());
        let first = self.state.header.step;
        loop {
            let step = self.state.header.step;
            let is_due = |every: usize| step.is_multiple_of(every);
            let is_scored = self.state.header.scores.last().is_some_and(|&(scored, _)| scored == step);
            self.monitor.progress(Stage::Train(&status), step as u64, pace.steps as u64);
            if (is_due(pace.eval_every) || step == pace.steps) && !is_scored {
                self.validate(learner)?;
            }
            if step == pace.steps {
                return Ok(());
            }
            if self.state.header.has_stalled() {
                self.monitor.progress(Stage::Train(""), step as u64, step as u64);
                self.monitor.note(&format!(
                    "Stopping early: the score has not improved since step {}",
                    self.state.header.best_step()
                ));
                return Ok(());
            }
            if is_due(pace.checkpoint_every) && step > first {
                self.checkpoint()?;
                self.is_unproven = true;
            }
            check_stop(self.monitor)?;

            let outcome = learner.step(step + 1, &mut self.state.position)?;
            (self.state.header.step, self.is_unproven) = (step + 1, false);
            self.log(json!({ "step": step + 1 }), outcome.statistics)?;
            status = outcome.status;
            self.state.header.flat_steps += usize::from(outcome.diagnosis.is_some());
            flat_steps = if outcome.diagnosis.is_some() { flat_steps + 1 } else { 0 };
            if let Some(diagnosis) = outcome.diagnosis.filter(|_| !warned && (step == 0 || flat_steps == PATIENCE)) {
                self.monitor.warning(&format!("the rewards do not vary at step {}: {diagnosis}", step + 1));
                warned = true;
            }
        }
    }

    fn validate(&mut self, learner: &impl Learner<Subject = S>) -> Result<()> {
        let Verdict { score, statistics, status } = learner.validate(&mut self.state, &self.folder)?;
        let (step, split) = (self.state.header.step, learner.selection_split());
        self.log(json!({ "step": step, "split": split }), statistics)?;
        self.state.header.scores.push((step, score));
        self.state.header.picked_on_train = split == Split::Train;

        let is_best = step > 0 && self.state.header.best_step() == step;
        let remark = if is_best { " (best so far)" } else { "" };
        self.monitor.note(&format!("Step {step:<3} {split} {status}{remark}"));
        if is_best {
            self.state.best.clone_from(&self.state.position.parameters);
            self.keep(learner)?;
        }
        Ok(())
    }

    fn log(&self, mut line: Value, statistics: Value) -> Result<()> {
        let statistics = statistics.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        statistics.for_each(|(name, value)| line[name] = value.clone());
        self.folder.log(&line)
    }

    pub fn seconds(&self) -> f64 {
        self.earlier_seconds + self.started.elapsed().as_secs_f64()
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.state.header.metrics_bytes = self.folder.sync_metrics()?;
        self.state.header.seconds = self.seconds();
        self.folder.keep_previous();
        self.state.save(&self.folder.file(CHECKPOINT))
    }
}
