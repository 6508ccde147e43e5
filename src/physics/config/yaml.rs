//! Reads a YAML config, which may use Temper's keys or those of OneScience's StableNN-Phys trainer.

use std::fmt::Display;
use std::path::Path;

use serde_json::{Map, Value, json};
use toml::Table;

use super::settings::Settings;
use crate::config::ConfigFile;
use crate::util::error::{Error, Result};

/// Returns Temper's name for a dotted key of a YAML config, or `None` if the key has no effect.
fn temper_key<'a>(yaml_key: &'a str, defaults: &Map<String, Value>) -> Option<&'a str> {
    match yaml_key {
        "data.file" | "data.root" => Some("data.train"),
        "model.hidden_size" => Some("model.hidden"),
        "train.lr" => Some("train.learning_rate"),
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
pub fn parse(path: &Path, text: &str, file: &mut ConfigFile) -> Result<Table> {
    let invalid = |cause: &dyn Display| {
        Error::input(path.display(), cause, "write YAML: `key: value`, indented under its section")
    };
    let Value::Object(root) = serde_saphyr::from_str(text).map_err(|cause| invalid(&cause))? else {
        return Err(invalid(&"it has no keys"));
    };
    let Value::Object(defaults) = json!(Settings::default()) else { unreachable!("the settings are a struct") };
    let defaults = flatten_sections(defaults);

    let entries = flatten_sections(root);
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
    Ok(table)
}
