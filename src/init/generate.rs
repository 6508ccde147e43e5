//! The text of a config for a file of data.

#[cfg(feature = "physics")]
use std::io::Read;
use std::path::{Path, PathBuf};

use super::guess::{Columns, guess_task};
use super::recipe::write_recipe;
use super::toml_writer::TomlWriter;
use crate::config::Config;
use crate::data::Table;
#[cfg(feature = "physics")]
use crate::physics;
#[cfg(feature = "physics")]
use crate::physics::data::{Splits, split_file};
use crate::task::{INPUT_COLUMNS, TARGET_COLUMNS, Task};
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;
use crate::util::monitor::Monitor;

#[derive(Clone, Copy)]
pub enum ConfigKind {
    LanguageModel,
    #[cfg(feature = "physics")]
    Physics,
}

pub struct GeneratedConfig {
    pub kind: ConfigKind,
    /// The content of the TOML file.
    pub text: String,
    /// What the data are, such as "600 rows of a choice among 6 labels".
    pub summary: String,
}

/// Returns a config that trains `model` on `data`, and is to be saved at `out`. `given` are the columns that the user
/// has named.
pub fn generate_config(
    data: &Path,
    out: &Path,
    model: &str,
    given: Columns,
    monitor: &dyn Monitor,
) -> Result<GeneratedConfig> {
    let config_dir = parent_dir(out);
    #[cfg(feature = "physics")]
    if is_physics_data(data) {
        return physics_config(data, config_dir);
    }
    let table = read_table(data, &given, monitor)?;
    let guess = guess_task(&table, given)?;
    let summary = format!("{} rows of {}", table.rows.len(), guess.task.describe());

    let mut toml = TomlWriter::default();
    toml.comment(&format!("For {summary}. docs/reference/configuration.md describes every key."));
    toml.section("model");
    toml.key_with_comment("source", model, "a Hugging Face name or a folder");
    toml.section("task");
    toml.key("kind", guess.task.kind_name());
    write_split_files(&mut toml, data, config_dir)?;
    let Columns { input, target, reward } = guess.columns;
    for (key, column) in [("input", input), ("target", target), ("reward", reward)] {
        if let Some(column) = column {
            toml.key_with_comment(key, column, "a column");
        }
    }
    write_recipe(&mut toml, guess.task, table.rows.len());
    Ok(GeneratedConfig { kind: ConfigKind::LanguageModel, text: toml.finish(), summary })
}

/// Loads the config at `path` and its data as a run would, and returns the task's labels if it has any.
pub fn check_against_data(path: &Path, kind: ConfigKind, monitor: &dyn Monitor) -> Result<Option<Vec<String>>> {
    match kind {
        ConfigKind::LanguageModel => {
            let config = Config::load(path, &[])?;
            Ok(Task::load(&config, monitor)?.settings.labels)
        }
        #[cfg(feature = "physics")]
        ConfigKind::Physics => {
            let config = physics::Config::load(path, &[])?;
            Splits::load(&config.settings.data, monitor)?;
            Ok(None)
        }
    }
}

fn read_table(data: &Path, given: &Columns, monitor: &dyn Monitor) -> Result<Table> {
    let mut known_columns: Vec<&str> = Vec::new();
    known_columns.extend(given.input.as_deref());
    known_columns.extend(given.target.as_deref());
    known_columns.extend(INPUT_COLUMNS);
    known_columns.extend(TARGET_COLUMNS);
    let table = Table::read(data, &known_columns, monitor)?;
    if let [only] = &table.rows[..] {
        let help = "give a table a header and the ending .csv or .tsv, and part plain texts by blank lines";
        return Err(Error::input(&only.location, "the whole file is one row", help));
    }
    Ok(table)
}

/// Returns whether `data` is a record of atmospheric columns: a NetCDF, HDF5 or `.npz` file, or a folder of splits.
#[cfg(feature = "physics")]
fn is_physics_data(data: &Path) -> bool {
    let mut magic = Vec::new();
    // A file that cannot be read is taken for a table, whose reader reports it.
    let _ = std::fs::File::open(data).and_then(|file| file.take(4).read_to_end(&mut magic));
    matches!(magic[..], [b'C', b'D', b'F', 1..=5] | [0x89, b'H', b'D', b'F'])
        || data.extension().is_some_and(|extension| extension == "npz")
        || split_file(data, crate::task::Split::Train).is_file()
}

#[cfg(feature = "physics")]
fn physics_config(data: &Path, config_dir: &Path) -> Result<GeneratedConfig> {
    let defaults = physics::config::Settings::default();
    let mut toml = TomlWriter::default();
    toml.comment(
        "Column physics. docs/reference/physics.md describes every key, and docs/reference/physics-data.md how to name a file's variables.",
    );
    toml.section("data");
    write_split_files(&mut toml, data, config_dir)?;
    let window = defaults.data.window as i64;
    toml.key_with_comment("window", window, "states in a training rollout; long ones make it stable");
    toml.section("train");
    toml.key("steps", defaults.train.steps as i64);
    toml.key("learning_rate", defaults.train.learning_rate);
    let summary = "a record of atmospheric columns".into();
    Ok(GeneratedConfig { kind: ConfigKind::Physics, text: toml.finish(), summary })
}

/// Writes the keys `train`, `validation` and `test`. The last two name the files beside `train_file` that look like
/// them.
fn write_split_files(toml: &mut TomlWriter, train_file: &Path, config_dir: &Path) -> Result<()> {
    toml.key("train", path_in_config(train_file, config_dir)?);
    let mut write_sibling = |key: &str, words: &[&str], purpose: &str| {
        match find_sibling(train_file, words) {
            Some(path) => toml.key_with_comment(key, path_in_config(&path, config_dir)?, purpose),
            None => toml.placeholder_key(key, "FILE", purpose),
        }
        Ok(())
    };
    write_sibling("validation", &["validation", "valid", "val", "dev"], "picks the best step")?;
    write_sibling("test", &["test"], "gives the final figure")
}

/// Returns the file beside `train_file` whose name has one of `words` in place of "train".
fn find_sibling(train_file: &Path, words: &[&str]) -> Option<PathBuf> {
    let name = train_file.file_name()?.to_str()?;
    if !name.contains("train") {
        return None;
    }
    words.iter().map(|word| train_file.with_file_name(name.replacen("train", word, 1))).find(|path| path.is_file())
}

/// Returns how a config in `config_dir` names `file`: by a relative path if it is below that folder.
fn path_in_config(file: &Path, config_dir: &Path) -> Result<String> {
    let file = std::path::absolute(file).map_err(|cause| Error::reading(file, &cause))?;
    let config_dir = std::path::absolute(config_dir).unwrap_or_default();
    let Some(path) = file.strip_prefix(config_dir).unwrap_or(&file).to_str() else {
        let problem = "a config cannot hold this name, which is not UTF-8";
        return Err(Error::input(file.display(), problem, "rename the file"));
    };
    // In a config, these would mean the home folder and generated data.
    let has_special_meaning = path.starts_with('~') || path == "synthetic";
    Ok(if has_special_meaning { format!("./{path}") } else { path.to_owned() })
}
