//! What `scripts/make_physics_reference.py` wrote: the same columns in four file layouts, and PyTorch's answers.

use std::path::{Path, PathBuf};

use crate::backend::DeviceInfo;
use crate::physics::data::{ReadOptions, Record};
use crate::physics::training::micro_batches::MicroBatching;

pub fn reference_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/physics").join(name)
}

pub fn read_record(path: &Path) -> Record {
    Record::read(path, &ReadOptions::default(), &()).unwrap()
}

/// Returns the reference columns: three series of 20 states on 5 levels.
pub fn reference_record() -> Record {
    read_record(&reference_path("si.npz"))
}

/// Returns the plan for a batch that needs only one micro-batch.
pub fn one_micro_batch<B: DeviceInfo>() -> MicroBatching {
    MicroBatching::new::<B>(&Default::default(), 1).unwrap()
}
