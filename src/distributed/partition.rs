//! How a flat vector of trained parameters is divided under expert parallelism.
//!
//! The *full* vector has all parameters. A rank's *local* vector has the replicated ones and those of its own experts,
//! in the same order.

use std::borrow::Cow;
use std::ops::Range;

use super::parallel_groups::ParallelGroups;
use super::runtime::is_main_process;

/// Which rank holds each block of a flat parameter vector. By default every rank holds everything.
#[derive(Debug, Clone)]
pub struct ParamPartition {
    groups: ParallelGroups,
    /// The blocks at the start of the full vector. Whatever follows them is replicated.
    blocks: Vec<ParamBlock>,
}

/// Consecutive parameters of the full vector.
#[derive(Debug, Clone, Copy)]
pub struct ParamBlock {
    pub len: usize,
    /// The rank in [`ParallelGroups::experts`] that holds the block, or `None` if it is replicated on all.
    pub owner: Option<usize>,
}

/// A block as it lies in this rank's local vector.
struct LocalBlock {
    /// The range is empty if another rank holds the block.
    range: Range<usize>,
    owner: Option<usize>,
}

impl Default for ParamPartition {
    fn default() -> Self {
        Self { groups: ParallelGroups::current(), blocks: Vec::new() }
    }
}

impl ParamPartition {
    /// Takes the blocks at the start of the full vector. They count only under expert parallelism.
    pub fn new(groups: &ParallelGroups, blocks: impl Iterator<Item = ParamBlock>) -> Self {
        let blocks = if groups.experts.size > 1 { blocks.collect() } else { Vec::new() };
        Self { groups: groups.clone(), blocks }
    }

    /// Returns whether some parameters live on only some of the ranks. All ranks get the same answer.
    pub fn is_sharded(&self) -> bool {
        !self.blocks.is_empty()
    }

    fn is_local(&self, block: &ParamBlock) -> bool {
        block.owner.is_none_or(|owner| owner == self.groups.experts.rank)
    }

    /// Returns the number of parameters that only other ranks hold.
    pub fn num_remote_params(&self) -> usize {
        self.blocks.iter().filter(|block| !self.is_local(block)).map(|block| block.len).sum()
    }

    /// Locates every block, and then the replicated rest, in a local vector of `local_len` parameters.
    fn local_blocks(&self, local_len: usize) -> Vec<LocalBlock> {
        let mut local_blocks = Vec::new();
        let mut start = 0;
        for block in &self.blocks {
            let end = if self.is_local(block) { start + block.len } else { start };
            local_blocks.push(LocalBlock { range: start..end, owner: block.owner });
            start = end;
        }
        local_blocks.push(LocalBlock { range: start..local_len, owner: None });
        local_blocks
    }

    /// Turns the full vector into this rank's local vector, in place.
    pub fn local_shard(&self, mut full: Vec<f32>) -> Vec<f32> {
        let mut is_kept = self.blocks.iter().flat_map(|block| std::iter::repeat_n(self.is_local(block), block.len));
        full.retain(|_| is_kept.next().unwrap_or(true));
        full
    }

    /// Returns the full vector on the main process, and `None` on the others. This is a collective.
    pub fn gather_to_main<'a>(&self, local: &'a [f32]) -> Option<Cow<'a, [f32]>> {
        let ParallelGroups { experts, expert_replicas, .. } = &self.groups;
        // Only the first replica of the experts, which includes the main process, has anything to send.
        if !self.is_sharded() || expert_replicas.rank > 0 {
            return is_main_process().then_some(Cow::Borrowed(local));
        }
        let is_root = experts.rank == 0;
        let mut full = Vec::new();
        for LocalBlock { range, owner } in self.local_blocks(local.len()) {
            if owner.is_some() {
                // The block goes to rank 0. On every rank but its owner, the range is empty.
                let mut messages = vec![Vec::new(); experts.size];
                messages[0] = local[range].to_vec();
                full.extend(experts.all_to_all(messages).into_iter().flatten());
            } else if is_root {
                full.extend_from_slice(&local[range]);
            }
        }
        is_root.then_some(Cow::Owned(full))
    }

    /// Sums the local `gradient` over the ranks, and returns the L2 norm of the full gradient. This is a collective.
    ///
    /// Replicated blocks are summed over the data-parallel group, and an expert's blocks over that expert's replicas.
    /// Nothing is divided, since each rank's gradient is already its part of the global mean. `norm` computes the L2
    /// norm of one block.
    pub fn all_reduce_gradient(&self, gradient: &mut [f32], norm: impl Fn(&[f32]) -> f64) -> f64 {
        let mut replicated_squared_norm = 0.0;
        let mut local_expert_squared_norm = 0.0;
        for LocalBlock { range, owner } in self.local_blocks(gradient.len()) {
            if range.is_empty() {
                continue;
            }
            let block = &mut gradient[range];
            if owner.is_some() {
                self.groups.expert_replicas.all_reduce(block);
                local_expert_squared_norm += norm(block).powi(2);
            } else {
                self.groups.data.all_reduce(block);
                replicated_squared_norm += norm(block).powi(2);
            }
        }
        let [expert_squared_norm] = self.groups.experts.all_reduce_f64([local_expert_squared_norm]);
        (replicated_squared_norm + expert_squared_norm).sqrt()
    }
}
