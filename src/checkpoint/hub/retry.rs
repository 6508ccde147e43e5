//! Retries after transient failures, with exponential backoff.

use std::time::{Duration, Instant, SystemTime};

use ureq::http::HeaderMap;

use crate::util::error::Result;
use crate::util::monitor::{Monitor, check_stop};

const MAX_RETRIES: u32 = 5;
const INITIAL_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(8);
/// The hub's rate limits count over five minutes. A server that asks for a far longer delay is not waited for.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(15 * 60);

/// A failure that a later request may not meet.
pub struct TransientFailure {
    pub cause: String,
    /// How long the server asked the client to wait.
    pub retry_after: Option<Duration>,
}

impl TransientFailure {
    pub fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), retry_after: None }
    }

    /// Describes a timeout, a rate limit or a server error. Returns `None` for a status that a retry would get too.
    pub fn from_response(status: u16, headers: &HeaderMap) -> Option<Self> {
        if !matches!(status, 408 | 429 | 500..) {
            return None;
        }
        let retry_after = parse_retry_after(headers).or_else(|| parse_rate_limit_reset(headers));
        let cause = match retry_after {
            Some(delay) => format!("HTTP status {status}, with a request to wait {} s", delay.as_secs()),
            None => format!("HTTP status {status}"),
        };
        Some(Self { cause, retry_after })
    }
}

/// Parses `Retry-After`, which holds seconds or a date.
fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get("retry-after")?.to_str().ok()?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok()
}

/// Parses the hub's `RateLimit` header. `"resolvers";r=0;t=55` means that no requests remain for 55 seconds.
fn parse_rate_limit_reset(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get("ratelimit")?.to_str().ok()?.replace(' ', "");
    let parameter = |prefix: &str| value.split(';').find_map(|part| part.strip_prefix(prefix)?.parse::<u64>().ok());
    let remaining_requests = parameter("r=")?;
    let seconds_to_reset = parameter("t=")?;
    (remaining_requests == 0).then(|| Duration::from_secs(seconds_to_reset.saturating_add(1)))
}

/// Delays that double with each retry, as those of `huggingface_hub` do.
#[derive(Default)]
pub struct Backoff {
    pub retries: u32,
}

impl Backoff {
    /// Counts a retry and returns the delay before it, or returns `None` when it is time to give up.
    fn next_delay(&mut self, failure: &TransientFailure) -> Option<Duration> {
        let exponential_delay = (INITIAL_DELAY * 2u32.pow(self.retries)).min(MAX_DELAY);
        let delay = failure.retry_after.unwrap_or(exponential_delay);
        if self.retries == MAX_RETRIES || delay > MAX_RETRY_AFTER {
            return None;
        }
        self.retries += 1;
        Some(delay)
    }

    /// Waits until `file` may be requested again, and returns `true`. Returns `false` at once if it is time to give up.
    pub fn wait_to_retry(&mut self, file: &str, failure: &TransientFailure, monitor: &dyn Monitor) -> Result<bool> {
        let Some(delay) = self.next_delay(failure) else { return Ok(false) };
        monitor.note(&format!("Asking for {file} again in {} s, after: {}", delay.as_secs(), failure.cause));
        interruptible_sleep(delay, monitor)?;
        Ok(true)
    }
}

/// Sleeps, but returns an error early if the user asks to stop.
pub fn interruptible_sleep(duration: Duration, monitor: &dyn Monitor) -> Result<()> {
    let deadline = Instant::now() + duration;
    while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
        check_stop(monitor)?;
        std::thread::sleep(remaining.min(Duration::from_millis(100)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds before each retry, if every response has this status and header.
    fn delays(status: u16, header: &'static str, value: &str) -> Vec<u64> {
        let mut headers = HeaderMap::new();
        headers.insert(header, value.parse().unwrap());
        let Some(failure) = TransientFailure::from_response(status, &headers) else { return Vec::new() };
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next_delay(&failure)).map(|delay| delay.as_secs()).collect()
    }

    #[test]
    fn delays_double_unless_the_server_asks_for_one() {
        assert_eq!(delays(503, "server", "any"), [1, 2, 4, 8, 8]);
        assert_eq!(delays(429, "retry-after", "30"), [30; 5]);
        assert_eq!(delays(429, "ratelimit", "\"resolvers\"; r=0; t=55"), [56; 5]);
        assert_eq!(delays(502, "ratelimit", "\"resolvers\";r=70;t=55"), [1, 2, 4, 8, 8]);
        assert_eq!(delays(429, "retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), [1, 2, 4, 8, 8]);
        assert!(delays(429, "retry-after", "Fri, 31 Dec 9999 23:59:59 GMT").is_empty());
        assert!(delays(403, "retry-after", "1").is_empty());
    }
}
