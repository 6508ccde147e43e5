//! The files of the repository that the tests read.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// Returns the absolute form of a `path` in the repository.
pub fn repo_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns [`repo_path`] in quotes, for the arguments of a command.
pub fn quoted_repo_path(path: &str) -> String {
    shlex::try_quote(repo_path(path).to_str().unwrap()).unwrap().into_owned()
}

/// Returns the inputs and the results of `transformers` and PEFT that `scripts/make_tuning_reference.py` wrote.
pub fn tuning_reference() -> Value {
    serde_json::from_slice(&fs::read(repo_path("tests/reference/tuning.json")).unwrap()).unwrap()
}
