//! Several ranks for a program of your own.

use std::mem::ManuallyDrop;

use crate::distributed::{DistributedRuntime, world};
use crate::util::error::Error;

/// A process's place among those that a launcher has started.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct World {
    /// The index of this process. Only rank 0 writes a run's files.
    pub rank: usize,
    /// The number of processes.
    pub size: usize,
}

/// Joins the processes that `mpirun` or `srun` has started, and calls `work`, within which they share each training
/// run.
///
/// Call it once, around all of the program's use of Temper. Every rank must make the same calls. Without a launcher
/// it only calls `work`, and with one it needs the feature `mpi`.
///
/// If `work` fails, end the program. The launcher then ends the other ranks, which may be waiting for this one.
///
/// ```no_run
/// use temper::{Config, Start};
///
/// temper::run_distributed(|world| {
///     let config = Config::load("configs/quickstart.toml", &[])?;
///     let summary = temper::train(&config, "runs/support", Start::New, &())?;
///     if world.rank == 0 {
///         println!("{:.3}", summary.tuned.score);
///     }
///     Ok::<(), temper::Error>(())
/// })?;
/// # Ok::<(), temper::Error>(())
/// ```
#[doc(alias = "init_process_group")]
pub fn run_distributed<T, E: From<Error>>(work: impl FnOnce(World) -> Result<T, E>) -> Result<T, E> {
    // Dropping the runtime waits for all ranks, so after an error or a panic it is not dropped.
    let runtime = ManuallyDrop::new(DistributedRuntime::join()?);
    let group = world();
    let result = work(World { rank: group.rank, size: group.size })?;
    let _finalized_on_return = ManuallyDrop::into_inner(runtime);
    Ok(result)
}
