//! `init`.

use std::path::PathBuf;

use clap::Args;

use super::terminal::Terminal;
use super::text::{command, printable};
use crate::config::{Config, ModelSettings};
use crate::init::{Columns, Draft, generate_config};
use crate::physics::{self, data::Splits};
use crate::task::Task;
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;

#[derive(Args)]
pub struct Init {
    /// The training rows, or a record for column physics
    data: PathBuf,
    /// A new file for the config [default: the data's name with .toml, here]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// A Hugging Face name or a folder
    #[arg(long, default_value_t = ModelSettings::default().source)]
    model: String,
    /// The column that the model reads [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    input: Option<String>,
    /// The column that it should answer with [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    target: Option<String>,
}

pub fn init(arguments: &Init, terminal: &Terminal) -> Result<String> {
    let Init { data, out, model, input, target } = arguments;
    let out =
        out.clone().unwrap_or_else(|| format!("{}.toml", data.file_prefix().unwrap_or_default().display()).into());
    if out.exists() {
        return Err(Error::input(out.display(), "it already exists", "choose another file with --out"));
    }
    let model = std::fs::canonicalize(model).map_or(model.clone(), |folder| folder.display().to_string());
    let given = Columns { input: input.clone(), target: target.clone(), reward: None };
    let Draft { text, summary, is_physics } = generate_config(data, &out, &model, given, &())?;
    write_atomically(&out, text.as_bytes())?;

    // The config is kept either way, since a fault may be quicker to mend there than in the data.
    let checked = if is_physics {
        let splits = physics::Config::load(&out, &[]).and_then(|config| Splits::load(&config.settings.data, terminal));
        splits.map(|_| None)
    } else {
        Config::load(&out, &[]).and_then(|config| Ok(Task::load(&config, terminal)?.settings.labels))
    };
    let labels =
        checked.inspect_err(|_| terminal.note(&format!("Wrote {}, but the data do not fit it yet.", out.display())))?;
    let labels = labels.map(|labels| format!("The labels are {}.\n", labels.join(", "))).unwrap_or_default();
    let path = if out.to_string_lossy().starts_with('-') { PathBuf::from(".").join(&out) } else { out };
    let (path, train) = (path.to_string_lossy(), if is_physics { &["physics", "train"][..] } else { &["train"] });
    let command = command(&[train, &[&path]].concat());
    Ok(printable(&format!("Wrote {path} for {summary}:\n\n{text}\n{labels}Look it over, and then:\n\n  {command}\n")))
}
