//! Which rank holds which of a model's parameters and attention heads.

use std::collections::HashMap;
use std::ops::Range;

use super::config::ModelConfig;
use crate::adapter::{ModuleKind, ParamSpec, TargetModule};
use crate::backend::HeadConfig;
use crate::distributed::{ParallelGroups, ProcessGroup};

impl ModelConfig {
    /// Returns the rank within [`ParallelGroups::experts`] that holds a module of a routed expert. For any other
    /// module it returns `None`, since all those ranks hold it.
    pub fn expert_rank(&self, module: &TargetModule, ranks: &ParallelGroups) -> Option<usize> {
        match (module.kind, &self.moe) {
            (ModuleKind::Expert(id), Some(moe)) => Some(ranks.experts.shard_owner(id, moe.router.num_experts)),
            _ => None,
        }
    }

    /// Returns the [`Self::expert_rank`] of every weight of a routed expert, by the weight's name.
    pub fn expert_ranks(&self, ranks: &ParallelGroups) -> HashMap<String, usize> {
        self.target_modules()
            .filter_map(|module| Some((module.weight_name(), self.expert_rank(&module, ranks)?)))
            .collect()
    }

    /// Returns whether this rank holds `module`, or some rows of it.
    pub fn is_local(&self, module: &TargetModule, ranks: &ParallelGroups) -> bool {
        self.is_on_this_rank(Some(module.layer), self.expert_rank(module, ranks), ranks)
    }

    /// Returns those of `params` of which this rank holds some rows.
    pub fn local_params(&self, mut params: Vec<ParamSpec>, ranks: &ParallelGroups) -> Vec<ParamSpec> {
        let expert_ranks = self.expert_ranks(ranks);
        params.retain(|param| self.is_on_this_rank(param.layer, expert_ranks.get(&param.name).copied(), ranks));
        params
    }

    /// A tensor is on this rank unless its layer belongs to another pipeline stage, or its expert to another rank.
    fn is_on_this_rank(&self, layer: Option<usize>, expert_rank: Option<usize>, ranks: &ParallelGroups) -> bool {
        let local_layers = ranks.pipeline.shard_range(self.num_layers());
        layer.is_none_or(|layer| local_layers.contains(&layer))
            && expert_rank.is_none_or(|rank| rank == ranks.experts.rank)
    }
}

/// This rank's attention heads under tensor parallelism: some key-value heads, and the query heads that use them.
pub(super) struct HeadShard {
    first_kv_head: usize,
    pub heads: HeadConfig,
}

impl HeadShard {
    /// Returns `None` if the heads are not divided, because there is one rank or because some would get no head.
    pub fn new(all: HeadConfig, group: &ProcessGroup) -> Option<Self> {
        if !(2..=all.num_kv_heads).contains(&group.size) {
            return None;
        }
        let kv_heads = group.shard_range(all.num_kv_heads);
        let heads = HeadConfig { num_heads: kv_heads.len() * all.num_kv_groups(), num_kv_heads: kv_heads.len(), ..all };
        Some(Self { first_kv_head: kv_heads.start, heads })
    }

    /// Returns this rank's columns among the queries of all heads.
    pub fn query_columns(&self) -> Range<usize> {
        let kv_columns = self.kv_columns();
        let num_kv_groups = self.heads.num_kv_groups();
        kv_columns.start * num_kv_groups..kv_columns.end * num_kv_groups
    }

    /// Returns this rank's columns among the keys, or the values, of all heads.
    pub fn kv_columns(&self) -> Range<usize> {
        let start = self.first_kv_head * self.heads.head_dim;
        start..start + self.heads.num_kv_heads * self.heads.head_dim
    }
}
