//! One model on the hub: looks a file up in the cache, then asks the hub, and decides what each failure means.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::RepoCache;
use super::client::{Client, HeadResult};
use super::download::Download;
use super::retry::Backoff;
use super::settings::HubSettings;
use crate::checkpoint::file_names::{WEIGHT_FILES, is_safe_file_name};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// A hub that has never answered is most likely out of this machine's reach, so it gets fewer retries.
const MAX_RETRIES_BEFORE_FIRST_RESPONSE: u32 = 2;

/// A model repository at one revision.
pub struct Repository {
    /// `owner/model`, or only `model`.
    repo_id: String,
    /// The branch, tag or commit, as the user gave it.
    revision: Option<String>,
    /// The commit that the revision resolved to. It is kept because another process may move the cache's branch.
    commit: OnceLock<String>,
    cache: RepoCache,
    client: Client,
    hub_has_responded: AtomicBool,
    /// Why the hub was given up on, if it never responded.
    unreachable_cause: OnceLock<String>,
}

/// What is known of a file after the cache and the hub were asked.
enum Lookup {
    Present(PathBuf),
    Absent,
    /// This process has no access to the hub, for the reason in the error: offline mode, no token, or no network.
    /// A hub that is merely failing does not count.
    NoAccess(Error),
}

impl Repository {
    /// Parses `[owner/]model[@revision]`, and returns `None` for anything else. No request is made.
    pub fn parse(name: &str) -> Option<Self> {
        let (repo_id, revision) = match name.split_once('@') {
            Some((repo_id, revision)) => (repo_id, Some(revision)),
            None => (name, None),
        };
        if repo_id.split('/').count() > 2 || !is_safe_path(repo_id) || !revision.is_none_or(is_safe_path) {
            return None;
        }
        let settings = HubSettings::from_env();
        let repository = Self {
            repo_id: repo_id.to_owned(),
            revision: revision.map(str::to_owned),
            commit: OnceLock::new(),
            cache: RepoCache::new(&settings.cache_dir, repo_id),
            client: Client::new(settings),
            hub_has_responded: AtomicBool::new(false),
            unreachable_cause: OnceLock::new(),
        };
        if let Some(commit) = repository.cache.resolve_revision(repository.revision_or_main()) {
            repository.commit.get_or_init(|| commit);
        }
        Some(repository)
    }

    pub fn repo_id(&self) -> &str {
        &self.repo_id
    }

    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    fn revision_or_main(&self) -> &str {
        self.revision().unwrap_or("main")
    }

    /// Returns the file's path in the cache, after downloading it if need be, or `None` if the model has no such file.
    pub fn fetch(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match self.look_up(file, monitor)? {
            Lookup::Present(path) => Ok(Some(path)),
            Lookup::Absent => Ok(None),
            Lookup::NoAccess(error) => Err(error),
        }
    }

    /// Fetches a file that the model may lack. Without access to the hub, a model whose weights are cached is taken to
    /// consist of its cached files.
    pub fn fetch_optional(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match self.look_up(file, monitor)? {
            Lookup::Present(path) => Ok(Some(path)),
            Lookup::Absent => Ok(None),
            Lookup::NoAccess(_) if self.is_usable_without(file) => Ok(None),
            Lookup::NoAccess(error) => Err(error),
        }
    }

    /// Returns whether the cache has the model's weights, and no record that the model needs the uncached `file`.
    fn is_usable_without(&self, file: &str) -> bool {
        let Some(commit) = self.commit.get() else { return false };
        let has_weights = WEIGHT_FILES.iter().any(|weights| self.cache.cached_file(commit, weights).is_some());
        // A repository may have its weights in several formats, of which one is enough.
        let is_needed = self.cache.commit_has_file(commit, file) == Some(true) && !WEIGHT_FILES.contains(&file);
        has_weights && !is_needed
    }

    fn look_up(&self, file: &str, monitor: &dyn Monitor) -> Result<Lookup> {
        if !is_safe_path(file) {
            return Err(Error::input(self.file_location(file), "this is no plain file name", "rename the file"));
        }
        if let Some(commit) = self.commit.get() {
            if let Some(path) = self.cache.cached_file(commit, file) {
                return Ok(Lookup::Present(path));
            }
            if self.cache.commit_has_file(commit, file) == Some(false) {
                return Ok(Lookup::Absent);
            }
        }
        if let Some(variable) = self.client.settings.offline_variable {
            return Ok(Lookup::NoAccess(self.offline_error(file, variable)));
        }
        if let Some(cause) = self.unreachable_cause.get() {
            return Ok(Lookup::NoAccess(self.download_error(file, cause)));
        }
        self.look_up_on_hub(file, monitor)
    }

