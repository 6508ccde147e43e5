//! Files of named tensors, and where a model's files come from.

mod hub;
mod megatron;
mod pickle;
pub mod pytorch;
mod reader;
mod source;
pub mod tensor_file;
pub mod vocabulary;
mod weights;
mod writer;

use std::path::Path;

pub use source::ModelSource;
pub use weights::{LazyTensor, SAFETENSORS_FILE, TensorDigest, Weights};
pub use writer::SafetensorsWriter;

use crate::util::error::Error;

const FETCH_AGAIN: &str = "delete the file and download or copy it again";
/// How the text begins that Git leaves in place of a large file.
const LFS_START: &[u8; 8] = b"version ";

/// Whether a file is a whole model, or names one.
pub fn is_nemo_file(path: &Path) -> bool {
    path.is_file() && path.extension().is_some_and(|extension| extension == "nemo" || extension == "ckpt")
}

fn lfs_pointer(path: &Path) -> Error {
    Error::input(path.display(), "this is a Git LFS pointer, not the weights", "run `git lfs pull` there")
}

/// Whether a name that came from a file or a server is safe to use as one component of a path.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
