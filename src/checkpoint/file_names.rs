//! The conventional names of a model's files, and checks on names that come from outside.

use std::path::Path;

/// The name of a model's weights when they are in one safetensors file.
pub const SAFETENSORS_FILE: &str = "model.safetensors";

/// The names of a model's weights or of their shard index, in the order in which they are looked for.
pub const WEIGHT_FILES: [&str; 4] =
    [SAFETENSORS_FILE, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// Returns whether `path` is a `.nemo` archive, which is a whole model, or a `.ckpt` shard, which identifies one.
pub fn is_nemo_file(path: &Path) -> bool {
    path.is_file() && (has_extension(path, "nemo") || has_extension(path, "ckpt"))
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// Returns whether a name that came from a file or a server is safe to use as one component of a path.
pub fn is_safe_file_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
