//! Limits on the size of inputs. Each lies far above real inputs, and refuses a faulty one before it costs much.

use std::fmt::Display;

use super::error::{Error, Result};

/// The largest config file.
pub const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// The largest row of a data set.
pub const MAX_ROW_BYTES: u64 = 32 << 20;
/// The most levels of lists and objects within a row, which leaves room below what JSON is parsed to.
pub const MAX_ROW_DEPTH: usize = 126;
/// The largest header of a safetensors file. This is the format's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The most text that a chat template may write for one conversation.
pub const MAX_RENDERED_BYTES: u64 = 2 * MAX_ROW_BYTES;
/// The most text that is tokenised at once because it offers no place to cut, such as a long run of whitespace.
pub const MAX_UNBROKEN_BYTES: u64 = 2_000_000;
/// The work that one rendering of a chat template may do, where an instruction or 64 bytes of new text count as one.
/// That leaves room for thousands of turns, but not for an endless loop.
pub const TEMPLATE_FUEL: u64 = 20_000_000;
/// The most values in one variable of a physics record, which take 8 GB as they are read.
#[cfg(feature = "physics")]
pub const MAX_VARIABLE_VALUES: u64 = 1 << 30;

/// Returns the most bytes to which a compressed file of this size may expand.
///
/// Text and weights compress by a factor of a few. Only a decompression bomb reaches hundreds.
pub fn max_decompressed_bytes(compressed_bytes: u64) -> u64 {
    const MAX_RATIO: u64 = 200;
    const ALWAYS_ALLOWED_BYTES: u64 = 256 << 20;
    compressed_bytes.saturating_mul(MAX_RATIO).max(ALWAYS_ALLOWED_BYTES)
}

/// Refuses `what`, such as "the row", if it has more than `limit` bytes.
pub fn check(location: impl Display, what: &str, bytes: u64, limit: u64, help: impl Display) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Error::input(location, format!("{what} is over the limit of {:.0} MB", limit as f64 / 1e6), help))
}

/// Refuses the content of a compressed file if it has more bytes than [`max_decompressed_bytes`] allows.
pub fn check_decompressed(location: impl Display, bytes: u64, compressed_bytes: u64) -> Result<()> {
    let help = "if that is really its size, save it without compression";
    check(location, "its content", bytes, max_decompressed_bytes(compressed_bytes), help)
}
