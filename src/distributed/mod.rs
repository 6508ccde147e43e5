//! Several processes. They all follow the same course, divide the work within each step, and gather its results.

mod group;
#[cfg(feature = "mpi")]
mod mpi;
mod partition;

use std::fmt::Display;
use std::sync::OnceLock;

pub use group::Group;
pub use partition::Partition;

use crate::error::{Error, Result};

/// Where launchers say how many ranks they have started: Open MPI, MPICH, MVAPICH and Slurm's `srun`.
const SIZE_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// All ranks, and those on this machine.
static GROUPS: OnceLock<[Group; 2]> = OnceLock::new();
static ARRANGED: OnceLock<Ranks> = OnceLock::new();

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

/// How the ranks divide a model and its work. The default is one process.
#[derive(Debug, Clone, Default)]
pub struct Ranks {
    /// Each takes some of the rows.
    pub data: Group,
    /// Together they hold one copy of the layers' matrices, each some rows of every one.
    pub tensor: Group,
    /// Each holds some of the layers.
    pub pipeline: Group,
    /// Those of both kinds together. Each holds some rows of the embedding and of the heads.
    pub model: Group,
    /// Consecutive ranks that together hold one copy of a sparse model's experts.
    pub experts: Group,
    /// Those that hold the same experts.
    pub expert_copies: Group,
}

impl Ranks {
    /// As [`Self::arrange`] has set them, or else with a whole model on each rank.
    pub fn current() -> Self {
        ARRANGED.get().cloned().unwrap_or_else(|| Self { data: world(), expert_copies: world(), ..Self::default() })
    }

    /// Spreads every model that is loaded from now on over this many ranks.
    pub fn arrange(tensor: usize, pipeline: usize, place: impl Display) -> Result<()> {
        let (world, each) = (divided(tensor * pipeline, place)?, tensor * pipeline);
        let model = world.split(world.rank / each);
        let [tensor, pipeline] = [model.rank / tensor, model.rank % tensor].map(|colour| model.split(colour));
        ARRANGED.get_or_init(|| Self {
            data: world.split(world.rank % each),
            tensor,
            pipeline,
            model,
            ..Self::current()
        });
        Ok(())
    }

    /// With the experts spread over `size` ranks.
    pub fn with_experts(size: usize, place: impl Display) -> Result<Self> {
        let world = divided(size, place)?;
        Ok(Self {
            experts: world.split(world.rank / size),
            expert_copies: world.split(world.rank % size),
            ..Self::current()
        })
    }

    /// Such as ", on 4 ranks". Empty for one.
    pub fn describe(&self) -> String {
        let ways = [("tensors", &self.tensor), ("layers", &self.pipeline), ("experts", &self.experts)];
        let ways = ways
            .iter()
            .filter(|(_, group)| group.size > 1)
            .map(|(name, group)| format!(", {name} over {}", group.size));
        match world().size {
            1 => String::new(),
            size => format!(", on {size} ranks{}", String::from_iter(ways)),
        }
    }
}

fn divided(size: usize, place: impl Display) -> Result<Group> {
    let world = world();
    if !world.size.is_multiple_of(size) {
        let problem = format!("it takes groups of {size} ranks, and {} were started", world.size);
        return Err(Error::input(place, problem, format!("lower it, or start a multiple of {size} with mpirun")));
    }
    Ok(world)
}
