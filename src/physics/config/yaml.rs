//! Reads a YAML config, which may use Temper's keys or those of OneScience's StableNN-Phys trainer.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use toml::Table;

use super::settings::Settings;
use crate::config::ConfigFile;
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;

/// What a config of the StableNN-Phys trainer asks for beyond Temper's settings. The key `data.file` marks such a config.
#[derive(Debug, Clone)]
pub struct StableNnPhysKeys {
    /// `paths.checkpoint`
    pub checkpoint: Option<PathBuf>,
    /// `paths.training_metrics`
    pub training_metrics: Option<PathBuf>,
    /// `train.paper_model`, which is only copied into the metrics.
    pub paper_model: Value,
    /// Whether the file sets `data.window`. That trainer has no such key, and takes the windows as its data have them.
    pub sets_window: bool,
}

impl StableNnPhysKeys {
    /// Takes the trainer's own keys out of `entries`, and turns `data.file` into `data.train`.
    fn take(entries: &mut Map<String, Value>, config_path: &Path, file: &ConfigFile) -> Result<Option<Self>> {
        let root = project_root(config_path);
        let mut take_path = |key: &str| match entries.shift_remove(key) {
            Some(Value::String(path)) => Ok(Some(root.join(path))),
            None | Some(Value::Null) => Ok(None),
            Some(_) => Err(file.error(key, "it is not a path", "write the name of one file")),
        };
        let Some(data_file) = take_path("data.file")? else { return Ok(None) };
        let checkpoint = take_path("paths.checkpoint")?;
        let training_metrics = take_path("paths.training_metrics")?;
        if entries.insert("data.train".to_owned(), json!(data_file.to_string_lossy())).is_some() {
            return Err(file.error("data.train", "`data.file` is set too", "keep one of them"));
        }
        // The losses of its epochs can be compared only if their rollouts are equally long.
        entries.entry("train.window_growth_steps").or_insert(json!(0));
        let paper_model = entries.shift_remove("train.paper_model").unwrap_or_default();
        Ok(Some(Self { checkpoint, training_metrics, paper_model, sets_window: entries.contains_key("data.window") }))
    }
}

/// Returns the folder that the trainer's paths are relative to: the one above `conf`, or else that of the config.
fn project_root(config_path: &Path) -> PathBuf {
    let dir = parent_dir(config_path);
    let dir = dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
    if dir.ends_with("conf") { parent_dir(&dir).to_owned() } else { dir }
}

/// Returns Temper's name for a dotted key of a YAML config, or `None` if the key has no effect.
fn temper_key<'a>(yaml_key: &'a str, defaults: &Map<String, Value>) -> Option<&'a str> {
    match yaml_key {
        "model.hidden_size" => Some("model.hidden"),
        "train.loss_mode" => Some("train.loss"),
        _ if defaults.contains_key(yaml_key) => Some(yaml_key),
        _ => None,
    }
}

/// Returns the top-level values and the values in each section, by dotted key.
fn flatten_sections(root: Map<String, Value>) -> Map<String, Value> {
    let mut entries = Map::new();
    for (name, value) in root {
        if let Value::Object(section) = value {
            entries.extend(section.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
        } else {
            entries.insert(name, value);
        }
    }
    entries
}

/// Parses `text` into the table that the equivalent TOML would give. Keys without effect become a warning in `file`.
pub fn parse(path: &Path, text: &str, file: &mut ConfigFile) -> Result<(Table, Option<StableNnPhysKeys>)> {
    let invalid = |cause: &dyn Display| {
        Error::input(path.display(), cause, "write YAML: `key: value`, indented under its section")
    };
    let Value::Object(root) = serde_saphyr::from_str(text).map_err(|cause| invalid(&cause))? else {
        return Err(invalid(&"it has no keys"));
    };
    let Value::Object(defaults) = json!(Settings::default()) else { unreachable!("the settings are a struct") };
    let defaults = flatten_sections(defaults);

    let mut entries = flatten_sections(root);
    let stablenn_phys = StableNnPhysKeys::take(&mut entries, path, file)?;
    let mut table = Table::new();
    let mut assigned = Vec::new();
    let mut ignored = Vec::new();
    for (yaml_key, value) in &entries {
        if value.is_null() {
            continue;
        }
        match temper_key(yaml_key, &defaults) {
            Some(key) if !assigned.contains(&key) => {
                let value = toml::Value::try_from(value).map_err(|cause| invalid(&format!("`{yaml_key}`: {cause}")))?;
                file.assign(&mut table, key, value)?;
                assigned.push(key);
            }
            _ => ignored.push(yaml_key.as_str()),
        }
    }
    if !ignored.is_empty() {
        file.warnings.push(format!("{}: these keys have no effect: {}", path.display(), ignored.join(", ")));
    }
    Ok((table, stablenn_phys))
}
