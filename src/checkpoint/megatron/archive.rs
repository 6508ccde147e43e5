//! `.nemo` files, which are tar archives and may be compressed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use tempfile::TempDir;

use crate::checkpoint::{FETCH_AGAIN, is_plain_name};
use crate::util::error::{Error, Result};
use crate::util::limits;
use crate::util::monitor::{Monitor, check_stop};

/// Into a temporary folder. Only ordinary files with plain names are taken, so nothing can be written outside it.
pub fn unpack(path: &Path, monitor: &dyn Monitor) -> Result<TempDir> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::input(path.display(), format!("it is cut off, or no .nemo archive: {cause}"), FETCH_AGAIN)
    };
    let mut file = BufReader::new(File::open(path).map_err(|cause| Error::reading(path, &cause))?);
    let is_compressed = file.fill_buf().is_ok_and(|start| start.starts_with(b"\x1f\x8b"));
    let reader: Box<dyn Read> = if is_compressed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let (mut archive, folder, mut buffer) = (tar::Archive::new(reader), super::scratch()?, vec![0; 1 << 20]);
    let (packed, mut unpacked) = (path.metadata().map_or(0, |metadata| metadata.len()), 0u64);
    for entry in archive.entries().map_err(|cause| damaged(&cause))? {
        let mut entry = entry.map_err(|cause| damaged(&cause))?;
        unpacked = unpacked.saturating_add(entry.size()).saturating_add(4096);
        limits::check_decompressed(path.display(), unpacked, packed)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let parts = Vec::from_iter(name.split('/').filter(|part| *part != "."));
        if !entry.header().entry_type().is_file() || parts.is_empty() || !parts.iter().all(|part| is_plain_name(part)) {
            continue;
        }
        let to = folder.path().join(PathBuf::from_iter(parts));
        let on_disk = |cause: std::io::Error| {
            let problem = format!("it cannot be unpacked into {}: {cause}", to.display());
            Error::failure(
                path.display(),
                problem,
                "set TMPDIR to a folder with room, or unpack it with `tar` and give the folder",
            )
        };
        let mut out =
            to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(&to)).map_err(on_disk)?;
        let mut left = entry.size();
        while left > 0 {
            check_stop(monitor)?;
            match entry.read(&mut buffer).map_err(|cause| damaged(&cause))? {
                0 => return Err(damaged(&format!("it ends within {name}"))),
                count => left -= out.write_all(&buffer[..count]).map(|()| count as u64).map_err(on_disk)?,
            }
        }
    }
    Ok(folder)
}
