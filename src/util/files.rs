//! Reading and writing whole files, atomically and with errors that name them.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::error::{Error, Result};

/// The help for a model's config or tokenizer file that is damaged.
pub const REDOWNLOAD_HELP: &str = "download or copy the file again";

/// Reads a UTF-8 file that a program wrote, and removes any byte order mark.
///
/// A file that a person saved may have another encoding, and goes through `text::decode`.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|cause| Error::reading(path, &cause))?;
    match text.strip_prefix('\u{feff}') {
        Some(without_bom) => Ok(without_bom.to_owned()),
        None => Ok(text),
    }
}

/// Reads a JSON file. `help` goes into the error if the content is wrong.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, help: &str) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::input(path.display(), cause, help))
}

/// A temporary file that replaces its destination in one step, so that a crash leaves the old content or the new.
///
/// Dropping it without [`Self::commit`] deletes it.
pub(crate) struct AtomicFile {
    destination: PathBuf,
    temporary: NamedTempFile,
}

impl AtomicFile {
    /// Creates the temporary file beside `path`, and any folders that are missing.
    pub fn new(path: &Path) -> Result<Self> {
        let write_error = |cause| Error::writing(path, &cause);
        let dir = parent_dir(path);
        fs::create_dir_all(dir).map_err(write_error)?;
        // The file is opened here, because those that `tempfile` opens can be read only by their owner.
        let temporary =
            tempfile::Builder::new().make_in(dir, |path| fs::File::create_new(path)).map_err(write_error)?;
        Ok(Self { destination: path.to_owned(), temporary })
    }

    /// Returns the path of the destination.
    pub fn path(&self) -> &Path {
        &self.destination
    }

    /// Returns the temporary file, to which the new content is written.
    pub fn file(&self) -> &fs::File {
        self.temporary.as_file()
    }

    /// Flushes the new content to the disk, and renames it to the destination.
    pub fn commit(self) -> Result<()> {
        let Self { destination, temporary } = self;
        temporary.as_file().sync_data().map_err(|cause| Error::writing(&destination, &cause))?;
        temporary.persist(&destination).map_err(|failure| Error::writing(&destination, &failure.error))?;
        Ok(())
    }
}

/// Writes a whole file through an [`AtomicFile`].
pub(crate) fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    let atomic_file = AtomicFile::new(path)?;
    atomic_file.file().write_all(content).map_err(|cause| Error::writing(path, &cause))?;
    atomic_file.commit()
}

/// Writes indented JSON atomically.
pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::writing(path, &cause.into()))?;
    write_atomically(path, (text + "\n").as_bytes())
}

/// Writes a JSON object with the added key `format_version`.
pub(crate) fn write_versioned(path: &Path, version: u64, object: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        #[serde(flatten)]
        object: T,
        format_version: u64,
    }
    write_json(path, &Versioned { object, format_version: version })
}

/// Reads what [`write_versioned`] wrote. The version is checked first, since another version may have other fields.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, supported: u64, help: &str) -> Result<T> {
    let object: Value = read_json(path, help)?;
    check_version(path, object["format_version"].as_u64(), supported)?;
    serde_json::from_value(object).map_err(|cause| Error::input(path.display(), cause, help))
}

/// Refuses a stored file whose format version is missing or is not the `supported` one.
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

/// Returns the sorted names in a folder, without any that is not Unicode. It is empty if the folder cannot be read.
pub(crate) fn list_dir(dir: &Path) -> Vec<String> {
    let Ok(entries) = dir.read_dir() else { return Vec::new() };
    let mut names: Vec<String> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// Returns the folder that contains `path`, which is `.` for a bare file name.
pub(crate) fn parent_dir(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// Refuses an output folder in which new files could overwrite anything. It must be empty, or not exist yet.
pub(crate) fn check_output_dir_is_empty(dir: &Path) -> Result<()> {
    // A path such as `missing/../full` does not exist now, but names a full folder once `missing` has been created.
    if dir.ancestors().any(|ancestor| ancestor.ends_with("..") && !ancestor.exists()) {
        let problem = "it leads back out of a folder that does not exist";
        return Err(Error::input(dir.display(), problem, "write it without `..`"));
    }
    let is_empty_dir = dir.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if dir.exists() && !is_empty_dir {
        let problem = "something other than an empty folder exists here";
        return Err(Error::input(dir.display(), problem, "choose another folder with --out"));
    }
    Ok(())
}

/// Returns the path in an environment variable, unless that is unset or empty.
pub(crate) fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Returns the user's folder for caches, which is found as the Hugging Face tools find it on every platform.
pub(crate) fn user_cache_dir() -> PathBuf {
    path_from_env("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
}

/// Returns the folder for what Temper can compute again, such as decompositions.
pub(crate) fn temper_cache_dir() -> PathBuf {
    path_from_env("TEMPER_CACHE").unwrap_or_else(|| user_cache_dir().join("temper"))
}

/// Returns the size of the files in `folder`, as far as they can be read.
pub(crate) fn total_file_bytes(folder: &Path) -> u64 {
    let Ok(entries) = folder.read_dir() else { return 0 };
    entries.flatten().filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len()).sum()
}
