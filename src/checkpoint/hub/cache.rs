//! One repository's folder in the cache, in the layout of `huggingface_hub`.
//!
//! ```text
//! models--<owner>--<model>/
//!     blobs/<etag>                 the content of a file
//!     snapshots/<commit>/<file>    a link to a blob
//!     refs/<revision>              the commit of a branch or tag
//!     trees/<commit>.json          the list of a commit's files, which `snapshot_download` keeps
//!     .no_exist/<commit>/<file>    an empty marker for a file that the commit lacks
//! .locks/models--<owner>--<model>/<etag>.lock
//! ```

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::file_names::is_safe_file_name;
use crate::util::error::{Error, Result};
use crate::util::files::{AtomicFile, parent_dir, write_atomically};

pub struct RepoCache {
    pub dir: PathBuf,
    locks_dir: PathBuf,
}

impl RepoCache {
    pub fn new(cache_dir: &Path, repo_id: &str) -> Self {
        let name = format!("models--{}", repo_id.replace('/', "--"));
        Self { dir: cache_dir.join(&name), locks_dir: cache_dir.join(".locks").join(name) }
    }

    /// Returns the commit that a branch, a tag or a commit's hash stands for, if the cache knows it.
    pub fn resolve_revision(&self, revision: &str) -> Option<String> {
        if let Ok(content) = fs::read_to_string(self.ref_path(revision)) {
            let commit = content.trim();
            return is_safe_file_name(commit).then(|| commit.to_owned());
        }
        let is_commit = is_safe_file_name(revision) && self.dir.join("snapshots").join(revision).is_dir();
        is_commit.then(|| revision.to_owned())
    }

    /// Records the commit that a branch or tag stands for.
    pub fn record_revision(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        write_atomically(&self.ref_path(revision), commit.as_bytes())
    }

    /// Returns the path of a commit's file, if it is cached.
    pub fn cached_file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        let path = self.snapshot_path(commit, file);
        path.exists().then_some(path)
    }

    /// Returns whether the commit has this file, if the hub has ever said so: in a response about the file, or in the
    /// list of the commit's files.
    pub fn commit_has_file(&self, commit: &str, file: &str) -> Option<bool> {
        if let Some(tree) = self.read_tree(commit) {
            return Some(tree["files"].get(file).is_some());
        }
        if self.no_exist_path(commit, file).exists() { Some(false) } else { None }
    }

    fn read_tree(&self, commit: &str) -> Option<Value> {
        let bytes = fs::read(self.dir.join("trees").join(format!("{commit}.json"))).ok()?;
        let tree: Value = serde_json::from_slice(&bytes).ok()?;
        (tree["format_version"] == 1 && tree["files"].is_object()).then_some(tree)
    }

    /// Records that the commit lacks this file. That only saves a request, so a failure to write is ignored.
    pub fn record_absence(&self, commit: &str, file: &str) {
        let _ = write_atomically(&self.no_exist_path(commit, file), b"");
    }

    /// Makes a blob appear in a snapshot, by a symbolic link, a hard link or a copy, and returns its path there.
    pub fn link_into_snapshot(&self, etag: &str, commit: &str, file: &str) -> Result<PathBuf> {
        let path = self.snapshot_path(commit, file);
        let write_error = |cause: io::Error| Error::writing(&path, &cause);
        fs::create_dir_all(parent_dir(&path)).map_err(write_error)?;
        let is_dangling_link = path.is_symlink() && !path.exists();
        if is_dangling_link {
            // Another process may have removed it first.
            let _ = fs::remove_file(&path);
        }
        #[cfg(unix)]
        {
            let up_to_repository = "../".repeat(file.split('/').count() + 1);
            if std::os::unix::fs::symlink(format!("{up_to_repository}blobs/{etag}"), &path).is_ok() {
                return Ok(path);
            }
        }
        if !path.exists() && fs::hard_link(self.blob_path(etag), &path).is_err() {
            let copy = AtomicFile::new(&path)?;
            let mut blob = fs::File::open(self.blob_path(etag)).map_err(write_error)?;
            io::copy(&mut blob, &mut copy.file()).map_err(write_error)?;
            copy.commit()?;
        }
        Ok(path)
    }

    pub fn blob_path(&self, etag: &str) -> PathBuf {
        self.dir.join("blobs").join(etag)
    }

    pub fn lock_path(&self, etag: &str) -> PathBuf {
        self.locks_dir.join(format!("{etag}.lock"))
    }

    fn ref_path(&self, revision: &str) -> PathBuf {
        self.dir.join("refs").join(revision)
    }

    fn snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit).join(file)
    }

    fn no_exist_path(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit).join(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_in_subfolders_are_linked_and_marked_absent() {
        let cache_dir = tempfile::tempdir().unwrap();
        let cache = RepoCache::new(cache_dir.path(), "owner/model");
        write_atomically(&cache.blob_path("abc"), b"content").unwrap();
        for file in ["config.json", "additional_chat_templates/tool_use.jinja"] {
            assert_eq!(cache.commit_has_file("2", file), None);
            cache.record_absence("2", file);
            assert_eq!(cache.commit_has_file("2", file), Some(false));
            cache.link_into_snapshot("abc", "1", file).unwrap();
            assert_eq!(fs::read(cache.cached_file("1", file).unwrap()).unwrap(), b"content");
        }
    }
}
