//! One repository's folder in the cache, in the layout of `huggingface_hub`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::is_plain_name;
use crate::util::error::{Error, Result};
use crate::util::files::{AtomicFile, parent_dir, write_atomically};

pub struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit for which a branch, a tag or a commit's hash stands, if the cache knows it.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if let Ok(commit) = fs::read_to_string(self.folder.join("refs").join(revision)) {
            return Some(commit.trim().to_owned()).filter(|commit| is_plain_name(commit));
        }
        let is_commit = is_plain_name(revision) && self.folder.join("snapshots").join(revision).is_dir();
        is_commit.then(|| revision.to_owned())
    }

    pub fn record_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        write_atomically(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    pub fn file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.snapshot_path(commit, file)).filter(|path| path.exists())
    }

    /// Whether the commit has this file, if the hub has ever said so: in an answer about the file, or in the listing
    /// that `snapshot_download` keeps.
    pub fn commit_has(&self, commit: &str, file: &str) -> Option<bool> {
        if let Some(listing) = self.listing(commit) {
            return Some(listing["files"].get(file).is_some());
        }
        self.absence_marker(commit, file).exists().then_some(false)
    }

    fn listing(&self, commit: &str) -> Option<Value> {
        let bytes = fs::read(self.folder.join("trees").join(format!("{commit}.json"))).ok()?;
        let listing: Value = serde_json::from_slice(&bytes).ok()?;
        (listing["format_version"] == 1 && listing["files"].is_object()).then_some(listing)
    }

    /// The marker only saves a request, so a cache that cannot be written is no reason to stop.
    pub fn record_absence(&self, commit: &str, file: &str) {
        let _ = write_atomically(&self.absence_marker(commit, file), b"");
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn lock(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    /// Makes a blob appear in a snapshot: by a symbolic link where there are such, or else by a copy.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> Result<PathBuf> {
        let path = self.snapshot_path(commit, file);
        let on_disk = |cause: io::Error| Error::writing(&path, &cause);
        fs::create_dir_all(parent_dir(&path)).map_err(on_disk)?;
        if path.is_symlink() && !path.exists() {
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
        if !path.exists() && fs::hard_link(self.blob(etag), &path).is_err() {
            let copy = AtomicFile::new(&path)?;
            let mut blob = fs::File::open(self.blob(etag)).map_err(on_disk)?;
            io::copy(&mut blob, &mut copy.file()).map_err(on_disk)?;
            copy.commit()?;
        }
        Ok(path)
    }

    fn snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_in_subfolders_are_linked_and_marked_absent() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path(), "owner/model");
        write_atomically(&cache.blob("abc"), b"content").unwrap();
        for file in ["config.json", "additional_chat_templates/tool_use.jinja"] {
            assert_eq!(cache.commit_has("2", file), None);
            cache.record_absence("2", file);
            assert_eq!(cache.commit_has("2", file), Some(false));
            cache.link("abc", "1", file).unwrap();
            assert_eq!(fs::read(cache.file("1", file).unwrap()).unwrap(), b"content");
        }
    }
}
