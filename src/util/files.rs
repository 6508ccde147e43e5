//! Reading and writing whole files, with errors that name them.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::util::error::{Error, Result};

/// The remedy for a model's config or tokenizer file that is damaged.
pub const REDOWNLOAD_HELP: &str = "download or copy the file again";

/// The text of a file that a program wrote: UTF-8, with any byte order mark removed.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|cause| Error::reading(path, &cause))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, remedy: &str) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::input(path.display(), cause, remedy))
}

/// New content for a path. It takes the place of the old in one step, so that a crash leaves one or the other.
pub(crate) struct AtomicFile {
    path: PathBuf,
    file: NamedTempFile,
}

impl AtomicFile {
    pub fn new(path: &Path) -> Result<Self> {
        let folder = parent_dir(path);
        // Opened by hand because the crate's own files are private to their owner.
        let file = fs::create_dir_all(folder)
            .and_then(|()| tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path)));
        Ok(Self { path: path.to_owned(), file: file.map_err(|cause| Error::writing(path, &cause))? })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &fs::File {
        self.file.as_file()
    }

    pub fn commit(self) -> Result<()> {
        let persisted = self.file().sync_data().and_then(|()| Ok(self.file.persist(&self.path)?));
        persisted.map(drop).map_err(|cause| Error::writing(&self.path, &cause))
    }
}

/// The names in a folder, sorted. None if it cannot be read.
pub(crate) fn list_dir(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}

pub(crate) fn parent_dir(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(crate) fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    let replacement = AtomicFile::new(path)?;
    replacement.file().write_all(content).map_err(|cause| Error::writing(path, &cause))?;
    replacement.commit()
}

/// Refuses a folder for new files that would overwrite anything.
pub(crate) fn check_output_dir_is_empty(folder: &Path) -> Result<()> {
    if folder.ancestors().any(|path| path.ends_with("..") && !path.exists()) {
        return Err(Error::input(
            folder.display(),
            "it leads back out of a folder that does not exist",
            "write it without `..`",
        ));
    }
    if folder.exists() && !folder.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
        let problem = "something other than an empty folder exists here";
        return Err(Error::input(folder.display(), problem, "choose another folder with --out"));
    }
    Ok(())
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::writing(path, &cause.into()))?;
    write_atomically(path, (text + "\n").as_bytes())
}

/// Reads what [`write_versioned`] wrote. The version is checked first, since another may have other fields.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, supported: u64, remedy: &str) -> Result<T> {
    let object: Value = read_json(path, remedy)?;
    check_version(path, object["format_version"].as_u64(), supported)?;
    serde_json::from_value(object).map_err(|cause| Error::input(path.display(), cause, remedy))
}

/// Writes a JSON object with its `format_version`.
pub(crate) fn write_versioned(path: &Path, version: u64, object: &impl Serialize) -> Result<()> {
    let mut object = serde_json::json!(object);
    object["format_version"] = version.into();
    write_json(path, &object)
}

/// Refuses a stored file whose format is not `supported`.
pub(crate) fn check_version(path: &Path, found: Option<u64>, supported: u64) -> Result<()> {
    match found {
        Some(version) if version == supported => Ok(()),
        Some(version) => Err(Error::input(
            path.display(),
            format!("its format has version {version}, and this Temper reads version {supported}"),
            "upgrade Temper",
        )),
        None => Err(Error::input(path.display(), "it has no `format_version`", "use a file that Temper wrote")),
    }
}

/// The path in an environment variable, unless that is unset or empty.
pub(crate) fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The user's folder for caches, found as the Hugging Face tools find it on every platform.
pub(crate) fn user_cache_dir() -> PathBuf {
    path_from_env("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
}
