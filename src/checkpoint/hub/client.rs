//! Single requests to the hub, and what its answers mean.

use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::retry::Setback;
use super::settings::{OFFICIAL_ENDPOINT, Settings};
use crate::checkpoint::is_plain_name;

const MOST_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Client {
    pub settings: Settings,
    agent: Agent,
}

/// A file on the hub.
pub struct Remote {
    pub url: String,
    pub commit: String,
    /// The hash of its content.
    pub etag: String,
    pub size: Option<u64>,
}

/// What came of asking about a file.
pub enum Answer {
    Found(Remote),
    /// The hub itself says that this commit has no such file, which will never change.
    NotInCommit(String),
    /// Any other 404. A mirror answers so for a file that does not exist, but so may a proxy that is out of order.
    NotFound,
    /// The repository is gated or private, or it or the revision does not exist.
    Denied,
    /// The server is overloaded or out of order.
    Busy(Setback),
    /// No server answered.
    Silent(Setback),
    /// An answer of no use, which another try would get too.
    Unusable(String),
}

impl Client {
    pub fn new(settings: Settings) -> Self {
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

    pub fn head(&self, repository: &str, revision: &str, file: &str) -> Answer {
        let revision = revision.replace('/', "%2F");
        let mut url = format!("{}/{repository}/resolve/{revision}/{file}", self.settings.endpoint);
        for _ in 0..MOST_REDIRECTS {
            let request = self.authorised(self.agent.head(&url), &url).config();
            let request = request.max_redirects(0).timeout_per_read(Some(self.settings.etag_timeout));
            let response = match request.build().call() {
                Ok(response) => response,
                Err(cause) => return Answer::Silent(Setback::new(cause)),
            };
            if response.status().as_u16() >= 400 {
                return refusal(&response);
            }
            // A redirect to another host leads to the storage of a large file. Its address expires, and is not kept.
            if let Some(target) = self.redirect_within_hub(&url, &response) {
                url = target;
                if header(&response, "x-linked-etag").is_none() {
                    continue;
                }
            }
            return match remote(url, &response) {
                Some(remote) => Answer::Found(remote),
                None => Answer::Unusable("the answer is not that of a Hugging Face hub".into()),
            };
        }
        Answer::Unusable("too many redirects".into())
    }

    /// Asks for a file's content from this byte on.
    pub fn get(&self, remote: &Remote, first_byte: u64) -> Result<Response<Body>, Setback> {
        let mut request = self.authorised(self.agent.get(&remote.url), &remote.url);
        if first_byte > 0 {
            request = request.header("Range", format!("bytes={first_byte}-"));
        }
        request.call().map_err(Setback::new)
    }

    fn redirect_within_hub(&self, url: &str, response: &Response<Body>) -> Option<String> {
        let location = header(response, "location").filter(|_| response.status().is_redirection())?;
        let is_relative = location.starts_with('/') && !location.starts_with("//");
        let target = if is_relative { origin(url)? + location } else { location.to_owned() };
        self.is_on_hub(&target).then_some(target)
    }

    /// A mirror may send its clients on to the official hub.
    fn is_on_hub(&self, url: &str) -> bool {
        let Some(own) = origin(url) else { return false };
        own == OFFICIAL_ENDPOINT || Some(own) == origin(&self.settings.endpoint)
    }

    /// `ureq` drops the token when it follows a redirect itself, so only the hub sees it.
    fn authorised(&self, request: RequestBuilder<WithoutBody>, url: &str) -> RequestBuilder<WithoutBody> {
        match &self.settings.token {
            Some(token) if self.is_on_hub(url) => request.header("Authorization", format!("Bearer {token}")),
            _ => request,
        }
    }
}

/// The scheme, the host and the port.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn commit(response: &Response<Body>) -> Option<String> {
    header(response, "x-repo-commit").filter(|commit| is_plain_name(commit)).map(str::to_owned)
}

fn remote(url: String, response: &Response<Body>) -> Option<Remote> {
    let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    if !is_plain_name(etag) {
        return None;
    }
    // The length of a redirect is that of its own text.
    let length = header(response, "content-length").filter(|_| response.status().is_success());
    let size = header(response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
    Some(Remote { url, commit: commit(response)?, etag: etag.to_owned(), size })
}

fn refusal(response: &Response<Body>) -> Answer {
    let status = response.status().as_u16();
    if let Some(setback) = Setback::of_response(status, response.headers()) {
        return Answer::Busy(setback);
    }
    match (status, header(response, "x-error-code")) {
        (404, Some("EntryNotFound")) => commit(response).map_or(Answer::NotFound, Answer::NotInCommit),
        (401 | 403, _) | (_, Some("GatedRepo" | "RepoNotFound" | "RevisionNotFound")) => Answer::Denied,
        (404, _) => Answer::NotFound,
        _ => Answer::Unusable(format!("HTTP status {status}")),
    }
}
