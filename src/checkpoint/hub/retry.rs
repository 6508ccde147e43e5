//! Trying again after a failure that may pass.

use std::time::{Duration, Instant, SystemTime};

use ureq::http::HeaderMap;

use crate::util::error::Result;
use crate::util::monitor::{Monitor, check_stop};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// The hub's rate limits count over five minutes. A server that asks for far more is not waited for.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(15 * 60);

/// A failure that a later request may not meet.
pub struct Setback {
    pub cause: String,
    /// How long the server asked to be left alone.
    pub asked_pause: Option<Duration>,
}

impl Setback {
    pub fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), asked_pause: None }
    }

    /// `None` for a status that another request would get too.
    pub fn of_response(status: u16, headers: &HeaderMap) -> Option<Self> {
        if !matches!(status, 408 | 429 | 500..) {
            return None;
        }
        let asked_pause = retry_after(headers).or_else(|| rate_limit_reset(headers));
        let cause = match asked_pause {
            Some(pause) => format!("HTTP status {status}, with a request to wait {} s", pause.as_secs()),
            None => format!("HTTP status {status}"),
        };
        Some(Self { cause, asked_pause })
    }
}

/// `Retry-After` holds seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get("retry-after")?.to_str().ok()?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok()
}

/// The hub's own header, such as `"resolvers";r=0;t=55`: no requests remain for 55 seconds.
fn rate_limit_reset(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get("ratelimit")?.to_str().ok()?.replace(' ', "");
    let parameter = |name: &str| value.split(';').find_map(|part| part.strip_prefix(name)?.parse::<u64>().ok());
    let (remaining, seconds) = (parameter("r=")?, parameter("t=")?);
    (remaining == 0).then(|| Duration::from_secs(seconds.saturating_add(1)))
}

/// Pauses that double, as those of `huggingface_hub` do.
#[derive(Default)]
pub struct Backoff {
    pub retries: u32,
}

impl Backoff {
    const MOST_RETRIES: u32 = 5;

    /// `None` when it is time to give up.
    fn next_pause(&mut self, setback: &Setback) -> Option<Duration> {
        let usual = (FIRST_PAUSE * 2u32.pow(self.retries)).min(LONGEST_PAUSE);
        let pause = setback.asked_pause.unwrap_or(usual);
        if self.retries == Self::MOST_RETRIES || pause > LONGEST_ASKED_PAUSE {
            return None;
        }
        self.retries += 1;
        Some(pause)
    }

    /// Waits until `file` may be asked for again. Returns `false` at once if it should not be.
    pub fn wait(&mut self, file: &str, setback: &Setback, monitor: &dyn Monitor) -> Result<bool> {
        let Some(pause) = self.next_pause(setback) else { return Ok(false) };
        monitor.note(&format!("Asking for {file} again in {} s, after: {}", pause.as_secs(), setback.cause));
        sleep(pause, monitor)?;
        Ok(true)
    }
}

/// It ends early, with an error, if the user asks to stop.
pub fn sleep(pause: Duration, monitor: &dyn Monitor) -> Result<()> {
    let end = Instant::now() + pause;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        check_stop(monitor)?;
        std::thread::sleep(left.min(Duration::from_millis(100)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds between the tries, if every answer is this one.
    fn pauses(status: u16, header: &'static str, value: &str) -> Vec<u64> {
        let mut headers = HeaderMap::new();
        headers.insert(header, value.parse().unwrap());
        let Some(setback) = Setback::of_response(status, &headers) else { return Vec::new() };
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next_pause(&setback)).map(|pause| pause.as_secs()).collect()
    }

    #[test]
    fn pauses_double_unless_the_server_names_its_own() {
        assert_eq!(pauses(503, "server", "any"), [1, 2, 4, 8, 8]);
        assert_eq!(pauses(429, "retry-after", "30"), [30; 5]);
        assert_eq!(pauses(429, "ratelimit", "\"resolvers\"; r=0; t=55"), [56; 5]);
        assert_eq!(pauses(502, "ratelimit", "\"resolvers\";r=70;t=55"), [1, 2, 4, 8, 8]);
        assert_eq!(pauses(429, "retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), [1, 2, 4, 8, 8]);
        assert!(pauses(429, "retry-after", "Fri, 31 Dec 9999 23:59:59 GMT").is_empty());
        assert!(pauses(403, "retry-after", "1").is_empty());
    }
}
