//! The ways in which tensor parallelism splits a tensor among the ranks.

use std::ops::Range;

use crate::backend::SourceRange;

/// How a weight of shape `[out_features, in_features]`, or a bias of shape `[out_features]`, is split.
#[derive(Clone, Copy)]
pub enum Partition {
    /// Every rank has the whole tensor.
    Replicated,
    /// Each rank has a block of rows, as in Megatron's `ColumnParallelLinear` and `VocabParallelEmbedding`.
    Rows,
    /// Each rank has a block of columns, as in Megatron's `RowParallelLinear`.
    Columns,
    /// Each rank has the rows of some attention heads, in the order `[head, q/k/v, head_dim]`. The merged tensor has
    /// GPT-2's order, `[q/k/v, head, head_dim]`.
    InterleavedQkv { head_dim: usize },
}

impl Partition {
    /// Returns the partition of the bias of a weight that has this partition.
    pub fn for_bias(self) -> Self {
        match self {
            Self::Columns => Self::Replicated,
            other => other,
        }
    }

    /// Returns the shape of each rank's shard, or `None` if the tensor cannot be split evenly.
    pub fn shard_shape(self, full_shape: &[usize], tp_size: usize) -> Option<Vec<usize>> {
        let (axis, block_len) = match self {
            Self::Replicated => return Some(full_shape.to_vec()),
            Self::Rows => (0, 1),
            Self::Columns => (1, 1),
            Self::InterleavedQkv { head_dim } => (0, 3 * head_dim),
        };
        if !full_shape[axis].is_multiple_of(block_len * tp_size) {
            return None;
        }
        let mut shard_shape = full_shape.to_vec();
        shard_shape[axis] /= tp_size;
        Some(shard_shape)
    }

    /// Returns the merged tensor as ranges of the flattened shards, whose sources are the ranks.
    pub fn merge_ranges(self, shard_shape: &[usize], tp_size: usize) -> Vec<SourceRange> {
        let num_rows = shard_shape[0];
        let num_columns = shard_shape.get(1).copied().unwrap_or(1);
        let mut ranges = Vec::new();
        let mut push_rows = |rank, rows: Range<usize>| {
            ranges.push(SourceRange { source: rank, range: rows.start * num_columns..rows.end * num_columns })
        };
        match self {
            Self::Replicated => push_rows(0, 0..num_rows),
            Self::Rows => {
                for rank in 0..tp_size {
                    push_rows(rank, 0..num_rows);
                }
            }
            Self::Columns => {
                for row in 0..num_rows {
                    for rank in 0..tp_size {
                        push_rows(rank, row..row + 1);
                    }
                }
            }
            Self::InterleavedQkv { head_dim } => {
                for qkv_index in 0..3 {
                    for rank in 0..tp_size {
                        for head_start in (0..num_rows).step_by(3 * head_dim) {
                            let first_row = head_start + qkv_index * head_dim;
                            push_rows(rank, first_row..first_row + head_dim);
                        }
                    }
                }
            }
        }
        ranges
    }
}
