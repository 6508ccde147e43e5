//! Finds and names several adapters: those of a list of folders, or all that one folder holds.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::Adapter;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// In a folder of adapters, the name of the one that routes requests to the others.
pub const CLASSIFIER: &str = "classifier";

/// An adapter with the name that messages and a mix know it by.
pub struct NamedAdapter {
    pub name: String,
    pub adapter: Adapter,
}

impl Adapter {
    /// Loads each of `folders`, and names it after its folder, or after its whole path where that name is taken.
    pub(crate) fn load_named<'a>(folders: impl Iterator<Item = &'a Path>) -> Result<Vec<NamedAdapter>> {
        let mut named: Vec<NamedAdapter> = Vec::new();
        let mut seen = BTreeSet::new();
        for folder in folders {
            let canonical = Self::find(folder).and_then(|path| path.canonicalize().ok());
            if !seen.insert(canonical.unwrap_or(folder.to_owned())) {
                return Err(Error::input(folder.display(), "the expert is given more than once", "give it once"));
            }
            // `runs/math/adapter` is called `math`.
            let short_name = folder.iter().rfind(|part| *part != "adapter").unwrap_or_default().to_string_lossy();
            let is_taken = named.iter().any(|earlier| earlier.name == short_name);
            let name = if is_taken { folder.display().to_string() } else { short_name.into_owned() };
            named.push(NamedAdapter { name, adapter: Self::load(folder)? });
        }
        Ok(named)
    }

    /// Returns the adapter and run folders in `folder`, sorted, without hidden ones and without the [`CLASSIFIER`].
    pub(crate) fn list(folder: &Path, monitor: &dyn Monitor) -> Result<Vec<PathBuf>> {
        const HELP: &str = "give a folder that holds a run or adapter folder for each expert";
        if Self::find(folder).is_some() {
            return Err(Error::input(folder.display(), "this is a single expert", HELP));
        }
        let unreadable = |error: io::Error| Error::input(folder.display(), format!("cannot be read: {error}"), HELP);
        let mut adapter_folders = Vec::new();
        for entry in folder.read_dir().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let path = entry.path();
            let name = entry.file_name();
            if name.to_string_lossy().starts_with('.') || name == CLASSIFIER || path.is_file() {
                continue;
            }
            if Self::find(&path).is_some() {
                adapter_folders.push(path);
            } else {
                monitor.warning(&format!("{} holds no adapter, and is left out", path.display()));
            }
        }
        if adapter_folders.is_empty() {
            return Err(Error::input(folder.display(), "there is no expert here", HELP));
        }
        adapter_folders.sort();
        Ok(adapter_folders)
    }
}
