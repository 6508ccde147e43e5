//! Single HTTP requests to the hub, and what its responses mean.

use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::retry::TransientFailure;
use super::settings::{HubSettings, OFFICIAL_ENDPOINT};
use crate::checkpoint::file_names::is_safe_file_name;
use crate::util::error::Error;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Client {
    pub settings: HubSettings,
    agent: Agent,
}

/// The metadata of a file on the hub.
pub struct RemoteFile {
    pub url: String,
    pub commit: String,
    /// The hash of the file's content.
    pub etag: String,
    pub size: Option<u64>,
}

/// The outcome of a `HEAD` request for a file.
pub enum HeadResult {
    Found(RemoteFile),
    /// The hub itself says that this commit has no such file, which will never change.
    NotInCommit(String),
    /// Any other 404. A mirror responds so for a file that does not exist, but so may a broken proxy.
    NotFound,
    /// The repository is gated or private, or it or the revision does not exist.
    Denied,
    /// The server is overloaded or failing.
    Busy(TransientFailure),
    /// No server responded.
    NoResponse(TransientFailure),
    /// The response is of no use, and a retry would get the same.
    PermanentFailure(String),
}

impl Client {
    pub fn new(settings: HubSettings) -> Self {
        #[expect(deprecated, reason = "the other provider is a far larger C build, for the sake of post-quantum keys")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .user_agent(concat!("temper/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.download_timeout));
        Self { agent: config.build().new_agent(), settings }
    }

    /// Requests a file's metadata, following redirects only within the hub.
    pub fn head(&self, repo_id: &str, revision: &str, file: &str) -> HeadResult {
        let revision = revision.replace('/', "%2F");
        let mut url = format!("{}/{repo_id}/resolve/{revision}/{file}", self.settings.endpoint);
        for _ in 0..MAX_REDIRECTS {
            let request = self.with_token(self.agent.head(&url), &url).config();
            let request = request.max_redirects(0).timeout_per_read(Some(self.settings.etag_timeout));
            let response = match request.build().call() {
                Ok(response) => response,
                Err(cause) => return HeadResult::NoResponse(TransientFailure::new(cause)),
            };
            if response.status().as_u16() >= 400 {
                return classify_error_response(&response);
            }
            // A redirect to another host leads to the storage of a large file. That URL expires, so it is not kept.
            if let Some(target) = self.redirect_within_hub(&url, &response) {
                url = target;
                if header(&response, "x-linked-etag").is_none() {
                    continue;
                }
            }
            return match parse_remote_file(url, &response) {
                Some(remote) => HeadResult::Found(remote),
                None => HeadResult::PermanentFailure("the answer is not that of a Hugging Face hub".into()),
            };
        }
        HeadResult::PermanentFailure("too many redirects".into())
    }

    /// Requests a file's content from `first_byte` on.
    pub fn get(&self, remote: &RemoteFile, first_byte: u64) -> Result<Response<Body>, TransientFailure> {
        let mut request = self.with_token(self.agent.get(&remote.url), &remote.url);
        if first_byte > 0 {
            request = request.header("Range", format!("bytes={first_byte}-"));
        }
        request.call().map_err(TransientFailure::new)
    }

    /// Returns the error for a file that could not be downloaded.
    pub fn download_error(&self, repo_id: &str, file: &str, cause: &str) -> Error {
        Error::failure(
            format!("{repo_id}/{file}"),
            format!("cannot be downloaded from {}: {cause}", self.settings.endpoint),
            "check the network connection and run the command again, or give the path of a model folder; \
             if the whole model is cached, HF_HUB_OFFLINE=1 uses it without asking",
        )
    }

    /// Returns the absolute URL to which the response to `url` redirects, if that is on the hub.
    fn redirect_within_hub(&self, url: &str, response: &Response<Body>) -> Option<String> {
        if !response.status().is_redirection() {
            return None;
        }
        let location = header(response, "location")?;
        let is_relative = location.starts_with('/') && !location.starts_with("//");
        let target = if is_relative { origin(url)? + location } else { location.to_owned() };
        self.is_on_hub(&target).then_some(target)
    }

    /// Returns whether a URL is on the configured endpoint, or on the official hub, to which a mirror may redirect.
    fn is_on_hub(&self, url: &str) -> bool {
        let Some(url_origin) = origin(url) else { return false };
        url_origin == OFFICIAL_ENDPOINT || Some(url_origin) == origin(&self.settings.endpoint)
    }

    /// Adds the access token to a request for the hub. `ureq` drops it when it follows a redirect itself, so no other
    /// host sees it.
    fn with_token(&self, request: RequestBuilder<WithoutBody>, url: &str) -> RequestBuilder<WithoutBody> {
        match &self.settings.token {
            Some(token) if self.is_on_hub(url) => request.header("Authorization", format!("Bearer {token}")),
            _ => request,
        }
    }
}

/// Returns the scheme, host and port of a URL.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn parse_commit(response: &Response<Body>) -> Option<String> {
    header(response, "x-repo-commit").filter(|commit| is_safe_file_name(commit)).map(str::to_owned)
}

fn parse_remote_file(url: String, response: &Response<Body>) -> Option<RemoteFile> {
    let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    if !is_safe_file_name(etag) {
        return None;
    }
    // The `Content-Length` of a redirect is that of its own body, and not of the file.
    let content_length = if response.status().is_success() { header(response, "content-length") } else { None };
    let size = header(response, "x-linked-size").or(content_length).and_then(|size| size.parse().ok());
    Some(RemoteFile { url, commit: parse_commit(response)?, etag: etag.to_owned(), size })
}

fn classify_error_response(response: &Response<Body>) -> HeadResult {
    let status = response.status().as_u16();
    if let Some(failure) = TransientFailure::from_response(status, response.headers()) {
        return HeadResult::Busy(failure);
    }
    match (status, header(response, "x-error-code")) {
        (404, Some("EntryNotFound")) => parse_commit(response).map_or(HeadResult::NotFound, HeadResult::NotInCommit),
        (401 | 403, _) | (_, Some("GatedRepo" | "RepoNotFound" | "RevisionNotFound")) => HeadResult::Denied,
        (404, _) => HeadResult::NotFound,
        _ => HeadResult::PermanentFailure(format!("HTTP status {status}")),
    }
}
