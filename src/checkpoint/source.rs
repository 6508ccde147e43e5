//! Where a model's files come from: a folder, a trainer's output, or the hub.

use std::path::{Path, PathBuf};

use super::hub::Repository;
use super::megatron::Megatron;
use crate::util::error::{Error, Result};
use crate::util::files::list_dir;
use crate::util::monitor::Monitor;

/// A model's files under the names of the Hugging Face layout.
pub struct ModelSource {
    name: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
    Megatron(Megatron),
}

impl ModelSource {
    /// A folder of that name wins over a model of that name on the hub.
    pub fn open(name: &str, monitor: &dyn Monitor) -> Result<Self> {
        let path = Path::new(name);
        let place = if let Some(megatron) = Megatron::open(path, monitor)? {
            Place::Megatron(megatron)
        } else if path.is_dir() {
            Place::Folder(within_trlx_output(path, monitor)?)
        } else if path.exists() {
            let remedy = "give the folder that holds config.json, or a .nemo or .ckpt file of NeMo";
            return Err(Error::input(name, "this is a file, not a model folder", remedy));
        } else {
            let remedy = "check the path, or give a Hugging Face name like `owner/model`";
            let hub =
                Repository::named(name).ok_or_else(|| Error::input(name, "there is no such model folder", remedy));
            Place::Hub(hub?.into())
        };
        Ok(Self { name: name.to_owned(), place })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name as `from_pretrained` takes it: that of the repository without `@revision`, or the folder's as it is.
    pub fn name_without_revision(&self) -> &str {
        if let Place::Hub(hub) = &self.place { hub.name() } else { &self.name }
    }

    /// The branch, tag or commit after the `@` in a name on the hub.
    pub fn revision(&self) -> Option<&str> {
        if let Place::Hub(hub) = &self.place { hub.revision() } else { None }
    }

    pub(super) fn megatron(&self) -> Option<&Megatron> {
        if let Place::Megatron(megatron) = &self.place { Some(megatron) } else { None }
    }

    /// The path of a file that the model may lack, downloaded if need be. It may lie in a subfolder.
    pub fn optional_file(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Hub(hub) => hub.optional(file, monitor),
            _ => self.find(file, monitor),
        }
    }

    pub fn required_file(&self, file: &str, remedy: &str, monitor: &dyn Monitor) -> Result<PathBuf> {
        self.find(file, monitor)?.ok_or_else(|| self.missing_file_error(file, remedy))
    }

    fn find(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        let folder = match &self.place {
            Place::Hub(hub) => return hub.fetch(file, monitor),
            Place::Folder(folder) => folder,
            Place::Megatron(megatron) => megatron.small_files.path(),
        };
        Ok(Some(folder.join(file)).filter(|path| path.exists()))
    }

    pub fn missing_file_error(&self, file: &str, remedy: &str) -> Error {
        let folder = match &self.place {
            Place::Folder(folder) => folder,
            _ => Path::new(self.name_without_revision()),
        };
        let problem = match self.revision() {
            Some(revision) => format!("the file is missing at revision `{revision}`"),
            None => "the file is missing".to_owned(),
        };
        Error::input(folder.join(file).display(), problem, remedy)
    }
}

/// The model's own folder. trlX saves to `checkpoint_<step>/hf_model`, and a user may name any level of that.
fn within_trlx_output(given: &Path, monitor: &dyn Monitor) -> Result<PathBuf> {
    let mut folder = given.to_owned();
    if !given.join("config.json").exists() {
        let step =
            |name: &str| name.strip_prefix("checkpoint_").or(name.strip_prefix("checkpoint-"))?.parse::<u64>().ok();
        let saved = Vec::from_iter(list_dir(given).into_iter().filter_map(|name| Some((step(&name)?, name))));
        if let Some((_, latest)) = saved.iter().max() {
            folder.push(latest);
            if saved.len() > 1 {
                monitor.note(&format!("Of {} checkpoints, the latest is used: {}", saved.len(), folder.display()));
            }
        }
        folder.extend((saved.is_empty() && given.join("best_checkpoint").is_dir()).then_some("best_checkpoint"));
        folder.extend(folder.join("hf_model").is_dir().then_some("hf_model"));
    }
    let of_deepspeed = [folder.clone(), folder.join("pytorch_model")].map(|at| at.join("mp_rank_00_model_states.pt"));
    match of_deepspeed.iter().find(|path| path.exists() && !folder.join("config.json").exists()) {
        None => Ok(folder),
        Some(path) => Err(Error::input(
            path.display(),
            "this is DeepSpeed's training state, which is not supported",
            "have the trainer's `save_pretrained` write an `hf_model` folder, and give that",
        )),
    }
}
