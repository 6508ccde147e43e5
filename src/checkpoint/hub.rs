//! Downloads from the Hugging Face hub into its standard cache, which is shared with the Python tools.
//!
//! A cached file is used without asking the hub, so a model never changes under a user. All of a model's files come
//! from the commit that its first file came from.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ring::digest::{Context, SHA256};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::is_plain_name;
use super::weights::WEIGHT_FILES;
use crate::error::{Error, ErrorKind, Result};
use crate::files::{path_from_env, user_cache, write_atomically};
use crate::monitor::{Monitor, Stage, check_stop};

/// Tries at a download that keeps breaking off. Each goes on from where the last one stopped.
const ATTEMPTS: usize = 3;
const REDIRECTS: usize = 5;

pub struct Repository {
    name: String,
    revision: String,
    /// This model's folder in the cache.
    folder: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    agent: OnceLock<Agent>,
}

/// What the hub says of a file.
struct Remote {
    url: String,
    commit: String,
    etag: String,
    size: Option<u64>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Repository {
    /// `None` unless `name` has the form `[owner/]model[@revision]`.
    pub fn named(name: &str) -> Option<Self> {
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        if name.split('/').count() > 2 || !name.split('/').chain([revision]).all(is_plain_name) {
            return None;
        }
        let home = path_from_env("HF_HOME").unwrap_or_else(|| user_cache().join("huggingface"));
        let cache = path_from_env("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        Some(Self {
            name: name.to_owned(),
            revision: revision.to_owned(),
            folder: cache.join(format!("models--{}", name.replace('/', "--"))),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: token.map(|token| token.trim().to_owned()),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
            agent: OnceLock::new(),
        })
    }

    /// Like [`Self::fetch`], but a model whose weights are cached stays usable when the hub cannot be asked.
    pub fn optional(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        let has = |file| self.commit().is_some_and(|commit| self.snapshot(&commit, file).exists());
        match self.fetch(file, monitor) {
            Err(error) if error.kind() == ErrorKind::Failure && WEIGHT_FILES.into_iter().any(has) => {
                if !self.offline {
                    monitor.warning(&format!(
                        "{} cannot be asked for, so the model is taken to have none",
                        self.place(file)
                    ));
                }
                Ok(None)
            }
            result => result,
        }
    }

    /// The file's path in the cache, or `None` if the model has no such file.
    pub fn fetch(&self, file: &str, monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        let commit = self.commit();
        let absence = commit.as_ref().map(|commit| self.folder.join(".no_exist").join(commit).join(file));
        if let Some(path) = commit.as_ref().map(|commit| self.snapshot(commit, file)).filter(|path| path.exists()) {
            return Ok(Some(path));
        }
        if absence.as_ref().is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        if self.offline {
            return Err(Error::failure(
                self.place(file),
                format!("it is not cached in {}, and HF_HUB_OFFLINE forbids a download", self.folder.display()),
                "unset HF_HUB_OFFLINE, or give the path of a model folder",
            ));
        }
        let Some(remote) = self.locate(file, commit.as_deref().unwrap_or(&self.revision))? else {
            let Some(marker) = absence else { return Err(self.unknown()) };
            // The marker only saves a request, so a cache that cannot be written is no reason to stop.
            let _ = write_atomically(&marker, b"");
            return Ok(None);
        };
        let blob = self.folder.join("blobs").join(&remote.etag);
        let path = self.snapshot(commit.as_ref().unwrap_or(&remote.commit), file);
        self.download(file, &remote, &blob, monitor)?;
        link(&blob, &remote.etag, &path).map_err(|cause| Error::writing(&path, &cause))?;
        if commit.is_none() {
            write_atomically(&self.folder.join("refs").join(&self.revision), remote.commit.as_bytes())?;
        }
        Ok(Some(path))
    }

    fn commit(&self) -> Option<String> {
        let known = fs::read_to_string(self.folder.join("refs").join(&self.revision)).ok();
        let is_commit = self.folder.join("snapshots").join(&self.revision).is_dir();
        known.map(|commit| commit.trim().to_owned()).or(is_commit.then(|| self.revision.clone()))
    }

    fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn place(&self, file: &str) -> String {
        format!("{}/{file}", self.name)
    }

    fn unknown(&self) -> Error {
        Error::input(
            &self.name,
            format!("this is no folder, and {} offers no such model at revision `{}`", self.endpoint, self.revision),
            "check the name; for a gated or private model, get access on its page and set HF_TOKEN",
        )
    }

    fn unreachable(&self, file: &str, cause: impl std::fmt::Display) -> Error {
        Error::failure(
            self.place(file),
            format!("cannot be downloaded from {}: {cause}", self.endpoint),
            "check the network connection and run the command again, or give the path of a model folder",
        )
    }

