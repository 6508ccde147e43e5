//! The training loop: steps, validation, checkpoints and stopping, for language models and column physics alike.

use std::path::Path;
use std::time::Instant;

use serde_json::{Value, json};

use super::checkpoint::{Checkpoint, CheckpointHeader, StepScore};
use super::reward_problems::RewardWatch;
use super::rollout_log::{self, ROLLOUTS_FILE};
use super::run_dir::{CHECKPOINT_FILE, RunDir};
use super::run_identity::RunIdentity;
use super::step_metrics::StepMetrics;
use crate::distributed::world;
use crate::optim::{OptimizerState, StateVector};
use crate::task::Split;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::monitor::{Monitor, Stage, check_stop};

/// What the loop trains. It owns the parameters, through its optimiser.
pub trait TrainTask {
    type Identity: RunIdentity;
    /// What a finished run returns.
    type Outcome;

    /// Writes what belongs in the run's folder from the start. Only the main rank calls it.
    fn begin(&self, _run_dir: &Path) -> Result<()> {
        Ok(())
    }

    /// Takes this step, counted from 1. If it fails, the optimiser's state is as it was.
    fn step(&mut self, step: usize) -> Result<StepMetrics>;

    fn optimizer(&self) -> &dyn OptimizerState;

    /// Returns whether this step is validated, whatever `train.eval_every` says.
    fn always_validates(&self, _step: usize) -> bool {
        false
    }

    /// Scores the current parameters, at `header.step`.
    fn validate(&self, header: &mut CheckpointHeader<Self::Identity>, run_dir: &RunDir) -> Result<ValidationResult>;

    /// Saves the best flat parameters in the form in which they are used. Only the main rank calls it.
    fn save_best(&self, best: &[f32], run_dir: &Path) -> Result<()>;

    /// Stands in for [`Self::save_best`] while no step has beaten step 0.
    fn save_initial(&self, initial: &[f32], run_dir: &Path) -> Result<()> {
        self.save_best(initial, run_dir)
    }

    /// Returns the rows that [`Self::validate`] scores.
    fn selection_split(&self) -> Split;

    /// Runs the final test on the best parameters, and writes the summary and the report.
    fn finish(&self, run: &TrainLoop<Self::Identity>) -> Result<Self::Outcome>;
}

/// What a task reports of a validation.
pub struct ValidationResult {
    /// Picks the best step.
    pub score: f64,
    /// An object for `metrics.jsonl`.
    pub metrics: Value,
    /// A few words for the user.
    pub status: String,
}

pub struct TrainLoop<'a, I> {
    pub run_dir: RunDir,
    pub checkpoint: Checkpoint<I>,
    started: Instant,
    /// The time that was spent before the run was resumed.
    earlier_seconds: f64,
    /// Whether no step has succeeded since the newest checkpoint was saved. If the next step diverges, that checkpoint
    /// holds the parameters that made it diverge.
    is_checkpoint_untested: bool,
    monitor: &'a dyn Monitor,
}

impl<'a, I: RunIdentity> TrainLoop<'a, I> {
    pub fn new(run_dir: RunDir, checkpoint: Checkpoint<I>, started: Instant, monitor: &'a dyn Monitor) -> Self {
        let earlier_seconds = checkpoint.header.seconds;
        Self { run_dir, checkpoint, started, earlier_seconds, is_checkpoint_untested: false, monitor }
    }

    /// Takes the run from its checkpoint to its end. If it must stop, it saves itself first.
    pub fn run<T: TrainTask<Identity = I>>(mut self, task: &mut T) -> Result<T::Outcome> {
        self.check_ranks_agree()?;
        // In this order, a folder with a checkpoint always has the config that resumes it.
        self.run_dir.write_config(&self.checkpoint.header.identity)?;
        self.checkpoint.save(&self.run_dir.file(CHECKPOINT_FILE), task.optimizer())?;
        self.run_dir.rewind(self.checkpoint.header.metrics_bytes)?;
        self.run_dir.write(ROLLOUTS_FILE, |path| rollout_log::rewind(path, self.checkpoint.header.step))?;
        self.save_best(task)?;
        match self.train_and_finish(task) {
            Ok(outcome) => Ok(outcome),
            Err(error) => Err(self.save_after_error(error, task)),
        }
    }

    pub fn seconds(&self) -> f64 {
        self.earlier_seconds + self.started.elapsed().as_secs_f64()
    }

    fn train_and_finish<T: TrainTask<Identity = I>>(&mut self, task: &mut T) -> Result<T::Outcome> {
        self.run_dir.write("", |path| task.begin(path))?;
        self.take_steps(task)?;
        self.save_checkpoint(task)?;
        task.finish(self)
    }

    /// Saves what can be saved, and returns the error to report.
    fn save_after_error(&mut self, error: Error, task: &impl TrainTask) -> Error {
        if error.kind() == ErrorKind::Diverged {
            if self.is_checkpoint_untested {
                self.run_dir.restore_checkpoint_backup();
            }
            return error;
        }
        // Other ranks may be anywhere, and cannot be asked to save. The latest checkpoint stands.
        if world().size > 1 {
            return error;
        }
        let saved = self.save_checkpoint(task);
        if error.kind() != ErrorKind::Interrupted {
            return error;
        }
        if let Err(save_error) = saved {
            return save_error;
        }
        let step = self.checkpoint.header.step;
        let path = self.run_dir.file(CHECKPOINT_FILE);
        Error::interrupted(format!("stopped after step {step} and saved in {}; go on with --resume", path.display()))
    }

