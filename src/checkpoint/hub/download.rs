//! Bringing one file's content into the cache: whole, checked against its hash, and safe from other processes.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use tempfile::TempPath;

use super::Repository;
use super::client::Remote;
use super::retry::{Backoff, Setback, sleep};
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;
use crate::util::monitor::{Monitor, Stage, check_stop};

const BUFFER_BYTES: usize = 1 << 18;

pub struct Download<'a> {
    pub repository: &'a Repository,
    pub file: &'a str,
    pub remote: &'a Remote,
    pub monitor: &'a dyn Monitor,
}

impl Download<'_> {
    pub fn run(&self) -> Result<()> {
        let blob = self.repository.cache.blob(&self.remote.etag);
        if blob.exists() {
            return Ok(());
        }
        let lock = self.lock()?;
        if blob.exists() {
            return Ok(());
        }
        let checksum = Checksum::of_etag(&self.remote.etag);
        // What a crash left may hold anything, so it is only taken up if a hash will tell.
        let partial = match lock.is_some() && checksum.is_some() {
            true => Partial::resumable(&blob),
            false => Partial::private(&blob),
        };
        let mut partial = partial.map_err(|cause| Error::writing(&blob, &cause))?;
        for _ in 0..2 {
            self.complete(&mut partial)?;
            let is_sound = match checksum {
                Some(checksum) => {
                    checksum.of_file(&partial.path, self.monitor)?.eq_ignore_ascii_case(&self.remote.etag)
                }
                None => true,
            };
            if is_sound {
                return partial.persist(&blob).map_err(|cause| Error::writing(&blob, &cause));
            }
            partial.clear().map_err(|cause| Error::writing(&partial.path, &cause))?;
        }
        Err(self.failure("its content twice failed to match the hash that the hub gives for it"))
    }

    /// Waits for any other process that downloads the same content. `None` where the file system has no locks.
    fn lock(&self) -> Result<Option<File>> {
        let Ok(lock) = open(&self.repository.cache.lock(&self.remote.etag)) else { return Ok(None) };
        let mut is_announced = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Some(lock)),
                Err(TryLockError::Error(_)) => return Ok(None),
                Err(TryLockError::WouldBlock) => {}
            }
            if !is_announced {
                self.monitor.note(&format!("Waiting for another process that downloads {}", self.file));
                is_announced = true;
            }
            sleep(Duration::from_millis(100), self.monitor)?;
        }
    }

    /// Each try goes on from where the last one broke off.
    fn complete(&self, partial: &mut Partial) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut farthest = 0;
        while let Some(setback) = self.append(partial)? {
            let reached = partial.file.metadata().map_or(0, |metadata| metadata.len());
            if reached > farthest {
                farthest = reached;
                backoff = Backoff::default();
            }
            if !backoff.wait(self.file, &setback, self.monitor)? {
                return Err(self.failure(&setback.cause));
            }
        }
        Ok(())
    }

    /// Fetches what `partial` still lacks. Returns what broke the transfer off, if another try may get further.
    fn append(&self, partial: &mut Partial) -> Result<Option<Setback>> {
        let path = partial.path.clone();
        let on_disk = |cause| Error::writing(&path, &cause);
        let mut done = partial.file.seek(SeekFrom::End(0)).map_err(on_disk)?;
        if self.remote.size == Some(done) {
            return Ok(None);
        }
        let can_resume = self.remote.size.is_some_and(|size| done < size);
        let response = match self.repository.client.get(self.remote, if can_resume { done } else { 0 }) {
            Ok(response) => response,
            Err(setback) => return Ok(Some(setback)),
        };
        match response.status().as_u16() {
            206 if can_resume => {}
            200 => {
                partial.clear().map_err(on_disk)?;
                done = 0;
            }
            status => {
                let setback = Setback::of_response(status, response.headers());
                return setback.map(Some).ok_or_else(|| self.failure(&format!("HTTP status {status}")));
            }
        }
        let size = self.remote.size.or(response.body().content_length());
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            check_stop(self.monitor)?;
            self.monitor.progress(Stage::Download(self.file), done, size.unwrap_or(done));
            let count = match body.read(&mut buffer) {
                Ok(0) if size.is_none_or(|size| size == done) => return Ok(None),
                Ok(0) => return Ok(Some(Setback::new(format!("the transfer ended after {done} bytes")))),
                Ok(count) => count,
                Err(cause) => return Ok(Some(Setback::new(cause))),
            };
            done += count as u64;
            if size.is_some_and(|size| done > size) {
                return Err(self.failure("it is longer than the hub says"));
            }
            partial.file.write_all(&buffer[..count]).map_err(on_disk)?;
        }
    }

    fn failure(&self, cause: &str) -> Error {
        self.repository.unreachable(self.file, cause)
    }
}

/// The file beside a blob into which its content is written.
struct Partial {
    file: File,
    path: PathBuf,
    /// Removes a file that no later process could take up.
    _cleanup: Option<TempPath>,
}

impl Partial {
    /// For the holder of the lock. It is named after this machine, because Lustre, GPFS and NFS may be mounted with locks
    /// that other machines do not see.
    fn resumable(blob: &Path) -> io::Result<Self> {
        let host = sysinfo::System::host_name().unwrap_or_default();
        let path = blob.with_extension(format!("{}.incomplete", &blake3::hash(host.as_bytes()).to_hex()[..12]));
        match open(&path) {
            Ok(file) => Ok(Self { file, path, _cleanup: None }),
            // Another user of a shared cache has left it.
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Self::private(blob),
            Err(cause) => Err(cause),
        }
    }

    /// Under a name that no other process has.
    fn private(blob: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent_dir(blob))?;
        let prefix = format!("{}.", blob.file_name().unwrap_or_default().display());
        let mut builder = tempfile::Builder::new();
        builder.prefix(&prefix).suffix(".incomplete");
        // Opened by hand because the crate's own files are private to their owner.
        let (file, cleanup) = builder.make_in(parent_dir(blob), |path| File::create_new(path))?.into_parts();
        Ok(Self { file, path: cleanup.to_path_buf(), _cleanup: Some(cleanup) })
    }

    fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.file.rewind()
    }

    fn persist(self, blob: &Path) -> io::Result<()> {
        self.file.sync_data()?;
        fs::rename(&self.path, blob)
    }
}

fn open(path: &Path) -> io::Result<File> {
    fs::create_dir_all(parent_dir(path))?;
    File::options().create(true).write(true).truncate(false).open(path)
}

/// The hash that an ETag of the hub is.
#[derive(Clone, Copy)]
enum Checksum {
    /// Of a file in large-file storage.
    Sha256,
    /// The object name of a file in Git itself.
    GitBlob,
}

impl Checksum {
    fn of_etag(etag: &str) -> Option<Self> {
        match etag.len() {
            _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
            64 => Some(Self::Sha256),
            40 => Some(Self::GitBlob),
            _ => None,
        }
    }

    fn of_file(self, path: &Path, monitor: &dyn Monitor) -> Result<String> {
        let unreadable = |cause| Error::reading(path, &cause);
        let mut file = File::open(path).map_err(unreadable)?;
        let mut hash = match self {
            Self::Sha256 => Context::new(&SHA256),
            Self::GitBlob => {
                let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hash.update(format!("blob {}\0", file.metadata().map_err(unreadable)?.len()).as_bytes());
                hash
            }
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
            check_stop(monitor)?;
            hash.update(&buffer[..count]);
        }
        Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}
