//! Several processes. They all follow the same course, divide the work within each step, and gather its results.

mod group;
#[cfg(feature = "mpi")]
mod mpi;
mod partition;
mod ranks;

use std::sync::OnceLock;

pub use group::Group;
pub use partition::Partition;
pub use ranks::Ranks;

use crate::error::{Error, Result};

/// Where launchers say how many ranks they have started: Open MPI, MPICH, MVAPICH and Slurm's `srun`.
const SIZE_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// All ranks, and those on this machine.
static GROUPS: OnceLock<[Group; 2]> = OnceLock::new();

pub fn world() -> Group {
    GROUPS.get().map(|[world, _]| world.clone()).unwrap_or_default()
}

/// The ranks on this machine. They share its cards, cores and memory, and nothing else goes by them.
pub fn neighbours() -> Group {
    GROUPS.get().map(|[_, local]| local.clone()).unwrap_or_default()
}

/// Whether this is the one process that writes results.
pub fn is_writer() -> bool {
    world().rank == 0
}

/// This process as one of those that a launcher has started. Dropping it waits for the others.
pub struct Job {
    #[cfg(feature = "mpi")]
    session: mpi::Session,
}

impl Job {
    /// `None` for a process that is alone.
    pub fn join() -> Result<Option<Self>> {
        let size = |name| Some((name, std::env::var(name).ok()?.parse::<usize>().ok()?));
        let Some((name, size @ 2..)) = SIZE_VARIABLES.into_iter().find_map(size) else { return Ok(None) };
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
                refuse("this Temper was built for one", "build it with `cargo build --release --features mpi`, or start one process")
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