    fn look_up_on_hub(&self, file: &str, monitor: &dyn Monitor) -> Result<Lookup> {
        match self.head_with_retries(file, monitor)? {
            HeadResult::Found(remote) => {
                let commit = self.pin_commit(&remote.commit)?;
                let Self { repo_id, cache, client, .. } = self;
                Download { client, cache, repo_id, file, remote: &remote, monitor }.run()?;
                Ok(Lookup::Present(cache.link_into_snapshot(&remote.etag, commit, file)?))
            }
            HeadResult::NotInCommit(commit) => {
                self.pin_commit(&commit)?;
                self.cache.record_absence(&commit, file);
                Ok(Lookup::Absent)
            }
            HeadResult::NotFound => self.interpret_unconfirmed_404(file),
            HeadResult::Denied => Ok(Lookup::NoAccess(self.denied_error(file))),
            HeadResult::NoResponse(failure) if !self.hub_has_responded.load(Ordering::Relaxed) => {
                if self.is_usable_without(file) {
                    let endpoint = &self.client.settings.endpoint;
                    monitor.note(&format!("{endpoint} cannot be reached, so {} is used as it is cached", self.repo_id));
                }
                let cause = self.unreachable_cause.get_or_init(|| failure.cause);
                Ok(Lookup::NoAccess(self.download_error(file, cause)))
            }
            HeadResult::NoResponse(failure) | HeadResult::Busy(failure) => {
                Err(self.download_error(file, &failure.cause))
            }
            HeadResult::PermanentFailure(cause) => Err(self.download_error(file, &cause)),
        }
    }

    /// Asks the hub about a file, and retries transient failures with exponential backoff.
    fn head_with_retries(&self, file: &str, monitor: &dyn Monitor) -> Result<HeadResult> {
        let revision = self.commit.get().map_or(self.revision_or_main(), String::as_str);
        let mut backoff = Backoff::default();
        loop {
            let result = self.client.head(&self.repo_id, revision, file);
            if !matches!(result, HeadResult::NoResponse(_)) {
                self.hub_has_responded.store(true, Ordering::Relaxed);
            }
            let (HeadResult::Busy(failure) | HeadResult::NoResponse(failure)) = &result else { return Ok(result) };
            let is_unreachable =
                !self.hub_has_responded.load(Ordering::Relaxed) && backoff.retries == MAX_RETRIES_BEFORE_FIRST_RESPONSE;
            if is_unreachable || !backoff.wait_to_retry(file, failure, monitor)? {
                return Ok(result);
            }
        }
    }

    /// Makes `commit` the one for all further files, unless one is pinned already. Returns the pinned commit.
    fn pin_commit(&self, commit: &str) -> Result<&str> {
        if self.commit.get().is_none() {
            self.cache.record_revision(self.revision_or_main(), commit)?;
        }
        Ok(self.commit.get_or_init(|| commit.to_owned()))
    }

    /// Handles a 404 without the hub's own error code. It is never cached, and is not believed against the cache.
    fn interpret_unconfirmed_404(&self, file: &str) -> Result<Lookup> {
        let Some(commit) = self.commit.get() else { return Err(self.denied_error(file)) };
        if self.cache.commit_has_file(commit, file) == Some(true) {
            return Err(self.download_error(file, "HTTP status 404, though the model has this file"));
        }
        Ok(Lookup::Absent)
    }

    fn file_location(&self, file: &str) -> String {
        format!("{}/{file}", self.repo_id)
    }

    fn offline_error(&self, file: &str, variable: &str) -> Error {
        Error::failure(
            self.file_location(file),
            format!("it is not cached in {}, and {variable} forbids a download", self.cache.dir.display()),
            format!("unset {variable}, or give the path of a model folder"),
        )
    }

    fn denied_error(&self, file: &str) -> Error {
        const ACCESS_HELP: &str = "for a gated or private model, get access on its page and set HF_TOKEN";
        let endpoint = &self.client.settings.endpoint;
        if self.commit.get().is_some() {
            let problem = format!("it is not cached, and {endpoint} withholds it");
            return Error::input(self.file_location(file), problem, ACCESS_HELP);
        }
        let revision = self.revision_or_main();
        Error::input(
            &self.repo_id,
            format!("this is no folder, and {endpoint} offers no such model at revision `{revision}`"),
            format!("check the name; {ACCESS_HELP}"),
        )
    }

    fn download_error(&self, file: &str, cause: &str) -> Error {
        self.client.download_error(&self.repo_id, file, cause)
    }
}

/// Returns whether a path with slashes stays within the folder that it is joined to, and needs no escaping in a URL.
fn is_safe_path(path: &str) -> bool {
    path.split('/').all(is_safe_file_name)
}
