//! Prepares the training task of a classifier: the adapter that routes each request to one of a folder's other
//! adapters.
//!
//! Its rows are the inputs that those adapters learned from, each labelled with its adapter's name.

use std::path::{Path, PathBuf};

use rand::seq::SliceRandom;
use serde_json::json;

use crate::adapter::{Adapter, CLASSIFIER, PromptFormat};
use crate::config::{Config, ModelSettings, RUN_CONFIG};
use crate::data::{BadRows, ReadOptions, Source, Table};
use crate::task::dispatch::{AdapterRouter, DispatchMode, OTHER, RouteTarget, routing_prefix};
use crate::task::{INPUT_COLUMNS, KeptRow, KeptRows, Task};
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// Everyday requests, one on each line. They are the examples of the label [`OTHER`], unless the user gives some.
const EVERYDAY_REQUESTS: &str = include_str!("../../datasets/other/requests.txt");
/// The number of training rows of each label. A label with fewer inputs repeats them.
const TRAIN_ROWS_PER_LABEL: usize = 400;
const MAX_VALIDATION_ROWS_PER_LABEL: usize = 40;

const TRAIN_FILE: &str = "train.jsonl";
const VALIDATION_FILE: &str = "validation.jsonl";

/// The inputs that the classifier is to give one label.
struct LabelledInputs<'a> {
    label: &'a str,
    train: Vec<String>,
    validation: Vec<String>,
}

/// Writes the classifier's rows and config to a hidden folder in the `folder` of adapters, and returns the config's
/// path.
///
/// `other_requests` is a table of requests that no adapter is for. No adapter's test rows are used.
pub fn prepare(folder: &Path, other_requests: Option<&Path>, monitor: &dyn Monitor) -> Result<PathBuf> {
    let router = AdapterRouter::load(folder, DispatchMode::Classifier, monitor)?;
    let mut classes = Vec::new();
    let mut models = Vec::new();
    for target in &router.targets {
        target.adapter.check_base_model(&router.targets[0].adapter.manifest.base_model)?;
        let config = run_config(target)?;
        let KeptRows { train, validation, .. } = match KeptRows::read(&target.folder)? {
            Some(kept) => kept,
            None => Task::load(&config, &())?.kept_rows(),
        };
        let inputs = |rows: Vec<KeptRow>| rows.into_iter().map(|row| row.input).collect();
        classes.push(LabelledInputs { label: &target.name, train: inputs(train), validation: inputs(validation) });
        models.push(config.settings.model.clone());
    }
    classes.push(other_class(other_requests, monitor)?);

    let path = config_path(folder);
    write_rows(classes, &path)?;
    // All are the same model, but a run from another machine may name a folder that is not here.
    let is_at_hand =
        |model: &&ModelSettings| Path::new(&model.source).is_relative() || Path::new(&model.source).exists();
    write_config(models.iter().find(is_at_hand).or(models.first()), &router.prompt_format(), &path)?;
    Ok(path)
}

/// Returns whether the classifier in a `folder` of adapters picks among other adapters than the folder now has.
pub fn is_outdated(folder: &Path) -> Result<bool> {
    let Ok(classifier) = Adapter::load(folder.join(CLASSIFIER)) else { return Ok(false) };
    let router = AdapterRouter::load(folder, DispatchMode::Classifier, &())?;
    Ok(classifier.manifest.prompt_format.labels != router.prompt_format().labels)
}

/// Returns where [`prepare`] writes the config for a `folder` of adapters.
pub fn config_path(folder: &Path) -> PathBuf {
    folder.join(format!(".{CLASSIFIER}")).join(RUN_CONFIG)
}

/// Loads the config of the run that trained an adapter.
fn run_config(target: &RouteTarget) -> Result<Config> {
    let path = target.folder.join(RUN_CONFIG);
    if !path.exists() {
        let problem = format!("there is no {RUN_CONFIG} that names its training rows");
        let help = "put its whole run folder here, or dispatch by prompt, which needs only descriptions";
        return Err(Error::input(target.folder.display(), problem, help));
    }
    Config::load(path, &[])
}

/// Returns the requests that no adapter is for, with a fifth of them held out for validation.
fn other_class(path: Option<&Path>, monitor: &dyn Monitor) -> Result<LabelledInputs<'static>> {
    let mut train: Vec<String> = match path {
        Some(path) => {
            let mut bad_rows = BadRows::default();
            let options = ReadOptions { expected_columns: INPUT_COLUMNS, ..ReadOptions::default() };
            let table = Table::read(&Source::One(path.to_owned()), options, &mut bad_rows, monitor)?;
            let column = table.find_column(INPUT_COLUMNS, "that name")?;
            let texts =
                table.rows.iter().filter_map(|row| bad_rows.keep_ok(row.unpack().non_blank_text(column))).collect();
            bad_rows.refuse(None)?;
            texts
        }
        None => EVERYDAY_REQUESTS.lines().map(str::to_owned).collect(),
    };
    train.shuffle(&mut stream(0, OTHER, &[]));
    let validation = train.split_off(train.len() - train.len() / 5);
    Ok(LabelledInputs { label: OTHER, train, validation })
}

/// Writes a random sample of each class to the two files of rows beside `config_path`.
fn write_rows(classes: Vec<LabelledInputs>, config_path: &Path) -> Result<()> {
    let mut train_lines = String::new();
    let mut validation_lines = String::new();
    for LabelledInputs { label, mut train, mut validation } in classes {
        let line = |input: &String| format!("{}\n", json!({ "text": routing_prefix(input), "label": label }));
        train.shuffle(&mut stream(0, label, &[0]));
        train_lines.extend(train.iter().cycle().take(TRAIN_ROWS_PER_LABEL).map(line));
        validation.shuffle(&mut stream(0, label, &[1]));
        validation_lines.extend(validation.iter().take(MAX_VALIDATION_ROWS_PER_LABEL).map(line));
    }
    write_atomically(&config_path.with_file_name(TRAIN_FILE), train_lines.as_bytes())?;
    write_atomically(&config_path.with_file_name(VALIDATION_FILE), validation_lines.as_bytes())
}

/// Writes the config of a `choice` task on the adapters' `model`, with the prompt that dispatch will use.
fn write_config(model: Option<&ModelSettings>, format: &PromptFormat, path: &Path) -> Result<()> {
    let config = json!({
        "model": model.map(|model| json!({ "source": model.source, "precision": model.precision })),
        "task": {
            "kind": "choice",
            "train": TRAIN_FILE,
            "validation": VALIDATION_FILE,
            "system": format.system,
            "prompt": format.prompt,
            "prefill": format.prefill,
            "labels": format.labels,
        },
        // Every row has its label, and under REINFORCE some models collapse onto one of them. Dispatch always constrains
        // the classifier to the labels, so it need not learn to keep to them.
        "method": { "kind": "supervised", "format_weight": 0.0 },
        "train": { "steps": 60, "learning_rate": 0.02 },
    });
    let text = toml::to_string(&config).map_err(|error| Error::writing(path, &std::io::Error::other(error)))?;
    write_atomically(path, text.as_bytes())
}
