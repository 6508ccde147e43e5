//! Models on the Hugging Face hub, through its standard cache, which is shared with the Python tools.
//!
//! A cached file is used without asking the hub, so a model never changes under a user. All of a model's files come
//! from the commit that its first file came from.

mod cache;
mod client;
mod download;
mod retry;
mod settings;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use cache::Cache;
use client::{Answer, Client};
use download::Download;
use retry::Backoff;
use settings::Settings;

use super::is_plain_name;
use super::weights::WEIGHT_FILES;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// A hub that has not answered once is most likely out of this machine's reach, and is given up sooner.
const RETRIES_AT_FIRST_CONTACT: u32 = 2;

pub struct Repository {
    name: String,
    /// As the user gave it.
    revision: Option<String>,
    /// What the revision stands for. Another process may move the cache's branch meanwhile.
    commit: OnceLock<String>,
    cache: Cache,
    client: Client,
    has_answered: AtomicBool,
    /// Why the hub was given up, if it never answered.
    silence: OnceLock<String>,
}

/// What is known of a file after the cache and the hub were asked.
enum Lookup {
    Present(PathBuf),
    Absent,
    /// The hub is closed to this process, for the reason in the error: by the user's wish, for want of a token, or for
    /// want of a network. A hub that is only out of order is not closed.
    Closed(Error),
}

