//! All that a run needs to go on exactly where it was. Random draws are keyed by the step, so they need no state.

use std::borrow::Cow;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::vectors;
use crate::config::{Document, Schedule};
use crate::distributed::Partition;
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::search::Position;
use crate::task::{Exposure, Split};

const VERSION: u64 = 1;
const START_ANEW: &str = "start a new run in another folder with --out";

/// What a run is a run of.
pub trait Subject: Serialize + DeserializeOwned {
    type Settings: Serialize;

    /// The command that trains it.
    const COMMAND: &'static str;

    /// Keys that may change when a run is resumed. What the paths point to is compared by content.
    const FREE_KEYS: &'static [&'static str];

    fn settings(&self) -> &Self::Settings;

    /// The run's `config.toml`.
    fn to_toml(&self) -> std::result::Result<String, toml::ser::Error>;

    fn pace(&self) -> Pace;

    /// As [`Hardware::describe`](crate::backend::Hardware::describe) gives it.
    fn backend(&self) -> &str;

    fn is_better(&self, score: f64, other: f64) -> bool;

    /// What the run reads: for each the key that names it, a plural for messages, and a digest. A checkpoint
    /// that was stored without one of the digests has `None` for it.
    fn inputs(&self) -> Vec<(&'static str, &'static str, Option<&str>)>;
}

/// The keys of `[train]` that the loop itself follows.
pub struct Pace {
    pub steps: usize,
    pub eval_every: usize,
    pub checkpoint_every: usize,
    pub patience: Option<usize>,
    pub schedule: Schedule,
    pub warmup_steps: usize,
}

pub struct State<S> {
    pub header: Header<S>,
    pub position: Position,
    /// The parameters of `best_step`. At step 0 they give exactly the base model.
    pub best: Vec<f32>,
    /// Of all these vectors. A checkpoint has them whole, so it suits any number of ranks.
    partition: Partition,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Header<S> {
    pub identity: S,
    /// Steps taken.
    pub step: usize,
    /// Validation scores so far, as step and score.
    pub scores: Vec<(usize, f64)>,
    /// That of `adapter.start`, in a checkpoint whose step 0 has the base model's score in place of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_score: Option<f64>,
    /// What a reply that breaks the grader is worth: the lowest score of any validation so far, and at most 0.
    #[serde(default)]
    pub failure_score: f64,
    /// Whether the scores are of training rows, for want of validation rows.
    #[serde(default)]
    pub picked_on_train: bool,
    /// Steps in which the rewards did not vary.
    #[serde(default)]
    pub flat_steps: usize,
    /// How much of `metrics.jsonl` belongs to these steps.
    pub metrics_bytes: u64,
    pub seconds: f64,
}

impl<S: Subject> Header<S> {
    /// The first step with the best validation score.
    pub fn best(&self) -> Option<(usize, f64)> {
        self.scores
            .iter()
            .copied()
            .reduce(|best, other| if self.identity.is_better(other.1, best.1) { other } else { best })
    }

    /// Whether `train.patience` validations in a row have not beaten the best.
    pub fn has_stalled(&self) -> bool {
        self.identity.pace().patience.is_some_and(|patience| {
            let best = self.best_step();
            self.scores.iter().filter(|&&(step, _)| step > best).count() >= patience
        })
    }

    /// Puts any [`Self::start_score`] in the place of the base model's.
    pub fn make_start_step_0(&mut self) {
        let Some(score) = self.start_score.take() else { return };
        // While the base model led, the parameters of no other step were kept.
        if self.best_step() == 0 {
            self.scores.truncate(1);
        }
        if let Some((_, first)) = self.scores.first_mut() {
            *first = score;
        }
    }

    /// What the rows of `split` had to do with the best step.
    pub fn exposure(&self, split: Split) -> Exposure {
        match split {
            Split::Test => Exposure::HeldOut,
            Split::Validation => Exposure::PickedAmong(self.scores.len().saturating_sub(1)),
            Split::Train => Exposure::TrainedOn,
        }
    }

    pub fn best_step(&self) -> usize {
        self.best().map_or(0, |(step, _)| step)
    }

    pub fn read(path: &Path) -> Result<Self> {
        vectors::read_header(path, VERSION, START_ANEW).map_err(|error| of_other_subject::<S>(path).unwrap_or(error))
    }
}

impl<S: Subject> State<S> {
    pub fn new(identity: S, position: Position, base: Vec<f32>, partition: Partition) -> Self {
        let header = Header {
            identity,
            step: 0,
            scores: Vec::new(),
            start_score: None,
            failure_score: 0.0,
            picked_on_train: false,
            flat_steps: 0,
            metrics_bytes: 0,
            seconds: 0.0,
        };
        Self { header, best: base, position, partition }
    }

