//! What identifies a run, and what may change when it is resumed.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::ConfigFile;
use crate::optim::Schedule;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

pub const START_ANEW: &str = "start a new run in another folder with --out";

/// A run's settings, with digests of everything that it reads. A checkpoint stores it, and resuming compares it.
pub trait RunIdentity: Serialize + DeserializeOwned {
    type Settings: Serialize;

    /// The command that trains such a run.
    const COMMAND: &'static str;

    /// The keys that may change when a run is resumed. What their paths point to is compared by content.
    const FREE_KEYS: &'static [&'static str];

    fn settings(&self) -> &Self::Settings;

    /// Returns the run's `config.toml`.
    fn to_toml(&self) -> std::result::Result<String, toml::ser::Error>;

    fn loop_config(&self) -> LoopConfig;

    /// Returns the backend as [`DeviceInfo::describe`](crate::backend::DeviceInfo::describe) gives it.
    fn backend(&self) -> &str;

    /// Whether `score` is a better validation score than `other`.
    fn is_better(&self, score: f64, other: f64) -> bool;

    fn inputs(&self) -> Vec<InputDigest<'_>>;
}

/// The keys of `[train]` that the loop itself follows.
pub struct LoopConfig {
    pub steps: usize,
    pub eval_every: usize,
    pub checkpoint_every: usize,
    pub patience: Option<usize>,
    pub schedule: Schedule,
    pub warmup_steps: usize,
}

/// The digest of something that a run reads.
pub struct InputDigest<'a> {
    /// The config key that names it.
    pub key: &'static str,
    /// A plural noun for messages, such as "rows".
    pub description: &'static str,
    /// `None` in a checkpoint that was stored without this digest.
    pub digest: Option<&'a str>,
}

/// Refuses to resume the run `saved` as `current` if a setting or an input has changed that may not.
pub fn check_same_run<I: RunIdentity>(
    saved: &I,
    current: &I,
    checkpoint: &std::path::Path,
    config: &ConfigFile,
) -> Result<()> {
    if let Some(change) = first_change::<I>("", &json!(saved.settings()), &json!(current.settings())) {
        let problem = format!("it is {}, but the run was started with {}", change.new, change.old);
        return Err(config.error(
            &change.key,
            problem,
            format!("resume with the run's own config.toml, or {START_ANEW}"),
        ));
    }
    for (old, new) in saved.inputs().into_iter().zip(current.inputs()) {
        if old.digest.is_some() && old.digest != new.digest {
            let problem = format!("the {} are not those that {} was made with", old.description, checkpoint.display());
            return Err(config.error(old.key, problem, format!("restore them, or {START_ANEW}")));
        }
    }
    Ok(())
}

/// Warns of changes that a resumed run allows, but that keep it from ending as an unbroken run would.
pub fn warn_of_allowed_changes<I: RunIdentity>(saved: &I, current: &I, monitor: &dyn Monitor) {
    if saved.backend() != current.backend() {
        let backend = saved.backend();
        monitor.warning(&format!("the run began on {backend}, so its bits will differ from those of an unbroken run"));
    }
    let LoopConfig { steps, schedule, .. } = current.loop_config();
    if saved.loop_config().steps != steps && schedule.depends_on_total_steps() {
        monitor
            .warning("the schedule is stretched to the new length, so the learning rate jumps where the run resumes");
    }
}

struct ChangedKey {
    key: String,
    old: Value,
    new: Value,
}

/// Returns the first key at or below `key` whose value differs and may not.
fn first_change<I: RunIdentity>(key: &str, old: &Value, new: &Value) -> Option<ChangedKey> {
    if let Value::Object(fields) = old {
        return fields.iter().find_map(|(name, old)| {
            let child = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
            first_change::<I>(&child, old, &new[name])
        });
    }
    if old == new || I::FREE_KEYS.contains(&key) {
        return None;
    }
    Some(ChangedKey { key: key.to_owned(), old: old.clone(), new: new.clone() })
}
