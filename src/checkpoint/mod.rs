//! Files of named tensors, and where a model's files come from.

mod hub;
pub mod pytorch;
pub mod vectors;
mod weights;
mod writer;

use std::path::{Path, PathBuf};

pub use weights::{Digest, SINGLE, Weights};
pub use writer::Writer;

use crate::error::{Error, Result};
use crate::monitor::Monitor;

/// A model's files, in a folder or on the Hugging Face hub.
pub struct Source {
    name: String,
    hub: Option<hub::Repository>,
}

impl Source {
    /// A folder of that name wins over a model of that name on the hub.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Self { name: name.to_owned(), hub: None });
        }
        if path.exists() {
            return Err(Error::input(
                name,
                "this is a file, not a model folder",
                "give the folder that holds config.json",
            ));
        }
        let hub = hub::Repository::named(name).ok_or_else(|| {
            Error::input(
                name,
                "there is no such model folder",
                "check the path, or give a Hugging Face name like `owner/model`",
            )
        })?;
        Ok(Self { name: name.to_owned(), hub: Some(hub) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path of a file that the model may lack, downloaded if need be.
    pub fn optional(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match &self.hub {
            Some(hub) => hub.optional(file, monitor),
            None => self.find(file, monitor),
        }
    }

    pub fn required(&self, file: &str, remedy: &str, monitor: &dyn Monitor) -> Result<PathBuf> {
        self.find(file, monitor)?.ok_or_else(|| self.missing(file, remedy))
    }

    fn find(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match &self.hub {
            Some(hub) => hub.fetch(file, monitor),
            None => Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.exists())),
        }
    }

    fn missing(&self, file: &str, remedy: &str) -> Error {
        Error::input(Path::new(&self.name).join(file).display(), "the file is missing", remedy)
    }
}

/// Whether a name that came from a file or a server is safe to use as one component of a path.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
