//! A run's own `config.toml`, and its `[defaults]` section.
//!
//! That file has every key filled in. The section repeats the keys that Temper chose from other keys or from the data.
//! While such a key still has the value listed there, it counts as unset, and so follows whatever it depends on.

use toml::{Table, Value};

use super::settings::Settings;
use super::unused_keys::remove_unused_keys;
use super::{dependent_defaults, dotted_key};

const SECTION: &str = "defaults";

const SECTION_COMMENT: &str = "# Temper chose these values. While a key above has the value listed here, it follows \
    the keys and the data\n# that it depends on.\n";

/// The keys whose default follows from the config's other keys alone.
const DEPEND_ON_KEYS: &[&str] = &[
    "adapter.targets",
    "adapter.alpha",
    "adapter.threshold",
    "method.samples",
    "method.temperature",
    "method.baseline",
    "method.entropy",
    "method.kl_direction",
    "method.normalize_rewards",
    "method.tie_break",
    "method.bounds",
    "method.min_deviation",
    "method.sigma",
    "method.packing",
    "method.too_long",
    "method.labels_only",
    "method.format_weight",
    "train.steps",
    "train.batch_size",
    "train.learning_rate",
    "train.eval_every",
    "train.checkpoint_every",
];

/// The kinds, and the keys whose default is known only once the task, its data, the model or the device is.
const DEPEND_ON_TASK: &[&str] = &[
    "task.kind",
    "task.input",
    "task.target",
    "task.prompt",
    "task.prefill",
    "task.labels",
    "task.ignore_case",
    "task.stop",
    "task.max_new_tokens",
    "task.timeout",
    "task.python",
    "task.memory_mb",
    "task.sandbox",
    "adapter.kind",
    "adapter.layers",
    "method.kind",
    "method.head_size",
    "method.beta",
    "method.top_k",
    "train.metric",
    "train.generate_rows",
    "train.micro_batch_tokens",
    "train.loss_chunk_tokens",
];

fn dependent_keys() -> impl Iterator<Item = &'static str> {
    DEPEND_ON_TASK.iter().chain(DEPEND_ON_KEYS).copied()
}

/// Returns the keys with a dependent default that `table` leaves unset.
pub fn unset_keys(table: &Table) -> Vec<&'static str> {
    dependent_keys().filter(|key| dotted_key::get(table, key).is_none()).collect()
}

impl Settings {
    /// Returns a TOML file with every key that is in use, and a `[defaults]` section that lists the `defaulted_keys`.
    pub fn to_toml(&self, defaulted_keys: &[&str]) -> Result<String, toml::ser::Error> {
        let mut table = Table::try_from(self)?;
        remove_unused_keys(self, &mut table);
        let mut defaults = Table::new();
        defaults.insert(SECTION.to_owned(), section_for(&table, defaulted_keys).into());
        Ok(format!("{}\n{SECTION_COMMENT}{}", toml::to_string(&table)?, toml::to_string(&defaults)?))
    }
}

/// Returns a `[defaults]` section that lists `keys` with their values in the filled-in `table`.
fn section_for(table: &Table, keys: &[&str]) -> Table {
    let mut section = Table::new();
    for &key in keys {
        if let Some(value) = dotted_key::get(table, key) {
            section.insert(key.to_owned(), value.clone());
        }
    }
    section
}

/// Removes the `[defaults]` section from `table` and returns it. A `defaults` that is no section stays, as an unknown
/// key.
pub fn take_section(table: &mut Table) -> Option<Table> {
    let section = table.get(SECTION).and_then(Value::as_table)?.clone();
    table.remove(SECTION);
    Some(section)
}

/// Returns the section for the config of a run that was stored without one: each key's default, given the other keys.
pub fn infer_section(table: &Table) -> Option<Table> {
    let mut without_dependent_keys = table.clone();
    for key in DEPEND_ON_KEYS {
        dotted_key::remove(&mut without_dependent_keys, key);
    }
    let mut settings: Settings = without_dependent_keys.clone().try_into().ok()?;
    dependent_defaults::fill_in(&mut settings, &without_dependent_keys);
    settings.method.fill_in_defaults(settings.task.kind);
    Some(section_for(&Table::try_from(settings).ok()?, DEPEND_ON_KEYS))
}

/// Removes from `table` every key that still has the value which the `[defaults]` section lists for it.
pub fn unset_unchanged_keys(table: &mut Table, section: &Table) {
    for key in dependent_keys() {
        if dotted_key::get(table, key) == section.get(key) {
            dotted_key::remove(table, key);
        }
    }
}