    /// Each rank has read its own copy of the inputs, and these must be the same.
    fn check_ranks_agree(&self) -> Result<()> {
        let check = |description: &str, value: Value| match world().first_mismatching_rank(value.to_string().as_bytes())
        {
            Some(rank) => Err(Error::input(
                format!("rank {rank}"),
                format!("its {description} are not those of rank 0"),
                "give all ranks the same files, best on a shared file system",
            )),
            None => Ok(()),
        };
        let header = &self.checkpoint.header;
        for input in header.identity.inputs() {
            check(input.description, json!(input.digest))?;
        }
        check("checkpoints", json!(header.step))
    }

    /// The state changes only when a step or a validation is complete, so it can be saved wherever work is stopped.
    fn take_steps(&mut self, task: &mut impl TrainTask<Identity = I>) -> Result<()> {
        let config = self.checkpoint.header.identity.loop_config();
        if config.warmup_steps >= config.steps.max(1) {
            self.monitor.warning(
                "`train.warmup_steps` is not below the run's steps, so the learning rate never reaches its height",
            );
        }
        let first_step = self.checkpoint.header.step;
        let mut reward_watch = RewardWatch::default();
        let mut best_and_worst_replies: Option<String> = None;
        let mut status = String::new();
        loop {
            let header = &self.checkpoint.header;
            let steps_done = header.step;
            let is_last = steps_done == config.steps;
            let is_validated = header.scores.last().is_some_and(|last| last.step == steps_done);
            self.monitor.progress(Stage::Train(&status), steps_done as u64, config.steps as u64);
            let is_due = steps_done.is_multiple_of(config.eval_every) || is_last || task.always_validates(steps_done);
            if is_due && !is_validated {
                if let Some(lines) = best_and_worst_replies.take() {
                    self.monitor.note(&lines);
                }
                self.validate(task)?;
            }
            if is_last {
                return Ok(());
            }
            if self.checkpoint.header.should_stop_early() {
                let best_step = self.checkpoint.header.best_step();
                self.monitor.progress(Stage::Train(""), steps_done as u64, steps_done as u64);
                self.monitor.note(&format!("Stopping early: the score has not improved since step {best_step}"));
                return Ok(());
            }
            if steps_done.is_multiple_of(config.checkpoint_every) && steps_done > first_step {
                self.save_checkpoint(task)?;
                self.is_checkpoint_untested = true;
            }
            check_stop(self.monitor)?;

            let step = steps_done + 1;
            let outcome = task.step(step)?;
            self.checkpoint.header.step = step;
            self.is_checkpoint_untested = false;
            self.log(json!({ "step": step }), outcome.metrics.clone())?;
            self.run_dir.write(ROLLOUTS_FILE, |path| rollout_log::append(path, &outcome.saved_groups))?;
            self.checkpoint.header.flat_steps += usize::from(outcome.flat_reward_advice.is_some());
            reward_watch.observe(step, &outcome, self.monitor);
            best_and_worst_replies = outcome.best_and_worst_replies;
            status = outcome.status;
        }
    }

    fn validate(&mut self, task: &impl TrainTask<Identity = I>) -> Result<()> {
        let ValidationResult { score, metrics, status } = task.validate(&mut self.checkpoint.header, &self.run_dir)?;
        let step = self.checkpoint.header.step;
        let split = task.selection_split();
        self.log(json!({ "step": step, "split": split }), metrics)?;
        self.checkpoint.header.scores.push(StepScore { step, score });
        self.checkpoint.header.picked_on_train = split == Split::Train;

        let is_best = step > 0 && self.checkpoint.header.best_step() == step;
        let remark = if is_best { " (best so far)" } else { "" };
        self.monitor.note(&format!("Step {step:<3} {split} {status}{remark}"));
        if is_best {
            self.checkpoint.best = task.optimizer().vector(StateVector::Parameters).into_owned();
            self.save_best(task)?;
        }
        Ok(())
    }

    fn save_best(&self, task: &impl TrainTask) -> Result<()> {
        let Some(best) = self.checkpoint.gather_best() else { return Ok(()) };
        self.run_dir.write("", |path| match self.checkpoint.header.best_step() {
            0 => task.save_initial(&best, path),
            _ => task.save_best(&best, path),
        })
    }

    /// Adds the entries of `metrics` that are not null to `line`, and appends it to `metrics.jsonl`. The loop's own
    /// keys keep their meaning, whatever an objective logs.
    fn log(&self, mut line: Value, metrics: Value) -> Result<()> {
        if let Value::Object(metrics) = metrics {
            for (name, value) in metrics {
                if !value.is_null() {
                    let is_reserved = name == "step" || name == "split";
                    line[if is_reserved { format!("objective_{name}") } else { name }] = value;
                }
            }
        }
        self.run_dir.log(&line)
    }

    fn save_checkpoint(&mut self, task: &impl TrainTask) -> Result<()> {
        self.checkpoint.header.metrics_bytes = self.run_dir.sync_metrics()?;
        self.checkpoint.header.seconds = self.seconds();
        self.run_dir.back_up_checkpoint();
        self.checkpoint.save(&self.run_dir.file(CHECKPOINT_FILE), task.optimizer())
    }
}
