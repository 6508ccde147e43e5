//! The environment variables of `huggingface_hub`, read as it reads them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::util::files::{path_from_env, user_cache_dir};

pub const OFFICIAL_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A huge timeout means "never", and the clocks of some systems cannot count that far.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

pub struct HubSettings {
    /// The folder that holds all cached repositories.
    pub cache_dir: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    /// The environment variable that turns offline mode on, if one does.
    pub offline_variable: Option<&'static str>,
    /// The read timeout of a request for a file's metadata.
    pub etag_timeout: Duration,
    /// The read timeout of a download.
    pub download_timeout: Duration,
}

impl HubSettings {
    pub fn from_env() -> Self {
        let hf_home = env_path("HF_HOME").unwrap_or_else(|| expand_path(user_cache_dir().join("huggingface")));
        let cache_dir = env_path("HF_HUB_CACHE").or_else(|| env_path("HUGGINGFACE_HUB_CACHE"));
        let token_path = env_path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
        let endpoint = env_text("HF_ENDPOINT").unwrap_or_else(|| OFFICIAL_ENDPOINT.to_owned());
        Self {
            cache_dir: cache_dir.unwrap_or_else(|| hf_home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: find_token(&token_path),
            offline_variable: offline_variable(),
            etag_timeout: env_timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: env_timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

/// The first variable that is set decides, so `HF_HUB_OFFLINE=0` overrules `TRANSFORMERS_OFFLINE=1`.
fn offline_variable() -> Option<&'static str> {
    let name = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| env_text(name).is_some())?;
    env_is_true(name).then_some(name)
}

/// Returns the access token from the environment, or else from the file that `hf auth login` writes.
fn find_token(token_path: &Path) -> Option<String> {
    if env_is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let from_env = env_text("HF_TOKEN").or_else(|| env_text("HUGGING_FACE_HUB_TOKEN"));
    from_env.and_then(clean_token).or_else(|| clean_token(fs::read_to_string(token_path).ok()?))
}

/// Removes line breaks and surrounding whitespace. Returns `None` if nothing is left.
fn clean_token(token: String) -> Option<String> {
    let cleaned = token.replace(['\r', '\n'], "").trim().to_owned();
    (!cleaned.is_empty()).then_some(cleaned)
}

/// Returns the value of an environment variable. An empty one counts as unset.
fn env_text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn env_is_true(name: &str) -> bool {
    env_text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn env_path(name: &str) -> Option<PathBuf> {
    path_from_env(name).map(expand_path)
}

fn env_timeout(name: &str) -> Duration {
    match env_text(name).and_then(|seconds| seconds.trim().parse::<u64>().ok()) {
        None | Some(0) => DEFAULT_TIMEOUT,
        Some(seconds) => Duration::from_secs(seconds).min(MAX_TIMEOUT),
    }
}

/// Expands a leading `~` and any `$VARIABLE`. A variable that is not set stays as it is written.
fn expand_path(path: PathBuf) -> PathBuf {
    let Some(text) = path.to_str() else { return path };
    let home_dir = || std::env::home_dir()?.into_os_string().into_string().ok();
    let expanded = shellexpand::full_with_context_no_errors(text, home_dir, |name| std::env::var(name).ok());
    PathBuf::from(expanded.as_ref())
}
