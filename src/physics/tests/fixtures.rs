//! What `scripts/make_physics_reference.py` wrote: the same columns in four file layouts, and PyTorch's answers.

use std::path::{Path, PathBuf};

use crate::physics::config::DataSettings;
use crate::physics::data::Record;

pub fn reference_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/physics").join(name)
}

pub fn read_record(path: &Path) -> Record {
    Record::read(path, &DataSettings::default(), &()).unwrap()
}

/// Returns the reference columns: three series of 20 states on 5 levels.
pub fn reference_record() -> Record {
    read_record(&reference_path("si.npz"))
}
