//! Measuring and cleaning up the scratch folder, which is the only place where a sandboxed program may write.

use std::path::Path;
use std::{fs, io};

use super::limits::MAX_SCRATCH_BYTES;

/// The least that a file or a folder counts for, however small it is. This bounds their number.
const MIN_ENTRY_BYTES: u64 = 32 << 10;

/// Returns whether the folder holds more than its quota, or has a part that cannot be measured.
pub fn exceeds_quota(scratch_dir: &Path) -> bool {
    remaining_quota(scratch_dir, MAX_SCRATCH_BYTES).is_none()
}

/// Subtracts the size of everything in `dir` from `quota`.
///
/// Returns `None` if the quota runs out, or if a folder cannot be listed.
fn remaining_quota(dir: &Path, mut quota: u64) -> Option<u64> {
    let entries = match fs::read_dir(dir) {
        Ok(entries) => entries,
        // The program may have just removed the folder.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Some(quota),
        Err(_) => return None,
    };
    for entry in entries.flatten() {
        quota = match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => remaining_quota(&entry.path(), quota.checked_sub(MIN_ENTRY_BYTES)?)?,
            Ok(metadata) => quota.checked_sub(metadata.len().max(MIN_ENTRY_BYTES))?,
            Err(_) => quota.checked_sub(MIN_ENTRY_BYTES)?,
        };
    }
    Some(quota)
}

/// Resets the permissions of `dir` and of the folders in it, which the program may have changed to prevent removal.
#[cfg(unix)]
pub fn make_removable(dir: &Path) {
    use std::os::unix::fs::PermissionsExt;

    let _ = fs::set_permissions(dir, fs::Permissions::from_mode(0o700));
    let Ok(entries) = fs::read_dir(dir) else { return };
    for entry in entries.flatten() {
        // `file_type` does not follow a symbolic link.
        if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
            make_removable(&entry.path());
        }
    }
}