    fn locate(&self, file: &str, revision: &str) -> Result<Option<Remote>> {
        let mut url = format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.name);
        for _ in 0..REDIRECTS {
            let request = self.authorised(self.agent().head(&url)).config().max_redirects(0).build();
            let response = request.call().map_err(|cause| self.unreachable(file, cause))?;
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            match response.status().as_u16() {
                404 => return Ok(None),
                401 | 403 => return Err(self.unknown()),
                status @ 400.. => return Err(self.unreachable(file, format!("HTTP status {status}"))),
                _ => {}
            }
            // Within the hub a redirect is a new name; one to another host is the storage of a large file.
            if let Some(moved) = header("location").filter(|location| location.starts_with('/')) {
                let origin: Vec<&str> = self.endpoint.splitn(4, '/').take(3).collect();
                url = origin.join("/") + moved;
                continue;
            }
            let etag =
                header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
            return match (header("x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if is_plain_name(commit) && is_plain_name(etag) => Ok(Some(Remote {
                    url,
                    commit: commit.into(),
                    etag: etag.into(),
                    size: size.and_then(|size| size.parse().ok()),
                })),
                _ => Err(self.unreachable(file, "the answer is not that of a Hugging Face hub")),
            };
        }
        Err(self.unreachable(file, "too many redirects"))
    }

    fn download(&self, file: &str, remote: &Remote, blob: &Path, monitor: &dyn Monitor) -> Result<()> {
        let partial = blob.with_extension("incomplete");
        let lock = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        let on_disk = |cause| Error::writing(&partial, &cause);
        let lock = create(&lock.join(format!("{}.lock", remote.etag))).map_err(on_disk)?;
        // Some network file systems have no locks; a download alone still works there.
        let _ = lock.lock();
        if blob.exists() {
            return Ok(());
        }
        let mut out = create(&partial).map_err(on_disk)?;
        let is_inherited = out.metadata().is_ok_and(|metadata| metadata.len() > 0);
        self.complete(file, remote, &mut out, &partial, monitor)?;
        // After a crash, the part that was left may hold anything. A large file's tag is its SHA-256.
        if is_inherited && sha256(&partial).map_err(on_disk)? != remote.etag {
            out.set_len(0).map_err(on_disk)?;
            self.complete(file, remote, &mut out, &partial, monitor)?;
        }
        out.sync_data().and_then(|()| fs::rename(&partial, blob)).map_err(on_disk)
    }

    fn complete(&self, file: &str, remote: &Remote, out: &mut File, path: &Path, monitor: &dyn Monitor) -> Result<()> {
        let mut attempts = 1;
        loop {
            match self.append(file, remote, out, path, monitor) {
                Err(error) if error.kind() == ErrorKind::Failure && attempts < ATTEMPTS => attempts += 1,
                result => return result,
            }
        }
    }

    /// Fetches what `out` still lacks.
    fn append(&self, file: &str, remote: &Remote, out: &mut File, path: &Path, monitor: &dyn Monitor) -> Result<()> {
        let on_disk = |cause| Error::writing(path, &cause);
        let mut done = io::Seek::seek(out, io::SeekFrom::End(0)).map_err(on_disk)?;
        let mut request = self.authorised(self.agent().get(&remote.url));
        if done > 0 && remote.size.is_some_and(|size| done < size) {
            request = request.header("Range", format!("bytes={done}-"));
        }
        let response: Response<Body> = request.call().map_err(|cause| self.unreachable(file, cause))?;
        match response.status().as_u16() {
            206 => {}
            200 => done = out.set_len(0).and_then(|()| io::Seek::rewind(out)).map(|()| 0).map_err(on_disk)?,
            status => return Err(self.unreachable(file, format!("HTTP status {status}"))),
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        loop {
            check_stop(monitor)?;
            monitor.progress(Stage::Download(file), done, remote.size.unwrap_or(done));
            match body.read(&mut buffer).map_err(|cause| self.unreachable(file, cause))? {
                0 if remote.size.is_none_or(|size| size == done) => return Ok(()),
                0 => return Err(self.unreachable(file, format!("the transfer ended after {done} bytes"))),
                count => done += out.write_all(&buffer[..count]).map(|()| count as u64).map_err(on_disk)?,
            }
        }
    }

    /// `ureq` drops the token when it follows a redirect, so only the endpoint sees it.
    fn authorised<T>(&self, request: ureq::RequestBuilder<T>) -> ureq::RequestBuilder<T> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            #[expect(
                deprecated,
                reason = "the other provider is a far larger C build, for the sake of post-quantum keys"
            )]
            let tls = TlsConfig::builder()
                .root_certs(RootCerts::PlatformVerifier)
                .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
            let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u16>().ok());
            Agent::config_builder()
                .tls_config(tls.build())
                .http_status_as_error(false)
                .user_agent(concat!("temper/", env!("CARGO_PKG_VERSION")))
                .timeout_resolve(Some(Duration::from_secs(15)))
                .timeout_connect(Some(Duration::from_secs(15)))
                .timeout_per_read(Some(Duration::from_secs(patience.unwrap_or(60).into())))
                .build()
                .new_agent()
        })
    }
}

fn create(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().create(true).write(true).truncate(false).open(path)
}

fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut hash, mut buffer) = (File::open(path)?, Context::new(&SHA256), vec![0; 1 << 18]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Makes a blob appear in a snapshot: by a symbolic link where there are such, or else by a copy.
fn link(blob: &Path, etag: &str, path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    if path.is_symlink() && !path.exists() {
        fs::remove_file(path)?;
    }
    #[cfg(unix)]
    if std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), path).is_ok() {
        return Ok(());
    }
    if path.exists() || fs::hard_link(blob, path).is_ok() {
        return Ok(());
    }
    let copy = path.with_file_name(etag);
    fs::copy(blob, &copy).and_then(|_| fs::rename(&copy, path))
}
