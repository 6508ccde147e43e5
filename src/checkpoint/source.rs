//! Resolves a model's name to its files: a local folder, a trainer's output, a NeMo checkpoint, or the hub.

use std::path::{Path, PathBuf};

use super::hub::Repository;
use super::megatron::MegatronCheckpoint;
use crate::util::error::{Error, Result};
use crate::util::files::list_dir;
use crate::util::monitor::Monitor;

/// A model's files, under the names that they have in the Hugging Face layout.
pub struct ModelSource {
    /// The path or hub name as the user gave it.
    name: String,
    kind: SourceKind,
}

enum SourceKind {
    Folder(PathBuf),
    Hub(Box<Repository>),
    Megatron(MegatronCheckpoint),
}

impl ModelSource {
    /// Resolves a path or a hub name. A local folder wins over a model of the same name on the hub.
    pub fn open(name: &str, monitor: &dyn Monitor) -> Result<Self> {
        let path = Path::new(name);
        let kind = if let Some(megatron) = MegatronCheckpoint::open(path, monitor)? {
            SourceKind::Megatron(megatron)
        } else if path.is_dir() {
            SourceKind::Folder(find_model_dir(path, monitor)?)
        } else if path.exists() {
            let help = "give the folder that holds config.json, or a .nemo or .ckpt file of NeMo";
            return Err(Error::input(name, "this is a file, not a model folder", help));
        } else if let Some(repository) = Repository::parse(name) {
            SourceKind::Hub(Box::new(repository))
        } else {
            let help = "check the path, or give a Hugging Face name like `owner/model`";
            return Err(Error::input(name, "there is no such model folder", help));
        };
        Ok(Self { name: name.to_owned(), kind })
    }

    /// Returns the path or hub name as the user gave it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name as `from_pretrained` takes it: a hub name without its `@revision`, or a path as it is.
    pub fn name_without_revision(&self) -> &str {
        match &self.kind {
            SourceKind::Hub(repository) => repository.repo_id(),
            _ => &self.name,
        }
    }

    /// Returns the branch, tag or commit after the `@` in a hub name.
    pub fn revision(&self) -> Option<&str> {
        match &self.kind {
            SourceKind::Hub(repository) => repository.revision(),
            _ => None,
        }
    }

    pub(super) fn megatron(&self) -> Option<&MegatronCheckpoint> {
        match &self.kind {
            SourceKind::Megatron(megatron) => Some(megatron),
            _ => None,
        }
    }

    /// Returns the path of a file that the model may lack, after downloading it if need be. It may be in a subfolder.
    pub fn optional_file(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match &self.kind {
            SourceKind::Hub(repository) => repository.fetch_optional(file, monitor),
            _ => self.find_file(file, monitor),
        }
    }

    /// Returns the path of a file that the model must have, after downloading it if need be.
    pub fn required_file(&self, file: &str, help: &str, monitor: &dyn Monitor) -> Result<PathBuf> {
        self.find_file(file, monitor)?.ok_or_else(|| self.missing_file_error(file, help))
    }

    fn find_file(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        let path = match &self.kind {
            SourceKind::Hub(repository) => return repository.fetch(file, monitor),
            SourceKind::Folder(dir) => dir.join(file),
            SourceKind::Megatron(megatron) => megatron.config_dir.path().join(file),
        };
        Ok(path.exists().then_some(path))
    }

    /// Returns the error for a file that the model should have and lacks.
    pub fn missing_file_error(&self, file: &str, help: &str) -> Error {
        let dir = match &self.kind {
            SourceKind::Folder(dir) => dir,
            _ => Path::new(self.name_without_revision()),
        };
        let problem = match self.revision() {
            Some(revision) => format!("the file is missing at revision `{revision}`"),
            None => "the file is missing".to_owned(),
        };
        Error::input(dir.join(file).display(), problem, help)
    }
}

/// Returns the folder with the model's files. trlX saves to `checkpoint_<step>/hf_model`, and a user may name any level
/// of that path.
fn find_model_dir(given: &Path, monitor: &dyn Monitor) -> Result<PathBuf> {
    if given.join("config.json").exists() {
        return Ok(given.to_owned());
    }
    let mut dir = given.to_owned();
    if let Some(latest) = latest_checkpoint_dir(given, monitor) {
        dir = latest;
    } else if given.join("best_checkpoint").is_dir() {
        dir.push("best_checkpoint");
    }
    if dir.join("hf_model").is_dir() {
        dir.push("hf_model");
    }
    if !dir.join("config.json").exists() {
        check_not_deepspeed_state(&dir)?;
    }
    Ok(dir)
}

/// Returns the `checkpoint_<step>` or `checkpoint-<step>` in `dir` with the highest step, and tells the user if there
/// was a choice.
fn latest_checkpoint_dir(dir: &Path, monitor: &dyn Monitor) -> Option<PathBuf> {
    let mut names = list_dir(dir);
    names.retain(|name| checkpoint_step(name).is_some());
    let latest = dir.join(names.iter().max_by_key(|&name| (checkpoint_step(name), name))?);
    if names.len() > 1 {
        monitor.note(&format!("Of {} checkpoints, the latest is used: {}", names.len(), latest.display()));
    }
    Some(latest)
}

fn checkpoint_step(dir_name: &str) -> Option<u64> {
    let step = dir_name.strip_prefix("checkpoint_").or(dir_name.strip_prefix("checkpoint-"))?;
    step.parse().ok()
}

fn check_not_deepspeed_state(dir: &Path) -> Result<()> {
    const STATE_FILE: &str = "mp_rank_00_model_states.pt";
    for path in [dir.join(STATE_FILE), dir.join("pytorch_model").join(STATE_FILE)] {
        if path.exists() {
            return Err(Error::input(
                path.display(),
                "this is DeepSpeed's training state, which is not supported",
                "have the trainer's `save_pretrained` write an `hf_model` folder, and give that",
            ));
        }
    }
    Ok(())
}
