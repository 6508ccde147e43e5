//! The checkpoint: all that a run needs to go on exactly where it was.
//!
//! Random draws are keyed by the step, so no generator's state is saved. The vectors are stored whole, so a checkpoint
//! suits any number of ranks.

use std::borrow::Cow;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::run_identity::{RunIdentity, START_ANEW, check_same_run, warn_of_allowed_changes};
use crate::checkpoint::tensor_file::{self, LazyVector};
use crate::config::ConfigFile;
use crate::distributed::{ParamPartition, is_main_process};
use crate::optim::{OptimizerState, StateVector};
use crate::task::{Exposure, Split};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

const VERSION: u64 = 1;

/// The names of the file's tensors.
const PARAMETERS: &str = "parameters";
const BEST: &str = "best";
const FIRST_MOMENT: &str = "mean";
const SECOND_MOMENT: &str = "spread";

/// The state of the loop. The file also holds the optimiser's state, which the optimiser itself owns.
pub struct Checkpoint<I> {
    pub header: CheckpointHeader<I>,
    /// This rank's flat parameters at the best step. At step 0 they give exactly the base model.
    pub best: Vec<f32>,
    partition: ParamPartition,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckpointHeader<I> {
    pub identity: I,
    /// The steps taken.
    pub step: usize,
    /// The validation scores so far.
    pub scores: Vec<StepScore>,
    /// The score of `adapter.start`, in a checkpoint whose step 0 has the base model's score in place of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_score: Option<f64>,
    /// Whether any later step is better than step 0, which cannot give all of the run's labels.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub passes_over_step_0: bool,
    /// What a reply that breaks the grader is worth: the lowest score of any validation so far, and at most 0.
    #[serde(default)]
    pub failure_score: f64,
    /// Whether the scores are of training rows, for want of validation rows.
    #[serde(default)]
    pub picked_on_train: bool,
    /// The steps in which the rewards did not vary.
    #[serde(default)]
    pub flat_steps: usize,
    /// How much of `metrics.jsonl` belongs to these steps.
    pub metrics_bytes: u64,
    pub seconds: f64,
}

/// One validation. It is stored as the pair `[step, score]`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "(usize, f64)", into = "(usize, f64)")]
pub struct StepScore {
    pub step: usize,
    pub score: f64,
}

impl From<(usize, f64)> for StepScore {
    fn from((step, score): (usize, f64)) -> Self {
        Self { step, score }
    }
}

impl From<StepScore> for (usize, f64) {
    fn from(StepScore { step, score }: StepScore) -> Self {
        (step, score)
    }
}

impl<I: RunIdentity> CheckpointHeader<I> {
    /// Reads the header alone.
    pub fn read(path: &Path) -> Result<Self> {
        tensor_file::read_header(path, VERSION, START_ANEW)
            .map_err(|error| other_kind_of_run::<I>(path).unwrap_or(error))
    }

    /// Returns the first validation with the best score.
    pub fn best(&self) -> Option<StepScore> {
        let better = |best: StepScore, other: StepScore| {
            if self.identity.is_better(other.score, best.score) { other } else { best }
        };
        let num_passed_over = usize::from(self.passes_over_step_0 && self.scores.len() > 1);
        self.scores.iter().copied().skip(num_passed_over).reduce(better)
    }

    pub fn best_step(&self) -> usize {
        self.best().map_or(0, |best| best.step)
    }

    /// Whether `train.patience` validations in a row have not beaten the best.
    pub fn should_stop_early(&self) -> bool {
        let Some(patience) = self.identity.loop_config().patience else { return false };
        let best_step = self.best_step();
        self.scores.iter().filter(|validation| validation.step > best_step).count() >= patience
    }

    /// Puts any [`Self::start_score`] in the place of the base model's score.
    pub fn make_start_step_0(&mut self) {
        let Some(score) = self.start_score.take() else { return };
        // While the base model led, the parameters of no other step were kept.
        if self.best_step() == 0 {
            self.scores.truncate(1);
        }
        if let Some(first) = self.scores.first_mut() {
            first.score = score;
        }
    }

    /// Returns what the rows of `split` had to do with the best step.
    pub fn exposure(&self, split: Split) -> Exposure {
        match split {
            Split::Test => Exposure::HeldOut,
            Split::Validation => Exposure::PickedAmong(self.scores.len().saturating_sub(1)),
            Split::Train => Exposure::TrainedOn,
        }
    }
}

impl<I: RunIdentity> Checkpoint<I> {
    /// Returns the state of a new run. `base` holds the flat parameters that stand for step 0.
    pub fn new(identity: I, base: Vec<f32>, partition: ParamPartition) -> Self {
        let header = CheckpointHeader {
            identity,
            step: 0,
            scores: Vec::new(),
            start_score: None,
            passes_over_step_0: false,
            failure_score: 0.0,
            picked_on_train: false,
            flat_steps: 0,
            metrics_bytes: 0,
            seconds: 0.0,
        };
        Self { header, best: base, partition }
    }

