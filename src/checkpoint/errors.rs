//! Errors that the readers of several file formats share.

use std::path::Path;

use crate::util::error::Error;

/// The help for a file that is damaged or cut off.
pub const DAMAGED_FILE_HELP: &str = "delete the file and download or copy it again";

/// The first bytes of the text that Git LFS leaves in place of a large file.
pub const LFS_POINTER_PREFIX: &[u8; 8] = b"version ";

/// Returns the error for a weight file that turns out to be a Git LFS pointer.
pub fn lfs_pointer_error(path: &Path) -> Error {
    Error::input(path.display(), "this is a Git LFS pointer, not the weights", "run `git lfs pull` there")
}
