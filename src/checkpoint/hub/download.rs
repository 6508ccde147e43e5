//! Downloads one file's content into the cache: resumably, verified against its hash, and locked against other
//! processes.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::time::Duration;

use super::cache::RepoCache;
use super::checksum::HashKind;
use super::client::{Client, RemoteFile};
use super::incomplete_file::{IncompleteFile, open_or_create};
use super::retry::{Backoff, TransientFailure, interruptible_sleep};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, Stage, check_stop};

const BUFFER_BYTES: usize = 1 << 18;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How often content that fails its hash is downloaded in all.
const MAX_DOWNLOADS: usize = 2;

pub struct Download<'a> {
    pub client: &'a Client,
    pub cache: &'a RepoCache,
    pub repo_id: &'a str,
    /// The file's name within the repository.
    pub file: &'a str,
    pub remote: &'a RemoteFile,
    pub monitor: &'a dyn Monitor,
}

/// How one `GET` request ended.
enum Transfer {
    Complete,
    /// It broke off, and another request may get further.
    Interrupted(TransientFailure),
}

impl Download<'_> {
    /// Makes sure that the cache has the file's blob.
    pub fn run(&self) -> Result<()> {
        let blob_path = self.cache.blob_path(&self.remote.etag);
        if blob_path.exists() {
            return Ok(());
        }
        let lock = self.acquire_lock()?;
        // The previous holder of the lock may have downloaded it.
        if blob_path.exists() {
            return Ok(());
        }

        let hash_kind = HashKind::from_etag(&self.remote.etag);
        // What a crash left may hold anything, so it is only resumed if a hash will tell.
        let incomplete = if lock.is_some() && hash_kind.is_some() {
            IncompleteFile::resumable(&blob_path)
        } else {
            IncompleteFile::temporary(&blob_path)
        };
        let mut incomplete = incomplete.map_err(|cause| Error::writing(&blob_path, &cause))?;

        for _ in 0..MAX_DOWNLOADS {
            self.transfer_with_retries(&mut incomplete)?;
            let is_valid = match hash_kind {
                Some(kind) => kind.hash_file(&incomplete.path, self.monitor)?.eq_ignore_ascii_case(&self.remote.etag),
                None => true,
            };
            if is_valid {
                return incomplete.persist(&blob_path).map_err(|cause| Error::writing(&blob_path, &cause));
            }
            incomplete.clear().map_err(|cause| Error::writing(&incomplete.path, &cause))?;
        }
        Err(self.error("its content twice failed to match the hash that the hub gives for it"))
    }

    /// Waits for any other process that downloads the same content. Returns `None` if the file system has no locks.
    fn acquire_lock(&self) -> Result<Option<File>> {
        let Ok(lock) = open_or_create(&self.cache.lock_path(&self.remote.etag)) else { return Ok(None) };
        let mut has_told_user = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Some(lock)),
                Err(TryLockError::Error(_)) => return Ok(None),
                Err(TryLockError::WouldBlock) => {}
            }
            if !has_told_user {
                self.monitor.note(&format!("Waiting for another process that downloads {}", self.file));
                has_told_user = true;
            }
            interruptible_sleep(LOCK_POLL_INTERVAL, self.monitor)?;
        }
    }

    /// Transfers until the file is complete. Each retry resumes the last transfer, and progress resets the backoff.
    fn transfer_with_retries(&self, incomplete: &mut IncompleteFile) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut max_len = 0;
        while let Transfer::Interrupted(failure) = self.transfer(incomplete)? {
            let len = incomplete.file.metadata().map_or(0, |metadata| metadata.len());
            if len > max_len {
                max_len = len;
                backoff = Backoff::default();
            }
            if !backoff.wait_to_retry(self.file, &failure, self.monitor)? {
                return Err(self.error(&failure.cause));
            }
        }
        Ok(())
    }

    /// Requests what the file still lacks, and appends it.
    fn transfer(&self, incomplete: &mut IncompleteFile) -> Result<Transfer> {
        let path = incomplete.path.clone();
        let write_error = |cause| Error::writing(&path, &cause);
        let mut len = incomplete.file.seek(SeekFrom::End(0)).map_err(write_error)?;
        if self.remote.size == Some(len) {
            return Ok(Transfer::Complete);
        }

        let can_resume = self.remote.size.is_some_and(|size| len < size);
        let response = match self.client.get(self.remote, if can_resume { len } else { 0 }) {
            Ok(response) => response,
            Err(failure) => return Ok(Transfer::Interrupted(failure)),
        };
        match response.status().as_u16() {
            // The server sends the requested range.
            206 if can_resume => {}
            // The server sends the whole file.
            200 => {
                incomplete.clear().map_err(write_error)?;
                len = 0;
            }
            status => {
                return match TransientFailure::from_response(status, response.headers()) {
                    Some(failure) => Ok(Transfer::Interrupted(failure)),
                    None => Err(self.error(&format!("HTTP status {status}"))),
                };
            }
        }

        let expected_len = self.remote.size.or(response.body().content_length());
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            check_stop(self.monitor)?;
            self.monitor.progress(Stage::Download(self.file), len, expected_len.unwrap_or(len));
            let num_read = match body.read(&mut buffer) {
                Ok(0) if expected_len.is_none_or(|expected| expected == len) => return Ok(Transfer::Complete),
                Ok(0) => {
                    let failure = TransientFailure::new(format!("the transfer ended after {len} bytes"));
                    return Ok(Transfer::Interrupted(failure));
                }
                Ok(num_read) => num_read,
                Err(cause) => return Ok(Transfer::Interrupted(TransientFailure::new(cause))),
            };
            len += num_read as u64;
            if expected_len.is_some_and(|expected| len > expected) {
                return Err(self.error("it is longer than the hub says"));
            }
            incomplete.file.write_all(&buffer[..num_read]).map_err(write_error)?;
        }
    }

    fn error(&self, cause: &str) -> Error {
        self.client.download_error(self.repo_id, self.file, cause)
    }
}
