//! Configs in the YAML of the StableNN-Phys trainer, whose keys are brought to Temper's names.

use std::path::Path;

use serde_json::Value;
use toml::Table;

use super::Settings;
use crate::config::ConfigFile;
use crate::util::error::{Error, Result};

/// Each key with the names under which it may stand in any section.
const NAMES: [(&str, &[&str]); 15] = [
    ("format_version", &["format_version"]),
    ("seed", &["seed"]),
    (
        "data.train",
        &["root", "data_dir", "data_path", "train_file", "train_path", "train_data", "dataset", "data", "path", "file"],
    ),
    ("data.test", &["test_file", "test_path", "test_data"]),
    ("data.window", &["window", "window_size", "window_length", "sequence_length"]),
    ("model.hidden", &["hidden", "hidden_size", "hidden_dim", "hidden_units"]),
    ("train.epochs", &["epochs", "num_epochs", "max_epochs"]),
    ("train.steps", &["max_steps"]),
    ("train.batch_size", &["batch_size"]),
    ("train.learning_rate", &["learning_rate", "lr"]),
    ("train.loss", &["loss", "loss_mode"]),
    ("train.max_grad_norm", &["max_grad_norm", "gradient_clip", "gradient_clip_norm", "grad_clip", "clip_grad_norm"]),
    ("train.l2", &["weight_decay"]),
    ("eval.leads", &["rollout_steps"]),
    ("train.noise", &["noise"]),
];

pub fn table(path: &Path, text: &str, document: &mut ConfigFile) -> Result<Table> {
    let fault = |cause: &dyn std::fmt::Display| {
        Error::input(path.display(), cause, "write YAML: `key: value`, indented under its section")
    };
    let root: Value = serde_saphyr::from_str(text).map_err(|cause| fault(&cause))?;
    let sections = root.as_object().ok_or_else(|| fault(&"it has no keys"))?;
    let entries = sections.iter().flat_map(|(section, value)| match value.as_object() {
        Some(keys) => Vec::from_iter(keys.iter().map(|(name, value)| (&section[..], name, value))),
        None => vec![("", section, value)],
    });

    let (own, mut table) = (serde_json::json!(Settings::default()), Table::new());
    let (mut taken, mut unused) = (Vec::new(), Vec::new());
    for (section, name, value) in entries.filter(|(.., value)| !value.is_null()) {
        let written = if section.is_empty() { name.clone() } else { format!("{section}.{name}") };
        // Sections such as `paper_model` record the paper's values beside those that are used.
        let is_live = !section.starts_with("paper")
            && (!["inference", "evaluation"].contains(&section) || name == "rollout_steps");
        let is_in_place = |key: &str| match key {
            "data.train" => ["", "data", "paths"].contains(&section),
            // Under training it is the length of a window.
            "eval.leads" => !section.starts_with("train"),
            _ => true,
        };
        let renamed = NAMES.iter().find(|(key, names)| is_live && names.contains(&&name[..]) && is_in_place(key));
        let key = own[section].get(name).map(|_| &written[..]).or(renamed.map(|(key, _)| *key));
        match key.map(str::to_owned).filter(|key| !taken.contains(key)) {
            Some(key) => {
                let value = toml::Value::try_from(value).map_err(|cause| fault(&format!("`{written}`: {cause}")))?;
                document.assign(&mut table, &key, value)?;
                taken.push(key);
            }
            None => unused.push(written),
        }
    }
    if !unused.is_empty() {
        document.warnings.push(format!("{}: these keys have no effect: {}", path.display(), unused.join(", ")));
    }
    Ok(table)
}
