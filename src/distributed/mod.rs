//! Several processes (ranks) that work together. They all run the same program, divide the work within each step, and
//! exchange its results through collectives such as all-reduce.

#[cfg(feature = "mpi")]
mod mpi;
mod parallel_groups;
mod partition;
mod process_group;
mod runtime;

pub use parallel_groups::ParallelGroups;
pub use partition::{ParamBlock, ParamPartition};
pub use process_group::ProcessGroup;
pub use runtime::{DistributedRuntime, is_main_process, local_group, world};
