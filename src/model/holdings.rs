//! Which rank holds which of a model's tensors.

use std::collections::HashMap;

use super::ModelConfig;
use crate::adapter::{ModuleKind, ParamSpec, TargetModule};
use crate::distributed::ParallelGroups;

impl ModelConfig {
    /// The rank among [`Ranks::experts`] that holds a matrix, unless all do.
    pub fn expert_rank(&self, site: &TargetModule, ranks: &ParallelGroups) -> Option<usize> {
        match (site.kind, &self.moe) {
            (ModuleKind::Expert(id), Some(sparse)) => Some(ranks.experts.shard_owner(id, sparse.router.num_experts)),
            _ => None,
        }
    }

    /// The same for tensors, by name.
    pub fn expert_ranks(&self, ranks: &ParallelGroups) -> HashMap<String, usize> {
        self.target_modules().filter_map(|site| Some((site.weight_name(), self.expert_rank(&site, ranks)?))).collect()
    }

    /// The one rule, for a tensor in this layer and with this [`Self::owner`].
    fn is_held(&self, layer: Option<usize>, owner: Option<usize>, ranks: &ParallelGroups) -> bool {
        layer.is_none_or(|layer| ranks.pipeline.shard_range(self.num_layers()).contains(&layer))
            && owner.is_none_or(|owner| owner == ranks.experts.rank)
    }

    pub fn is_local(&self, site: &TargetModule, ranks: &ParallelGroups) -> bool {
        self.is_held(Some(site.layer), self.expert_rank(site, ranks), ranks)
    }

    /// Those of `slots` of which this rank holds some rows.
    pub fn local_params(&self, mut slots: Vec<ParamSpec>, ranks: &ParallelGroups) -> Vec<ParamSpec> {
        let owners = self.expert_ranks(ranks);
        slots.retain(|slot| self.is_held(slot.layer, owners.get(&slot.name).copied(), ranks));
        slots
    }

    /// About how many weights that comes to.
    pub fn num_local_parameters(&self, ranks: &ParallelGroups) -> f64 {
        let size = |slot: &ParamSpec| {
            slot.shape.iter().map(|&size| size as f64).product::<f64>() / slot.process_group(ranks).size as f64
        };
        self.local_params(self.param_specs(), ranks).iter().map(size).sum()
    }
}
