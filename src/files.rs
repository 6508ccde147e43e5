//! Reading and writing whole files, with errors that name them.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

pub(crate) fn is_gzip(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
}

/// The file's UTF-8 text, unpacked if need be and without a byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = fs::read(path).map_err(|cause| Error::reading(path, &cause))?;
    if is_gzip(path) {
        let packed = std::mem::take(&mut bytes);
        flate2::read::MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes).map_err(|cause| {
            Error::input(
                path.display(),
                format!("it cannot be unpacked: {cause}"),
                "fetch it again, or drop the .gz from its name",
            )
        })?;
    }
    let mut text = String::from_utf8(bytes).map_err(|cause| {
        let valid = &cause.as_bytes()[..cause.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        Error::input(format!("{}, line {line}", path.display()), "the text is not UTF-8", "save the file as UTF-8")
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, remedy: &str) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::input(path.display(), cause, remedy))
}

/// Replaces `path` in one step, so that a crash leaves the old content or the new, never a part.
pub(crate) fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || -> std::io::Result<()> {
        fs::create_dir_all(folder)?;
        // Opened by hand because the crate's own files are private to their owner.
        let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(content)?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(|cause| Error::writing(path, &cause))
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::writing(path, &cause.into()))?;
    write_atomically(path, (text + "\n").as_bytes())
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
pub(crate) fn user_cache() -> PathBuf {
    path_from_env("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
}
