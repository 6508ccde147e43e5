//! Several processes. They all follow the same course, divide the work within each step, and gather its results.

mod group;
#[cfg(feature = "mpi")]
mod mpi;
mod partition;
mod ranks;

use std::sync::OnceLock;

pub use group::ProcessGroup;
pub use partition::ParamPartition;
pub use ranks::ParallelGroups;

use crate::util::error::{Error, Result};

/// Where the launchers of Open MPI, MPICH and MVAPICH say how many ranks they have started.
const MPI_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];
/// Where Slurm's `srun` says how many tasks it has started. They need not be ranks of MPI.
const SLURM_VARIABLE: &str = "SLURM_STEP_NUM_TASKS";
/// Set by `srun --mpi=pmix`.
const PMIX_VARIABLE: &str = "PMIX_RANK";

/// All ranks, and those on this machine.
static GROUPS: OnceLock<[ProcessGroup; 2]> = OnceLock::new();

pub fn world() -> ProcessGroup {
    GROUPS.get().map(|[world, _]| world.clone()).unwrap_or_default()
}

/// The ranks on this machine. They share its cards, cores and memory, and nothing else goes by them.
pub fn local_group() -> ProcessGroup {
    GROUPS.get().map(|[_, local]| local.clone()).unwrap_or_default()
}

/// Whether this is the one process that writes results.
pub fn is_main_process() -> bool {
    world().rank == 0
}

/// This process as one of those that a launcher has started. Dropping it waits for the others.
pub struct DistributedRuntime {
    #[cfg(feature = "mpi")]
    session: mpi::Session,
}

impl DistributedRuntime {
    /// As [`Self::join`], but tasks of Slurm that cannot work together each work alone.
    pub fn join_if_possible() -> Result<Option<Self>> {
        let is_set = |name: &str| std::env::var_os(name).is_some();
        let is_mpi_job = MPI_VARIABLES.into_iter().any(is_set) || is_set(PMIX_VARIABLE);
        let can_join = cfg!(feature = "mpi") && is_mpi_job;
        if is_set(SLURM_VARIABLE) && !can_join { Ok(None) } else { Self::join() }
    }

    /// `None` for a process that is alone. Several that cannot work together are refused.
    pub fn join() -> Result<Option<Self>> {
        let size = |name| Some((name, std::env::var(name).ok()?.parse::<usize>().ok()?));
        let launched = MPI_VARIABLES.into_iter().chain([SLURM_VARIABLE]).find_map(size);
        let Some((name, size @ 2..)) = launched else { return Ok(None) };
        let refuse =
            |problem, remedy| Err(Error::input(name, format!("{size} ranks were started, but {problem}"), remedy));
        cfg_select! {
            feature = "mpi" => {
                let (session, groups) = mpi::Session::start()?;
                if GROUPS.get_or_init(|| groups)[0].size == 1 {
                    return refuse("they cannot find each other", "use the mpirun of the MPI that Temper was built with, or `srun --mpi=pmix`");
                }
                Ok(Some(Self { session }))
            }
            _ => {
                let remedy = format!(
                    "build it with `cargo build --release --features mpi`, or start one process; \
                     if each process has work and folders of its own, unset {name}"
                );
                refuse("this Temper was built for one", remedy.as_str())
            }
        }
    }

    /// Ends all ranks at once.
    pub fn abort(self, status: u8) -> ! {
        cfg_select! {
            feature = "mpi" => { self.session.abort(status) }
            _ => { std::process::exit(status.into()) }
        }
    }
}
