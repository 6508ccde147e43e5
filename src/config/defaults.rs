//! The `[defaults]` section of a run's `config.toml`.
//!
//! That file has every key filled in. The section repeats those that Temper chose from other keys or from the data. While
//! such a key still has the value listed there, it counts as unset, and so follows whatever it depends on.

use toml::{Table, Value};

use super::Settings;

pub const SECTION: &str = "defaults";

const COMMENT: &str = "# Temper chose these values. While a key above has the value listed here, it follows the keys \
    and the data\n# that it depends on.\n";

/// Keys whose default follows from the config's other keys alone.
const FROM_KEYS: &[&str] = &[
    "adapter.targets",
    "adapter.alpha",
    "adapter.threshold",
    "method.temperature",
    "method.baseline",
    "method.entropy",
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

/// The kinds, and keys whose default is settled once the task, its data or the model is known.
const FROM_TASK: &[&str] = &[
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
];

fn dependent_keys() -> impl Iterator<Item = &'static str> {
    FROM_TASK.iter().chain(FROM_KEYS).copied()
}

/// The value of a key such as `train.steps`.
pub fn get<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    let (section, name) = key.split_once('.')?;
    table.get(section)?.get(name)
}

pub fn remove(table: &mut Table, key: &str) -> Option<Value> {
    let (section, name) = key.split_once('.')?;
    table.get_mut(section)?.as_table_mut()?.remove(name)
}

/// The keys with a dependent default that `table` leaves unset.
pub fn unset_keys(table: &Table) -> Vec<&'static str> {
    dependent_keys().filter(|key| get(table, key).is_none()).collect()
}

/// The section for `keys`, whose values are in the filled-in `table`.
fn section<'a>(table: &Table, keys: impl IntoIterator<Item = &'a str>) -> Table {
    let mut section = Table::new();
    for key in keys {
        if let Some(value) = get(table, key) {
            section.insert(key.to_owned(), value.clone());
        }
    }
    section
}

/// That section as the end of a TOML file.
pub fn to_toml(table: &Table, keys: &[&str]) -> Result<String, toml::ser::Error> {
    let file = Table::from_iter([(SECTION.to_owned(), section(table, keys.iter().copied()).into())]);
    Ok(format!("\n{COMMENT}{}", toml::to_string(&file)?))
}

/// Takes the section out of `table`, with every key that still has the value listed in it. Returns the section, if there
/// was one.
pub fn release(table: &mut Table, is_run_config: bool) -> Option<Table> {
    let recorded = match table.get(SECTION) {
        Some(Value::Table(section)) => section.clone(),
        None if is_run_config => inferred_section(table)?,
        _ => return None,
    };
    table.remove(SECTION);
    for key in dependent_keys() {
        if get(table, key) == recorded.get(key) {
            remove(table, key);
        }
    }
    Some(recorded)
}

/// For the config of a run that was stored without the section: the keys that have their default.
fn inferred_section(table: &Table) -> Option<Table> {
    let mut unset = table.clone();
    for key in FROM_KEYS {
        remove(&mut unset, key);
    }
    let mut settings: Settings = unset.clone().try_into().ok()?;
    settings.fit_defaults(&unset);
    settings.method.fill_in_defaults(settings.task.kind);
    Some(section(&Table::try_from(settings).ok()?, FROM_KEYS.iter().copied()))
}
