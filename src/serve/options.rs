//! The options of the server.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};

use crate::config::Precision;
use crate::util::error::{Error, RangeCheck, Result, check_ranges};

/// The environment variable from which `temper serve` takes its key.
pub const API_KEY_VARIABLE: &str = "TEMPER_API_KEY";

/// The options of a [`Server`](crate::Server).
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct ServeOptions {
    /// The number format of the model's weights. The default keeps the checkpoint's values.
    pub precision: Precision,
    /// The address to listen on, by default `127.0.0.1:8000`. Port 0 takes a free port. Any address but loopback needs
    /// an `api_key`.
    pub address: SocketAddr,
    /// The key that clients must send as `Authorization: Bearer KEY`. The library reads none from the environment.
    pub api_key: Option<String>,
    /// Whether an adapter gets the prompt and the labels of its training, as it does by default.
    pub as_trained: bool,
    /// The most tokens that a reply may be asked for, by default 4,096.
    pub max_tokens: usize,
    /// The most replies that may be waiting or under way, by default 256. Further requests get status 429.
    pub max_queue: usize,
    /// The limit of [`Model::with_kv_cache_gb`](crate::Model::with_kv_cache_gb). By default it follows the device.
    pub kv_cache_gb: Option<f64>,
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self {
            precision: Precision::Auto,
            address: (Ipv4Addr::LOCALHOST, 8000).into(),
            api_key: None,
            as_trained: true,
            max_tokens: 4096,
            max_queue: 256,
            kv_cache_gb: None,
        }
    }
}

/// The key is left out, so that it reaches no log.
impl fmt::Debug for ServeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServeOptions")
            .field("precision", &self.precision)
            .field("address", &self.address)
            .field("as_trained", &self.as_trained)
            .field("max_tokens", &self.max_tokens)
            .field("max_queue", &self.max_queue)
            .field("kv_cache_gb", &self.kv_cache_gb)
            .finish_non_exhaustive()
    }
}

impl ServeOptions {
    /// Returns an error for options that are out of range, or that would open the server to other machines without a
    /// key.
    pub(super) fn check(&self) -> Result<()> {
        match &self.api_key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                let location = format!("--api-key or {API_KEY_VARIABLE}");
                let help = "use letters, digits and punctuation, or set no key at all";
                return Err(Error::input(location, "the key is empty, or cannot be sent in a header", help));
            }
            None if !self.address.ip().to_canonical().is_loopback() => {
                let problem = "other machines can reach this address, so the server needs a key";
                let help = format!("set {API_KEY_VARIABLE} to a secret, or leave out --host");
                return Err(Error::input("--host", problem, help));
            }
            _ => {}
        }
        let ranges = [
            RangeCheck::new("max-tokens", self.max_tokens > 0, "at least 1"),
            RangeCheck::new("max-queue", (1..=usize::from(u16::MAX)).contains(&self.max_queue), "from 1 to 65535"),
        ];
        check_ranges(ranges, |name| format!("option {name}"))
    }
}
