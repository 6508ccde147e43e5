//! The environment variables of `huggingface_hub`, read as it reads them.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::util::files::{path_from_env, user_cache_dir};

pub const OFFICIAL_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A huge timeout means "never", and the clocks of some systems cannot count that far.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Settings {
    /// The folder that holds all cached repositories.
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    /// The variable that forbids all requests, if one does.
    pub offline_by: Option<&'static str>,
    /// How long the hub may be silent when it is asked about a file.
    pub etag_timeout: Duration,
    /// How long it may be silent during a download.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Self {
        let home = path("HF_HOME").unwrap_or_else(|| expanded(user_cache_dir().join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let token_path = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| OFFICIAL_ENDPOINT.to_owned());
        // The first that is set decides, so HF_HUB_OFFLINE=0 overrules TRANSFORMERS_OFFLINE=1.
        let offline_variable =
            ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| variable(name).is_some());
        Self {
            cache: cache.unwrap_or_else(|| home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token(token_path),
            offline_by: offline_variable.filter(|name| is_true(name)),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    path_from_env(name).map(expanded)
}

/// With a leading `~` and any `$VARIABLE` replaced. One that is not set stays as it is written.
fn expanded(path: PathBuf) -> PathBuf {
    let Some(text) = path.to_str() else { return path };
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let text = shellexpand::full_with_context_no_errors(text, home, |name| std::env::var(name).ok());
    PathBuf::from(text.as_ref())
}

fn token(path: PathBuf) -> Option<String> {
    if is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let cleaned = |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|own| !own.is_empty());
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    given.and_then(cleaned).or_else(|| fs::read_to_string(path).ok().and_then(cleaned))
}

fn timeout(name: &str) -> Duration {
    match variable(name).and_then(|seconds| seconds.trim().parse::<u64>().ok()) {
        None | Some(0) => DEFAULT_TIMEOUT,
        Some(seconds) => Duration::from_secs(seconds).min(LONGEST_TIMEOUT),
    }
}
