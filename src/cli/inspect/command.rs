//! The flags of `temper inspect`, and what kind of thing its path is.

use std::path::{Path, PathBuf};

use clap::Args;

use super::configs::describe_config;
use super::description::Description;
#[cfg(feature = "physics")]
use super::physics::{describe_physics_config, describe_physics_network};
use super::stored::{describe_adapter, describe_model, describe_run};
use crate::adapter::{esft, peft};
use crate::checkpoint::is_nemo_file;
use crate::cli::terminal::Terminal;
#[cfg(feature = "physics")]
use crate::config::{ConfigFile, is_physics_config};
#[cfg(feature = "physics")]
use crate::physics::spec;
use crate::train::run_dir::{ADAPTER_DIR, CHECKPOINT_FILE};
use crate::util::error::{Error, Result};

#[derive(Args)]
pub struct InspectArgs {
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

pub fn run(arguments: &InspectArgs, terminal: &Terminal) -> Result<String> {
    let description = describe(arguments, terminal)?;
    Ok(if arguments.json { format!("{}\n", description.fields) } else { description.to_text() })
}

fn describe(arguments: &InspectArgs, terminal: &Terminal) -> Result<Description> {
    let path = &arguments.path;
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
        #[cfg(feature = "physics")]
        if holds_physics_config(path)? {
            return describe_physics_config(path, &arguments.set, terminal);
        }
        return describe_config(path, &arguments.set, arguments.examples, terminal);
    }
    if !arguments.set.is_empty() {
        return Err(Error::input("--set", "only a config has keys", "leave it out, or give a .toml file"));
    }
    if path.is_file() && !is_nemo_file(path) {
        let help = "for a model, an adapter or a run, give its folder";
        return Err(Error::input(path.display(), "this file is not a .toml config", help));
    }

    #[cfg(feature = "physics")]
    if path.join(spec::MODEL_FILE).exists() {
        return describe_physics_network(path);
    }
    if path.join(CHECKPOINT_FILE).exists() {
        describe_run(path)
    } else if holds_adapter(path) {
        describe_adapter(path)
    } else {
        describe_model(path, terminal)
    }
}

/// Returns whether `folder` has any file of an adapter, and is not a model's folder.
fn holds_adapter(folder: &Path) -> bool {
    let signs = ["adapter.json", "adapter.safetensors", ADAPTER_DIR, peft::CONFIG_FILE, esft::CONFIG_FILE];
    signs.iter().any(|name| folder.join(name).exists()) && !folder.join("config.json").exists()
}

#[cfg(feature = "physics")]
fn holds_physics_config(path: &Path) -> Result<bool> {
    let (mut file, text) = ConfigFile::open(path, "")?;
    Ok(is_physics_config(&file.parse_toml(&text)?))
}
