//! Unpacks `.nemo` files, which are tar archives and may be compressed with gzip.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tempfile::TempDir;

use crate::checkpoint::errors::DAMAGED_FILE_HELP;
use crate::checkpoint::file_names::is_safe_file_name;
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;
use crate::util::limits;
use crate::util::monitor::{Monitor, check_stop};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const BUFFER_BYTES: usize = 1 << 20;

/// What each entry counts towards the limit beside its content, so that there cannot be endless empty ones.
const ENTRY_OVERHEAD_BYTES: u64 = 4096;

pub fn create_temp_dir() -> Result<TempDir> {
    TempDir::with_prefix("temper-").map_err(|cause| Error::writing(&std::env::temp_dir(), &cause))
}

/// Unpacks an archive into a temporary folder. Only regular files with safe names are taken, so nothing can be written
/// outside it.
pub fn unpack(path: &Path, monitor: &dyn Monitor) -> Result<TempDir> {
    let mut file = BufReader::new(File::open(path).map_err(|cause| Error::reading(path, &cause))?);
    let is_compressed = file.fill_buf().is_ok_and(|start| start.starts_with(GZIP_MAGIC));
    let reader: Box<dyn Read> = if is_compressed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut archive = tar::Archive::new(reader);

    let dir = create_temp_dir()?;
    let archive_bytes = path.metadata().map_or(0, |metadata| metadata.len());
    let mut unpacked_bytes: u64 = 0;
    let mut buffer = vec![0; BUFFER_BYTES];
    for entry in archive.entries().map_err(|cause| damaged_error(path, cause))? {
        let mut entry = entry.map_err(|cause| damaged_error(path, cause))?;
        unpacked_bytes = unpacked_bytes.saturating_add(entry.size()).saturating_add(ENTRY_OVERHEAD_BYTES);
        limits::check_decompressed(path.display(), unpacked_bytes, archive_bytes)?;
        if !entry.header().entry_type().is_file() {
            continue;
        }
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let Some(relative_path) = safe_relative_path(&name) else { continue };

        let target = dir.path().join(relative_path);
        let write_error = |cause| unpack_error(path, &target, cause);
        fs::create_dir_all(parent_dir(&target)).map_err(write_error)?;
        let mut output = File::create(&target).map_err(write_error)?;
        let mut remaining_bytes = entry.size();
        while remaining_bytes > 0 {
            check_stop(monitor)?;
            let num_read = entry.read(&mut buffer).map_err(|cause| damaged_error(path, cause))?;
            if num_read == 0 {
                return Err(damaged_error(path, format!("it ends within {name}")));
            }
            output.write_all(&buffer[..num_read]).map_err(write_error)?;
            remaining_bytes -= num_read as u64;
        }
    }
    Ok(dir)
}

/// Returns the path of an entry without its `.` components, or `None` if any other component is not a safe name.
fn safe_relative_path(entry_name: &str) -> Option<PathBuf> {
    let components: Vec<&str> = entry_name.split('/').filter(|component| *component != ".").collect();
    if components.is_empty() || !components.iter().all(|component| is_safe_file_name(component)) {
        return None;
    }
    Some(components.into_iter().collect())
}

fn damaged_error(archive: &Path, cause: impl Display) -> Error {
    Error::input(archive.display(), format!("it is cut off, or no .nemo archive: {cause}"), DAMAGED_FILE_HELP)
}

fn unpack_error(archive: &Path, target: &Path, cause: io::Error) -> Error {
    Error::failure(
        archive.display(),
        format!("it cannot be unpacked into {}: {cause}", target.display()),
        "set TMPDIR to a folder with room, or unpack it with `tar` and give the folder",
    )
}
