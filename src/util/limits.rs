//! What an input may come to. Each limit lies far above real inputs, and turns a faulty one away before it costs much.

use std::fmt::Display;

use crate::util::error::{Error, Result};

pub const MAX_CONFIG_BYTES: u64 = 1 << 20;
pub const MAX_ROW_BYTES: u64 = 32 << 20;
/// Of a safetensors file. It is the format's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// What a chat template may write for one conversation.
pub const MAX_RENDERED_BYTES: u64 = 2 * MAX_ROW_BYTES;
/// Text that must be tokenised at once because it offers no place to cut, such as a run of whitespace.
pub const MAX_UNBROKEN_BYTES: u64 = 2_000_000;
/// What one rendering may do, in instructions or in 64 bytes made: room for thousands of turns, but not for an endless loop.
pub const TEMPLATE_FUEL: u64 = 20_000_000;
/// Numbers in one variable of a physics record: 8 GB as they are read.
pub const MAX_VARIABLE_VALUES: u64 = 1 << 30;

/// What a compressed file of this size may unpack to. Text and weights shrink by a few times, and only bombs by hundreds.
pub fn max_decompressed_bytes(packed: u64) -> u64 {
    packed.saturating_mul(200).max(256 << 20)
}

/// Refuses `what` if it has more than `limit` bytes.
pub fn check(place: impl Display, what: &str, bytes: u64, limit: u64, remedy: &str) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Error::input(place, format!("{what} is over the limit of {:.0} MB", limit as f64 / 1e6), remedy))
}

/// The same for the content of a compressed file.
pub fn check_decompressed(place: impl Display, bytes: u64, packed: u64) -> Result<()> {
    check(
        place,
        "its content",
        bytes,
        max_decompressed_bytes(packed),
        "if that is really its size, save it without compression",
    )
}
