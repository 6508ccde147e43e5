//! Reading a file that may be compressed with gzip, within the limits on memory.

use std::io::Read;
use std::path::Path;

use crate::util::error::{Error, Result};
use crate::util::{available, limits};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The number of bytes that are decompressed between two checks of the limits.
const CHUNK_BYTES: u64 = 32 << 20;
const TOO_LARGE_HELP: &str = "give a smaller file";

/// Returns a file's bytes, decompressed if they are gzip.
pub fn read_decompressed(path: &Path) -> Result<Vec<u8>> {
    let file_bytes = path.metadata().map_or(0, |metadata| metadata.len());
    available::check(path.display(), "reading it", file_bytes as f64, TOO_LARGE_HELP)?;
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, &cause))?;
    if bytes.starts_with(&GZIP_MAGIC) { decompress(path, &bytes) } else { Ok(bytes) }
}

fn decompress(path: &Path, compressed: &[u8]) -> Result<Vec<u8>> {
    let mut decoder = flate2::read::MultiGzDecoder::new(compressed);
    let mut decompressed = Vec::new();
    loop {
        let bytes_read = decoder.by_ref().take(CHUNK_BYTES).read_to_end(&mut decompressed).map_err(|cause| {
            Error::input(path.display(), format!("it cannot be unpacked: {cause}"), "fetch or copy it again")
        })?;
        limits::check_decompressed(path.display(), decompressed.len() as u64, compressed.len() as u64)?;
        if (bytes_read as u64) < CHUNK_BYTES {
            return Ok(decompressed);
        }
        // The buffer grows by doubling.
        available::check(path.display(), "unpacking more of it", 2.0 * decompressed.len() as f64, TOO_LARGE_HELP)?;
    }
}