    /// All ranks call it, and one writes.
    pub fn save(&self, path: &Path) -> Result<()> {
        let Self { header, position: Position { parameters, mean, spread }, best, partition } = self;
        let [Some(parameters), Some(best), Some(mean), Some(spread)] =
            [parameters, best, mean, spread].map(|own| partition.whole(own))
        else {
            return Ok(());
        };
        vectors::write(
            path,
            VERSION,
            header,
            &[("parameters", &parameters), ("best", &best), ("mean", &mean), ("spread", &spread)],
        )
    }

    /// The best parameters of all ranks, for the one that writes.
    pub fn whole_best(&self) -> Option<Cow<'_, [f32]>> {
        self.partition.whole(&self.best)
    }

    /// The saved state, if it is that of the same work as `identity`. The moments cover `moved` of its `len` parameters.
    pub fn resume(
        path: &Path,
        identity: S,
        [len, moved]: [usize; 2],
        partition: Partition,
        config: &Document,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        Header::<S>::read(path)?;
        let mut stored = vectors::read::<Header<S>>(path, VERSION, START_ANEW)?;
        let saved = &stored.header.identity;
        if let Some((key, old, new)) = first_change(saved, &identity) {
            let remedy = format!("resume with the run's own config.toml, or {START_ANEW}");
            return Err(config.fault(&key, format!("it is {new}, but the run was started with {old}"), remedy));
        }
        for ((key, what, old), (.., new)) in saved.inputs().into_iter().zip(identity.inputs()) {
            if old.is_some() && old != new {
                let problem = format!("the {what} are not those that {} was made with", path.display());
                return Err(config.fault(key, problem, format!("restore them, or {START_ANEW}")));
            }
        }
        if identity.pace().steps < stored.header.step {
            let problem = format!("the run has already taken {} steps", stored.header.step);
            return Err(config.fault("train.steps", problem, "ask for at least as many"));
        }
        warn_of_other_course(saved, &identity, monitor);
        let mut take = |name, len| stored.take(name, len + partition.elsewhere()).map(|whole| partition.own(whole));
        let position = Position {
            parameters: take("parameters", len)?,
            mean: take("mean", moved)?,
            spread: take("spread", moved)?,
        };
        Ok(Self { position, best: take("best", len)?, header: Header { identity, ..stored.header }, partition })
    }
}

/// A refusal, if a header that could not be read is whole, and so is that of the other kind of run.
fn of_other_subject<S: Subject>(path: &Path) -> Option<Error> {
    let header: Value = vectors::read::<Value>(path, VERSION, START_ANEW).ok()?.header;
    let (what, command) = match header["identity"]["settings"].get("task") {
        Some(_) => ("a language model", "temper train"),
        None => ("column physics", "temper physics train"),
    };
    let remedy = format!("resume it with `{command}` and its own config.toml, or {START_ANEW}");
    (command != S::COMMAND).then(|| Error::input(path.display(), format!("this is a checkpoint of {what}"), remedy))
}

/// Of changes that a resumed run allows, but that keep it from ending as an unbroken one would.
fn warn_of_other_course<S: Subject>(old: &S, new: &S, monitor: &dyn Monitor) {
    if old.backend() != new.backend() {
        let backend = old.backend();
        monitor.warning(&format!("the run began on {backend}, so its bits will differ from those of an unbroken run"));
    }
    if old.pace().steps != new.pace().steps && new.pace().schedule != Schedule::Constant {
        monitor
            .warning("the schedule is stretched to the new length, so the learning rate jumps where the run resumes");
    }
}

/// The first key that differs and may not, with its old and new value.
fn first_change<S: Subject>(old: &S, new: &S) -> Option<(String, Value, Value)> {
    fn within<S: Subject>(key: String, old: &Value, new: &Value) -> Option<(String, Value, Value)> {
        match old {
            Value::Object(fields) => {
                fields.iter().find_map(|(name, old)| within::<S>(format!("{key}.{name}"), old, &new[name]))
            }
            _ => (old != new && !S::FREE_KEYS.contains(&&key[1..]))
                .then(|| (key[1..].to_owned(), old.clone(), new.clone())),
        }
    }
    within::<S>(String::new(), &serde_json::json!(old.settings()), &serde_json::json!(new.settings()))
}

/// Refuses a checkpoint that is not whole.
pub fn verify(path: &Path) -> Result<()> {
    vectors::read::<Value>(path, VERSION, START_ANEW).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::identity::Identity;

    #[test]
    fn a_stored_start_score_never_makes_a_step_the_best_whose_parameters_were_not_kept() {
        let stored = |base: f64| {
            let identity = serde_json::json!({ "settings": {}, "model": "", "data": "", "experts": "", "backend": "" });
            let header = serde_json::json!({
                "identity": identity,
                "step": 4,
                "scores": [[0, base], [4, 0.6]],
                "start_score": 0.55,
                "metrics_bytes": 0,
                "seconds": 0.0,
            });
            let mut header: Header<Identity> = serde_json::from_value(header).unwrap();
            header.make_start_step_0();
            header.best()
        };
        assert_eq!(stored(0.85), Some((0, 0.55)));
        assert_eq!(stored(0.1), Some((4, 0.6)));
    }
}
