//! Several adapters: a list of folders, or a folder of experts.

use super::Adapter;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// In a folder of experts, the one that picks among the others.
pub const CLASSIFIER: &str = "classifier";

impl Adapter {
    /// Each under its folder's name, or under its whole path where that is taken.
    pub(crate) fn load_named<'a>(folders: impl Iterator<Item = &'a Path>) -> Result<Vec<(String, Self)>> {
        let (mut named, mut seen) = (Vec::<(String, Self)>::new(), BTreeSet::new());
        for folder in folders {
            let short = folder.iter().rfind(|part| *part != "adapter").unwrap_or_default().to_string_lossy();
            if !seen.insert(Self::find(folder).and_then(|path| path.canonicalize().ok()).unwrap_or(folder.to_owned())) {
                return Err(Error::input(folder.display(), "the expert is given more than once", "give it once"));
            }
            let is_free = named.iter().all(|(other, _)| *other != short);
            let name = if is_free { short.into_owned() } else { folder.display().to_string() };
            named.push((name, Self::load(folder)?));
        }
        Ok(named)
    }

    /// The adapters and runs in a folder of experts, sorted, without its classifier.
    pub(crate) fn list(folder: &Path, monitor: &dyn Monitor) -> Result<Vec<PathBuf>> {
        const REMEDY: &str = "give a folder that holds a run or adapter folder for each expert";
        if Self::find(folder).is_some() {
            return Err(Error::input(folder.display(), "this is a single expert", REMEDY));
        }
        let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries =
            entries.map_err(|cause| Error::input(folder.display(), format!("cannot be read: {cause}"), REMEDY))?;
        let is_listed = |name: &str| !name.starts_with('.') && name != CLASSIFIER;
        let listed =
            entries.iter().filter(|entry| is_listed(&entry.file_name().to_string_lossy())).map(|entry| entry.path());
        let (mut experts, others): (Vec<_>, Vec<_>) =
            listed.filter(|path| !path.is_file()).partition(|path| Self::find(path).is_some());
        others
            .iter()
            .for_each(|path| monitor.warning(&format!("{} holds no adapter, and is left out", path.display())));
        if experts.is_empty() {
            return Err(Error::input(folder.display(), "there is no expert here", REMEDY));
        }
        experts.sort();
        Ok(experts)
    }
}
