//! Verifies a download against the hash that the hub gives as its ETag.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, check_stop};

const BUFFER_BYTES: usize = 1 << 18;

/// The kind of hash that an ETag is.
#[derive(Clone, Copy)]
pub enum HashKind {
    /// The hash of a file in large-file storage.
    Sha256,
    /// The object name of a file in Git itself.
    GitBlob,
}

impl HashKind {
    /// Tells the kind from the ETag's length. Returns `None` for an ETag that is no known hash.
    pub fn from_etag(etag: &str) -> Option<Self> {
        if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        match etag.len() {
            64 => Some(Self::Sha256),
            40 => Some(Self::GitBlob),
            _ => None,
        }
    }

    /// Returns the hash of a file in lower-case hexadecimal.
    pub fn hash_file(self, path: &Path, monitor: &dyn Monitor) -> Result<String> {
        let read_error = |cause| Error::reading(path, &cause);
        let mut file = File::open(path).map_err(read_error)?;
        let mut hasher = match self {
            Self::Sha256 => Context::new(&SHA256),
            Self::GitBlob => {
                let file_len = file.metadata().map_err(read_error)?.len();
                let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hasher.update(format!("blob {file_len}\0").as_bytes());
                hasher
            }
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let num_read = file.read(&mut buffer).map_err(read_error)?;
            if num_read == 0 {
                break;
            }
            check_stop(monitor)?;
            hasher.update(&buffer[..num_read]);
        }
        Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}
