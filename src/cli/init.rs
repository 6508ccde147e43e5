//! `temper init`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::terminal::Terminal;
use super::text::{printable, shell_command};
use crate::config::ModelSettings;
use crate::init::{Columns, ConfigKind, check_against_data, generate_config};
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;

#[derive(Args)]
pub struct InitArgs {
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

pub fn run(arguments: &InitArgs, terminal: &Terminal) -> Result<String> {
    let InitArgs { data, out, model, input, target } = arguments;
    let out = match out {
        Some(out) => out.clone(),
        None => format!("{}.toml", data.file_prefix().unwrap_or_default().display()).into(),
    };
    if out.exists() {
        return Err(Error::input(out.display(), "it already exists", "choose another file with --out"));
    }
    // A model's folder gets its absolute path, since a config's paths are relative to the config.
    let model = std::fs::canonicalize(model).map_or(model.clone(), |folder| folder.display().to_string());
    let columns = Columns { input: input.clone(), target: target.clone(), reward: None };
    let generated = generate_config(data, &out, &model, columns, &())?;
    write_atomically(&out, generated.text.as_bytes())?;

    // The config is kept even if the check fails, since the problem may be quicker to fix there than in the data.
    let labels = check_against_data(&out, generated.kind, terminal)
        .inspect_err(|_| terminal.note(&format!("Wrote {}, but the data do not fit it yet.", out.display())))?;

    let path = as_argument(&out);
    let mut output = format!("Wrote {path} for {}:\n\n{}\n", generated.summary, generated.text);
    if let Some(labels) = labels {
        output += &format!("The labels are {}.\n", labels.join(", "));
    }
    let next_command = match generated.kind {
        ConfigKind::LanguageModel => shell_command(&["train", &path]),
        #[cfg(feature = "physics")]
        ConfigKind::Physics => shell_command(&["physics", "train", &path]),
    };
    output += &format!("Look it over, and then:\n\n  {next_command}\n");
    Ok(printable(&output))
}

/// Returns `path` in a form that cannot be taken for a flag.
fn as_argument(path: &Path) -> String {
    if path.to_string_lossy().starts_with('-') {
        return Path::new(".").join(path).display().to_string();
    }
    path.display().to_string()
}
