//! The groups into which the ranks fall when they divide a model.

use super::{ProcessGroup, world};
use crate::util::error::{Error, Result};
use std::fmt::Display;
use std::sync::OnceLock;

static ARRANGED: OnceLock<ParallelGroups> = OnceLock::new();

/// How the ranks divide a model and its work. The default is one process.
#[derive(Debug, Clone, Default)]
pub struct ParallelGroups {
    /// Each takes some of the rows.
    pub data: ProcessGroup,
    /// Together they hold one copy of the layers' matrices, each some rows of every one.
    pub tensor: ProcessGroup,
    /// Each holds some of the layers.
    pub pipeline: ProcessGroup,
    /// Those of both kinds together. Each holds some rows of the embedding and of the heads.
    pub model: ProcessGroup,
    /// Consecutive ranks that together hold one copy of a sparse model's experts.
    pub experts: ProcessGroup,
    /// Those that hold the same experts.
    pub expert_replicas: ProcessGroup,
}

impl ParallelGroups {
    /// As [`Self::arrange`] has set them, or else with a whole model on each rank.
    pub fn current() -> Self {
        ARRANGED.get().cloned().unwrap_or_else(|| Self { data: world(), expert_replicas: world(), ..Self::default() })
    }

    /// Spreads every model that is loaded from now on over this many ranks.
    pub fn init_model_parallel(tensor: usize, pipeline: usize, place: impl Display) -> Result<()> {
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
    pub fn with_expert_parallel(size: usize, place: impl Display) -> Result<Self> {
        let world = divided(size, place)?;
        Ok(Self {
            experts: world.split(world.rank / size),
            expert_replicas: world.split(world.rank % size),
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

fn divided(size: usize, place: impl Display) -> Result<ProcessGroup> {
    let world = world();
    if !world.size.is_multiple_of(size) {
        let problem = format!("it takes groups of {size} ranks, and {} were started", world.size);
        return Err(Error::input(place, problem, format!("lower it, or start a multiple of {size} with mpirun")));
    }
    Ok(world)
}
