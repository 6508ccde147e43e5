//! `inspect`. Each description is one JSON object, which is also what the plain output is made from.

mod configs;
mod stored;

use std::path::PathBuf;

use clap::Args;
use configs::{config, physics_config};
use serde_json::{Value, json};
use stored::{adapter, model, physics, run};

use super::terminal::Terminal;
use super::text::printable;
use crate::adapter::{esft, peft};
use crate::checkpoint::is_nemo_file;
use crate::config::{ConfigFile, is_physics_config};
use crate::physics::spec::{self};
use crate::train::run_dir::CHECKPOINT_FILE;
use crate::util::error::{Error, Result};

#[derive(Args)]
pub struct Inspect {
    /// A config file, a run or adapter folder, a model folder or a Hugging Face name
    pub path: PathBuf,
    /// Override a key of a config
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// How many of a config's examples to show
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub examples: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Facts, and text that the plain output shows in place of the facts named beside it.
type Description = (Value, Option<(&'static str, String)>);

pub fn inspect(arguments: &Inspect, terminal: &Terminal) -> Result<String> {
    let path = &arguments.path;
    let (facts, prose) = if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
        let (mut document, text) = ConfigFile::open(path, "")?;
        if is_physics_config(&document.parse_toml(&text)?) {
            physics_config(arguments, terminal)?
        } else {
            config(arguments, terminal)?
        }
    } else if !arguments.set.is_empty() {
        return Err(Error::input("--set", "only a config has keys", "leave it out, or give a .toml file"));
    } else if path.is_file() && !is_nemo_file(path) {
        return Err(Error::input(
            path.display(),
            "this file is not a .toml config",
            "for a model, an adapter or a run, give its folder",
        ));
    } else if path.join(spec::MODEL_FILE).exists() {
        physics(path)?
    } else if path.join(CHECKPOINT_FILE).exists() {
        run(path)?
    } else if ["adapter.json", "adapter.safetensors", "adapter", peft::CONFIG_FILE, esft::CONFIG_FILE]
        .iter()
        .any(|name| path.join(name).exists())
        && !path.join("config.json").exists()
    {
        (adapter(path)?, None)
    } else {
        (model(path, terminal)?, None)
    };
    if arguments.json {
        return Ok(format!("{facts}\n"));
    }
    let (replaced, prose) = prose.unwrap_or_default();
    let facts = facts.as_object().into_iter().flatten().filter(|(name, value)| *name != replaced && !value.is_null());
    Ok(facts.map(|(name, value)| format!("{:<18}{}\n", name.replace('_', " "), plain(value))).collect::<String>()
        + &prose)
}

fn plain(value: &Value) -> String {
    let is_set = |value: &Value| !value.is_null() && *value != "" && *value != json!([]);
    match value {
        Value::String(text) => printable(text).replace('\n', "\\n"),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(_, value)| is_set(value));
            fields
                .map(|(name, value)| format!("{name}: {}", plain(value)))
                .collect::<Vec<_>>()
                .join(&format!("\n{:18}", ""))
        }
        Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}