impl Repository {
    /// `None` unless `name` has the form `[owner/]model[@revision]`.
    pub fn named(name: &str) -> Option<Self> {
        let (name, revision) = match name.split_once('@') {
            Some((name, revision)) => (name, Some(revision)),
            None => (name, None),
        };
        if name.split('/').count() > 2 || !is_plain_path(name) || !revision.is_none_or(is_plain_path) {
            return None;
        }
        let settings = Settings::from_env();
        let repository = Self {
            name: name.to_owned(),
            revision: revision.map(str::to_owned),
            commit: OnceLock::new(),
            cache: Cache::new(&settings.cache, name),
            client: Client::new(settings),
            has_answered: AtomicBool::new(false),
            silence: OnceLock::new(),
        };
        if let Some(commit) = repository.cache.commit_of(repository.revision_or_main()) {
            repository.commit.get_or_init(|| commit);
        }
        Some(repository)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    fn revision_or_main(&self) -> &str {
        self.revision().unwrap_or("main")
    }

    /// The file's path in the cache, or `None` if the model has no such file.
    pub fn fetch(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match self.look_up(file, monitor)? {
            Lookup::Present(path) => Ok(Some(path)),
            Lookup::Absent => Ok(None),
            Lookup::Closed(reason) => Err(reason),
        }
    }

    /// Like [`Self::fetch`], but while the hub is closed a model whose weights are cached is what the cache has of it.
    pub fn optional(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        match self.look_up(file, monitor)? {
            Lookup::Present(path) => Ok(Some(path)),
            Lookup::Absent => Ok(None),
            Lookup::Closed(_) if self.can_do_without(file) => Ok(None),
            Lookup::Closed(reason) => Err(reason),
        }
    }

    fn can_do_without(&self, file: &str) -> bool {
        let Some(commit) = self.commit.get() else { return false };
        let has_weights = WEIGHT_FILES.iter().any(|weights| self.cache.file(commit, weights).is_some());
        // A repository may have its weights in several forms, of which one is enough.
        let is_known_to_lack = self.cache.commit_has(commit, file) == Some(true) && !WEIGHT_FILES.contains(&file);
        has_weights && !is_known_to_lack
    }

    fn look_up(&self, file: &str, monitor: &dyn Monitor) -> Result<Lookup> {
        if !is_plain_path(file) {
            return Err(Error::input(self.place(file), "this is no plain file name", "rename the file"));
        }
        if let Some(commit) = self.commit.get() {
            if let Some(path) = self.cache.file(commit, file) {
                return Ok(Lookup::Present(path));
            }
            if self.cache.commit_has(commit, file) == Some(false) {
                return Ok(Lookup::Absent);
            }
        }
        if let Some(variable) = self.client.settings.offline_by {
            return Ok(Lookup::Closed(Error::failure(
                self.place(file),
                format!("it is not cached in {}, and {variable} forbids a download", self.cache.folder.display()),
                format!("unset {variable}, or give the path of a model folder"),
            )));
        }
        if let Some(cause) = self.silence.get() {
            return Ok(Lookup::Closed(self.unreachable(file, cause)));
        }
        match self.ask(file, monitor)? {
            Answer::Found(remote) => {
                let commit = self.pin(&remote.commit)?;
                Download { repository: self, file, remote: &remote, monitor }.run()?;
                self.cache.link(&remote.etag, commit, file).map(Lookup::Present)
            }
            Answer::NotInCommit(commit) => {
                self.pin(&commit)?;
                self.cache.record_absence(&commit, file);
                Ok(Lookup::Absent)
            }
            Answer::NotFound => self.absent_for_now(file),
            Answer::Denied => Ok(Lookup::Closed(self.denied(file))),
            Answer::Silent(setback) if !self.has_answered.load(Ordering::Relaxed) => {
                if self.can_do_without(file) {
                    let endpoint = &self.client.settings.endpoint;
                    monitor.note(&format!("{endpoint} cannot be reached, so {} is used as it is cached", self.name));
                }
                let cause = self.silence.get_or_init(|| setback.cause);
                Ok(Lookup::Closed(self.unreachable(file, cause)))
            }
            Answer::Silent(setback) | Answer::Busy(setback) => Err(self.unreachable(file, &setback.cause)),
            Answer::Unusable(cause) => Err(self.unreachable(file, &cause)),
        }
    }

    /// The hub's answer, after as many tries as are worth making.
    fn ask(&self, file: &str, monitor: &dyn Monitor) -> Result<Answer> {
        let revision = self.commit.get().map_or(self.revision_or_main(), String::as_str);
        let mut backoff = Backoff::default();
        loop {
            let answer = self.client.head(&self.name, revision, file);
            if !matches!(answer, Answer::Silent(_)) {
                self.has_answered.store(true, Ordering::Relaxed);
            }
            let (Answer::Busy(setback) | Answer::Silent(setback)) = &answer else { return Ok(answer) };
            let is_out_of_reach =
                !self.has_answered.load(Ordering::Relaxed) && backoff.retries == RETRIES_AT_FIRST_CONTACT;
            if is_out_of_reach || !backoff.wait(file, setback, monitor)? {
                return Ok(answer);
            }
        }
    }

    /// Makes `commit` the one for all further files, unless there is one already. Returns the one that holds.
    fn pin(&self, commit: &str) -> Result<&str> {
        if self.commit.get().is_none() {
            self.cache.record_commit(self.revision_or_main(), commit)?;
        }
        Ok(self.commit.get_or_init(|| commit.to_owned()))
    }

    /// After a 404 that the hub has not vouched for. It is never stored, and not believed against the cache.
    fn absent_for_now(&self, file: &str) -> Result<Lookup> {
        match self.commit.get() {
            None => Err(self.denied(file)),
            Some(commit) if self.cache.commit_has(commit, file) == Some(true) => {
                Err(self.unreachable(file, "HTTP status 404, though the model has this file"))
            }
            Some(_) => Ok(Lookup::Absent),
        }
    }

    fn place(&self, file: &str) -> String {
        format!("{}/{file}", self.name)
    }

    fn denied(&self, file: &str) -> Error {
        const GET_ACCESS: &str = "for a gated or private model, get access on its page and set HF_TOKEN";
        let endpoint = &self.client.settings.endpoint;
        if self.commit.get().is_some() {
            return Error::input(
                self.place(file),
                format!("it is not cached, and {endpoint} withholds it"),
                GET_ACCESS,
            );
        }
        let revision = self.revision_or_main();
        Error::input(
            &self.name,
            format!("this is no folder, and {endpoint} offers no such model at revision `{revision}`"),
            format!("check the name; {GET_ACCESS}"),
        )
    }

    fn unreachable(&self, file: &str, cause: &str) -> Error {
        Error::failure(
            self.place(file),
            format!("cannot be downloaded from {}: {cause}", self.client.settings.endpoint),
            "check the network connection and run the command again, or give the path of a model folder; \
             if the whole model is cached, HF_HUB_OFFLINE=1 uses it without asking",
        )
    }
}

/// Whether a name with slashes stays within the folder that it is joined to, and needs no escapes in an address.
fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}
