//! The task of a classifier expert, made from the rows that the other experts learned from.

use std::path::{Path, PathBuf};

use rand::seq::SliceRandom;
use serde_json::json;

use crate::adapter::CLASSIFIER;
use crate::config::{Config, RUN_CONFIG};
use crate::data::Table;
use crate::task::dispatch::{AdapterRouter, DispatchMode, OTHER, RouteTarget, routing_prefix};
use crate::task::{INPUT_COLUMNS, Split, Task};
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// Everyday requests, one on each line, for when the user gives none.
const EVERYDAY: &str = include_str!("../../datasets/other/requests.txt");
/// Rows of each kind in the training split, where a kind with fewer repeats them, and at most in validation.
const ROWS: [usize; 2] = [400, 40];

/// Writes the rows and the config to a hidden folder among the experts, and returns the config's path.
/// No expert's test rows are among them.
pub fn prepare(folder: &Path, other: Option<&Path>, monitor: &dyn Monitor) -> Result<PathBuf> {
    let experts = AdapterRouter::load(folder, Some(DispatchMode::Prompt), monitor)?;
    let (mut kinds, mut model) = (Vec::new(), None);
    for expert in &experts.targets {
        expert.adapter.check_base_model(&experts.targets[0].adapter.manifest.base_model)?;
        let config = config_of(expert)?;
        let task = Task::load(&config, &())?;
        let inputs = |split| Vec::from_iter(task.examples(split).iter().map(|example| example.input.clone()));
        kinds.push((&expert.name[..], [Split::Train, Split::Validation].map(inputs)));
        model.get_or_insert(config.settings.model.clone());
    }
    let mut others = others(other, monitor)?;
    others.shuffle(&mut stream(0, OTHER, &[]));
    let held_out = others.split_off(others.len() - others.len() / 5);
    kinds.push((OTHER, [others, held_out]));

    let path = config_path(folder);
    for (index, name) in ["train.jsonl", "validation.jsonl"].into_iter().enumerate() {
        let lines = kinds.iter_mut().flat_map(|(label, splits)| {
            let inputs = &mut splits[index];
            inputs.shuffle(&mut stream(0, label, &[index as u64]));
            let count = if index == 0 { ROWS[0] } else { ROWS[1].min(inputs.len()) };
            inputs
                .iter()
                .cycle()
                .take(count)
                .map(|input| format!("{}\n", json!({ "text": routing_prefix(input), "label": *label })))
        });
        write_atomically(&path.with_file_name(name), lines.collect::<String>().as_bytes())?;
    }

    let usage = experts.prompt_format();
    let task = json!({
        "kind": "choice",
        "train": "train.jsonl",
        "validation": "validation.jsonl",
        "system": usage.system,
        "prompt": usage.prompt,
        "prefill": usage.prefill,
        "labels": usage.labels,
    });
    let model = model.map(|model| json!({ "source": model.source, "precision": model.precision }));
    // Dispatch always constrains the classifier to the names.
    let (method, train) = (json!({ "format_weight": 0.0 }), json!({ "steps": 60, "learning_rate": 0.02 }));
    let config = json!({ "model": model, "task": task, "method": method, "train": train });
    let text = toml::to_string(&config).map_err(|cause| Error::writing(&path, &std::io::Error::other(cause)))?;
    write_atomically(&path, text.as_bytes()).map(|()| path)
}

/// Where [`prepare`] writes the config for a `folder` of experts.
pub fn config_path(folder: &Path) -> PathBuf {
    folder.join(format!(".{CLASSIFIER}")).join(RUN_CONFIG)
}

fn config_of(expert: &RouteTarget) -> Result<Config> {
    let path = expert.folder.join(RUN_CONFIG);
    if !path.exists() {
        let remedy = "put its whole run folder here, or dispatch by prompt, which needs only descriptions";
        return Err(Error::input(
            expert.folder.display(),
            format!("there is no {RUN_CONFIG} that names its training rows"),
            remedy,
        ));
    }
    Config::load(path, &[])
}

fn others(path: Option<&Path>, monitor: &dyn Monitor) -> Result<Vec<String>> {
    let Some(path) = path else { return Ok(EVERYDAY.lines().map(str::to_owned).collect()) };
    let table = Table::read(path, INPUT_COLUMNS, monitor)?;
    let column = table.find_column(INPUT_COLUMNS, "that name")?;
    table.rows.iter().map(|row| row.non_blank_text(column)).collect()
}
