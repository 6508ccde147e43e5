//! The process groups of data, tensor, pipeline and expert parallelism.

use std::fmt::Display;
use std::sync::OnceLock;

use super::process_group::ProcessGroup;
use super::runtime::world;
use crate::util::error::{Error, Result};

/// The groups that [`ParallelGroups::init_model_parallel`] has made.
static MODEL_PARALLEL_GROUPS: OnceLock<ParallelGroups> = OnceLock::new();

/// The groups in which this rank shares a model and its work with others. The default is a single process.
#[derive(Debug, Clone, Default)]
pub struct ParallelGroups {
    /// Data parallelism: each rank takes some rows of a batch.
    pub data: ProcessGroup,
    /// Tensor parallelism: together the ranks hold one copy of the layers' matrices, each some rows of every one.
    pub tensor: ProcessGroup,
    /// Pipeline parallelism: each rank holds some of the layers.
    pub pipeline: ProcessGroup,
    /// The tensor- and pipeline-parallel ranks that hold one copy of the model. Each holds some rows of the embedding
    /// and of the output heads.
    pub model: ProcessGroup,
    /// Expert parallelism: consecutive ranks that together hold one copy of an MoE model's experts.
    pub experts: ProcessGroup,
    /// The ranks that hold the same experts as this one.
    pub expert_replicas: ProcessGroup,
}

impl ParallelGroups {
    /// Returns the groups that [`Self::init_model_parallel`] has made, or else those of plain data parallelism.
    pub fn current() -> Self {
        match MODEL_PARALLEL_GROUPS.get() {
            Some(groups) => groups.clone(),
            None => Self { data: world(), expert_replicas: world(), ..Self::default() },
        }
    }

    /// Shards every model that is loaded from now on over `tp_size * pp_size` ranks.
    ///
    /// This is a collective, and only its first call has an effect. An error names `location`, a key or flag.
    pub fn init_model_parallel(tp_size: usize, pp_size: usize, location: impl Display) -> Result<()> {
        let model_size = tp_size * pp_size;
        let world = world();
        check_divisible(&world, model_size, location)?;
        let model = world.split(world.rank / model_size);
        let tensor = model.split(model.rank / tp_size);
        let pipeline = model.split(model.rank % tp_size);
        MODEL_PARALLEL_GROUPS.get_or_init(|| {
            let data = world.split(world.rank % model_size);
            Self { data, tensor, pipeline, model, ..Self::current() }
        });
        Ok(())
    }

    /// Returns the current groups with the experts sharded over `ep_size` ranks.
    ///
    /// This is a collective. An error names `location`, a key or flag.
    pub fn with_expert_parallel(ep_size: usize, location: impl Display) -> Result<Self> {
        let world = world();
        check_divisible(&world, ep_size, location)?;
        let experts = world.split(world.rank / ep_size);
        let expert_replicas = world.split(world.rank % ep_size);
        Ok(Self { experts, expert_replicas, ..Self::current() })
    }

    /// Returns a suffix for a status line, such as ", on 4 ranks, experts over 2". It is empty for a single process.
    pub fn describe(&self) -> String {
        let world_size = world().size;
        if world_size == 1 {
            return String::new();
        }
        let mut description = format!(", on {world_size} ranks");
        for (sharded, group) in [("tensors", &self.tensor), ("layers", &self.pipeline), ("experts", &self.experts)] {
            if group.size > 1 {
                description += &format!(", {sharded} over {}", group.size);
            }
        }
        description
    }
}

/// Refuses a world that cannot be divided into groups of `group_size` ranks.
fn check_divisible(world: &ProcessGroup, group_size: usize, location: impl Display) -> Result<()> {
    if world.size.is_multiple_of(group_size) {
        return Ok(());
    }
    let problem = format!("it takes groups of {group_size} ranks, and {} were started", world.size);
    Err(Error::input(location, problem, format!("lower it, or start a multiple of {group_size} with mpirun")))
}
