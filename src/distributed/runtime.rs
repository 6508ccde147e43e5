//! Joining the processes that a launcher (`mpirun` or `srun`) has started, and the groups that they form.

use std::sync::OnceLock;

use super::process_group::ProcessGroup;
use crate::util::error::{Error, Result};

/// The environment variables in which the launchers of Open MPI, MPICH and MVAPICH give the number of ranks.
const MPI_WORLD_SIZE_ENVS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];
/// The environment variable in which Slurm's `srun` gives the number of tasks. They need not be MPI ranks.
const SLURM_NUM_TASKS_ENV: &str = "SLURM_STEP_NUM_TASKS";
/// An environment variable that `srun --mpi=pmix` sets.
const PMIX_RANK_ENV: &str = "PMIX_RANK";

/// All ranks of the job. It stays unset in a process that works alone.
static WORLD: OnceLock<ProcessGroup> = OnceLock::new();
/// The ranks on this machine. It stays unset in a process that works alone.
static LOCAL_GROUP: OnceLock<ProcessGroup> = OnceLock::new();

/// Returns the group of all ranks.
pub fn world() -> ProcessGroup {
    WORLD.get().cloned().unwrap_or_default()
}

/// Returns the group of the ranks on this machine.
///
/// It serves only to divide the machine's GPUs, cores and memory. No result may depend on it.
pub fn local_group() -> ProcessGroup {
    LOCAL_GROUP.get().cloned().unwrap_or_default()
}

/// Returns whether this is rank 0, the one process that writes results.
pub fn is_main_process() -> bool {
    world().rank == 0
}

/// This process's membership of a job with several ranks. Dropping it waits for the other ranks.
pub struct DistributedRuntime {
    #[cfg(feature = "mpi")]
    session: super::mpi::Session,
}

impl DistributedRuntime {
    /// Joins the other ranks that a launcher has started, or returns `None` in a process that is alone.
    ///
    /// It is an error if several processes were started that cannot work together.
    pub fn join() -> Result<Option<Self>> {
        match Launch::from_env() {
            Some(launch) if launch.num_ranks > 1 => Self::connect(&launch).map(Some),
            _ => Ok(None),
        }
    }

    /// Works as [`Self::join`] does, except that Slurm tasks which cannot work together each work alone.
    pub fn join_if_possible() -> Result<Option<Self>> {
        let is_set = |name: &str| std::env::var_os(name).is_some();
        let is_mpi_job = MPI_WORLD_SIZE_ENVS.into_iter().any(is_set) || is_set(PMIX_RANK_ENV);
        let can_join = cfg!(feature = "mpi") && is_mpi_job;
        if is_set(SLURM_NUM_TASKS_ENV) && !can_join {
            return Ok(None);
        }
        Self::join()
    }
}

#[cfg(feature = "mpi")]
impl DistributedRuntime {
    fn connect(launch: &Launch) -> Result<Self> {
        let session = super::mpi::Session::start()?;
        let world = WORLD.get_or_init(|| session.world());
        LOCAL_GROUP.get_or_init(|| session.local_group());
        if world.size == 1 {
            let help = "use the mpirun of the MPI that Temper was built with, or `srun --mpi=pmix`";
            return Err(launch.error("they cannot find each other", help));
        }
        Ok(Self { session })
    }

    /// Ends all ranks at once, with this exit status.
    pub fn abort(self, status: u8) -> ! {
        self.session.abort(status)
    }
}

#[cfg(not(feature = "mpi"))]
impl DistributedRuntime {
    fn connect(launch: &Launch) -> Result<Self> {
        let help = format!(
            "build it with `cargo build --release --features mpi`, or start one process; \
             if each process has work and folders of its own, unset {}",
            launch.env_name
        );
        Err(launch.error("this Temper was built for one", &help))
    }

    /// Ends this process with this exit status. A build without MPI has no other ranks.
    pub fn abort(self, status: u8) -> ! {
        std::process::exit(status.into())
    }
}

/// What a launcher says of the job that it has started.
struct Launch {
    /// The environment variable that gave `num_ranks`.
    env_name: &'static str,
    num_ranks: usize,
}

impl Launch {
    fn from_env() -> Option<Self> {
        MPI_WORLD_SIZE_ENVS.into_iter().chain([SLURM_NUM_TASKS_ENV]).find_map(|env_name| {
            let num_ranks = std::env::var(env_name).ok()?.parse().ok()?;
            Some(Self { env_name, num_ranks })
        })
    }

    /// Returns the error for ranks that cannot work together.
    fn error(&self, reason: &str, help: &str) -> Error {
        Error::input(self.env_name, format!("{} ranks were started, but {reason}", self.num_ranks), help)
    }
}
