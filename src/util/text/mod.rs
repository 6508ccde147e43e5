//! Text as people save it: compressed or not, in any usual encoding, with any line endings.

mod encoding;
mod gzip;
mod normalize;
mod paste_artifacts;

pub use encoding::{DecodedText, decode};
pub use gzip::read_decompressed;
pub use normalize::{fold_name, is_same_name, to_nfc};
pub use paste_artifacts::diagnose_paste_artifact;