    /// Reads a checkpoint, if it is of the same run as `identity`, and restores `optimizer` from it.
    pub fn resume(
        path: &Path,
        identity: I,
        optimizer: &mut dyn OptimizerState,
        partition: ParamPartition,
        config: &ConfigFile,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let saved = CheckpointHeader::<I>::read(path)?;
        check_same_run(&saved.identity, &identity, path, config)?;
        if identity.loop_config().steps < saved.step {
            let problem = format!("the run has already taken {} steps", saved.step);
            return Err(config.error("train.steps", problem, "ask for at least as many"));
        }
        warn_of_allowed_changes(&saved.identity, &identity, monitor);

        let mut file = tensor_file::read::<Value>(path, VERSION, START_ANEW)?;
        let mut take_local = |name: &str, len: usize| -> Result<Vec<f32>> {
            Ok(partition.local_shard(file.take(name, len + partition.num_remote_params())?))
        };
        for (name, vector) in [
            (PARAMETERS, StateVector::Parameters),
            (FIRST_MOMENT, StateVector::FirstMoment),
            (SECOND_MOMENT, StateVector::SecondMoment),
        ] {
            optimizer.restore(vector, take_local(name, optimizer.vector_len(vector))?);
        }
        let best = take_local(BEST, optimizer.vector_len(StateVector::Parameters))?;
        Ok(Self { header: CheckpointHeader { identity, ..saved }, best, partition })
    }

    /// Writes the checkpoint. All ranks must call this, and the main one writes.
    pub fn save(&self, path: &Path, optimizer: &dyn OptimizerState) -> Result<()> {
        let mut gathered = Vec::new();
        // Each vector is copied from the device only while it is hashed or written, so at most one copy exists at a
        // time.
        let state =
            |name, vector| LazyVector::new(name, optimizer.vector_len(vector), move || optimizer.vector(vector));
        let mut vectors = vec![
            state(PARAMETERS, StateVector::Parameters),
            LazyVector::from_slice(BEST, &self.best),
            state(FIRST_MOMENT, StateVector::FirstMoment),
            state(SECOND_MOMENT, StateVector::SecondMoment),
        ];
        if self.partition.is_sharded() {
            for vector in &vectors {
                if let Some(whole) = self.partition.gather_to_main(&vector.values()) {
                    gathered.push((vector.name, whole.into_owned()));
                }
            }
            vectors = gathered.iter().map(|(name, values)| LazyVector::from_slice(name, values)).collect();
        }
        if !is_main_process() {
            return Ok(());
        }
        tensor_file::write_lazily(path, VERSION, &self.header, &vectors)
    }

    /// Gathers the best parameters of all ranks. All ranks must call this, and only the main one gets them.
    pub fn gather_best(&self) -> Option<Cow<'_, [f32]>> {
        self.partition.gather_to_main(&self.best)
    }
}

/// Returns an error that says so, if a header that could not be read is whole and belongs to the other kind of run.
fn other_kind_of_run<I: RunIdentity>(path: &Path) -> Option<Error> {
    let header: Value = tensor_file::read::<Value>(path, VERSION, START_ANEW).ok()?.header;
    let (description, command) = match header["identity"]["settings"].get("task") {
        Some(_) => ("a language model", "temper train"),
        None => ("column physics", "temper physics train"),
    };
    if command == I::COMMAND {
        return None;
    }
    let help = format!("resume it with `{command}` and its own config.toml, or {START_ANEW}");
    Some(Error::input(path.display(), format!("this is a checkpoint of {description}"), help))
}

/// Refuses a checkpoint that is not whole.
pub fn verify(path: &Path) -> Result<()> {
    tensor_file::read::<Value>(path, VERSION, START_ANEW).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::LmIdentity;

    #[test]
    fn a_stored_start_score_never_makes_a_step_the_best_whose_parameters_were_not_kept() {
        let best_with_base_score = |base_score: f64| {
            let identity = serde_json::json!({ "settings": {}, "model": "", "data": "", "experts": "", "backend": "" });
            let header = serde_json::json!({
                "identity": identity,
                "step": 4,
                "scores": [[0, base_score], [4, 0.6]],
                "start_score": 0.55,
                "metrics_bytes": 0,
                "seconds": 0.0,
            });
            let mut header: CheckpointHeader<LmIdentity> = serde_json::from_value(header).unwrap();
            header.make_start_step_0();
            header.best()
        };
        assert_eq!(best_with_base_score(0.85), Some(StepScore { step: 0, score: 0.55 }));
        assert_eq!(best_with_base_score(0.1), Some(StepScore { step: 4, score: 0.6 }));
    }
}
