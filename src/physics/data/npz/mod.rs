//! Training windows in the `.npz` layout of the StableNN-Phys trainer. Tendencies in it are per second.

mod archive;
mod read;
mod stitch;
mod write;

pub use read::{is_npz, read};
pub use write::{WriteOptions, write};
