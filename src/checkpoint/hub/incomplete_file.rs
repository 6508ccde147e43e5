//! The `.incomplete` file beside a blob, into which a download is written.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::util::files::parent_dir;

pub struct IncompleteFile {
    pub file: File,
    pub path: PathBuf,
    /// Removes a file from which no later process could resume.
    _delete_on_drop: Option<TempPath>,
}

impl IncompleteFile {
    /// Opens the file that outlives this process, with whatever an earlier one left in it. The caller must hold the
    /// blob's lock.
    ///
    /// The name depends on the host, because Lustre, GPFS and NFS may be mounted with locks that other hosts do not
    /// see.
    pub fn resumable(blob_path: &Path) -> io::Result<Self> {
        let host_name = sysinfo::System::host_name().unwrap_or_default();
        let host_hash = blake3::hash(host_name.as_bytes()).to_hex();
        let path = blob_path.with_extension(format!("{}.incomplete", &host_hash[..12]));
        match open_or_create(&path) {
            Ok(file) => Ok(Self { file, path, _delete_on_drop: None }),
            // Another user of a shared cache has left the file.
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Self::temporary(blob_path),
            Err(cause) => Err(cause),
        }
    }

    /// Creates an empty file under a name that no other process has.
    pub fn temporary(blob_path: &Path) -> io::Result<Self> {
        let dir = parent_dir(blob_path);
        fs::create_dir_all(dir)?;
        let prefix = format!("{}.", blob_path.file_name().unwrap_or_default().display());
        let mut builder = tempfile::Builder::new();
        builder.prefix(&prefix).suffix(".incomplete");
        // The file is opened by hand, because those that `tempfile` opens are private to their owner.
        let (file, temp_path) = builder.make_in(dir, |path| File::create_new(path))?.into_parts();
        Ok(Self { file, path: temp_path.to_path_buf(), _delete_on_drop: Some(temp_path) })
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.file.rewind()
    }

    /// Flushes the file to disk and makes it the blob.
    pub fn persist(self, blob_path: &Path) -> io::Result<()> {
        self.file.sync_data()?;
        fs::rename(&self.path, blob_path)
    }
}

/// Opens a file for writing without truncating it, and creates it and its folder if need be.
pub fn open_or_create(path: &Path) -> io::Result<File> {
    fs::create_dir_all(parent_dir(path))?;
    File::options().create(true).write(true).truncate(false).open(path)
}
