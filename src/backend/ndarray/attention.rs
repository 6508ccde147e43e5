//! Causal grouped-query attention over a paged KV cache, in dense tensors.
//!
//! The host cuts the segments into chunks of queries, and sorts the chunks into buckets of similar size. Each bucket
//! gathers its queries and keys into one padded batch. So the cost follows the segments and not the square of the
//! whole batch, and few distinct shapes occur.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::activation::softmax;
use burn::tensor::backend::Backend;
use burn::tensor::{IndexingUpdateOp, Int, Tensor};

use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE, Qkv, Segment, from_host, index_tensor};

/// The largest number of rows in a chunk.
const MAX_CHUNK_ROWS: usize = 128;
/// The largest number of values in a bucket's scores or gathered keys, unless one chunk alone has more.
const MAX_BUCKET_VALUES: usize = 1 << 24;
/// What is added to the score of a masked position.
const MASKED_SCORE: f64 = -1e30;

/// One layer's KV cache. Both tensors are `[slots, num_kv_heads * head_dim]`.
pub struct LayerKvCache<B: Backend> {
    keys: Tensor<B, 2>,
    values: Tensor<B, 2>,
}

/// The indices that attention needs for one batch. They are uploaded once and serve every layer.
pub struct AttentionPlan<B: Backend> {
    heads: HeadConfig,
    softcap: Option<f32>,
    num_pages: usize,
    /// `[tokens]`: each row's slot in the KV cache.
    slots: Tensor<B, 1, Int>,
    buckets: Vec<Bucket<B>>,
    /// `[tokens]`: where each row of the batch lies among the buckets' concatenated outputs.
    output_rows: Tensor<B, 1, Int>,
}

/// Consecutive rows of one segment.
struct QueryChunk<'a> {
    segment: &'a Segment,
    rows: Range<usize>,
}

/// The size to which the chunks of a bucket are padded. Both lengths are powers of two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PaddedSize {
    query_len: usize,
    kv_len: usize,
}

/// Chunks that are padded to one size. Padding repeats a real row or slot, and is masked or dropped later.
struct Bucket<B: Backend> {
    heads: HeadConfig,
    num_chunks: usize,
    /// `[chunks * query_len]`: the rows of the batch that hold the queries.
    query_rows: Tensor<B, 1, Int>,
    /// `[chunks * kv_len]`: the slots of the KV cache, in the order of their positions.
    kv_slots: Tensor<B, 1, Int>,
    /// `[chunks * query_len, 1]`: each query's position in its sequence.
    query_positions: Tensor<B, 2>,
    /// `[chunks * query_len, 1]`: 1 for a real query and 0 for padding.
    query_mask: Tensor<B, 2>,
}

impl<B: Backend> AttentionPlan<B> {
    pub fn new(layout: &AttentionLayout, heads: HeadConfig, softcap: Option<f32>, device: &B::Device) -> Self {
        let mut buckets = Vec::new();
        let mut output_rows = vec![0; layout.slots.len()];
        let mut next_output_row = 0;
        for (size, chunks) in chunks_by_size(layout) {
            let scores_per_key = size.query_len * heads.num_heads;
            let values_per_chunk = size.kv_len * scores_per_key.max(heads.num_kv_heads * heads.head_dim);
            for bucket_chunks in chunks.chunks((MAX_BUCKET_VALUES / values_per_chunk).max(1)) {
                for chunk in bucket_chunks {
                    for (row, output_row) in chunk.rows.clone().zip(next_output_row..) {
                        output_rows[row] = output_row;
                    }
                    next_output_row += size.query_len as u32;
                }
                buckets.push(Bucket::new(layout, heads, bucket_chunks, size, device));
            }
        }
        let slots: Vec<u32> = layout.slots.iter().map(|&slot| slot as u32).collect();
        Self {
            heads,
            softcap,
            num_pages: layout.num_pages(),
            slots: index_tensor(&slots, device),
            buckets,
            output_rows: index_tensor(&output_rows, device),
        }
    }

    /// Writes the keys and values to `cache`, and returns the attention output, `[tokens, num_heads * head_dim]`.
    pub fn attention(
        &self,
        Qkv { q, k, v }: Qkv<Tensor<B, 2>>,
        sliding_window: Option<usize>,
        cache: &mut Option<LayerKvCache<B>>,
    ) -> Tensor<B, 2> {
        let updated = self.write_cache(cache.take(), k, v);
        let cache = cache.insert(updated);
        let mut outputs = Vec::new();
        for bucket in &self.buckets {
            let q = bucket.gather_queries(&q);
            let k = bucket.gather_kv(&cache.keys);
            let v = bucket.gather_kv(&cache.values);
            let output = bucket.attention_weights(self.scores(q, k), sliding_window).matmul(v);
            outputs.push(merge_heads(output, self.heads, self.heads.num_kv_groups()));
        }
        self.restore_row_order(outputs)
    }

    /// Returns the gradients of `q`, `k` and `v` for attention from an empty cache. The weights are computed again.
    pub fn attention_backward(
        &self,
        Qkv { q, k, v }: Qkv<Tensor<B, 2>>,
        sliding_window: Option<usize>,
        grad_output: Tensor<B, 2>,
    ) -> Qkv<Tensor<B, 2>> {
        let heads = self.heads;
        let cache = self.write_cache(None, k, v);
        let mut grad_q_by_bucket = Vec::new();
        let mut grad_k_by_slot = cache.keys.zeros_like();
        let mut grad_v_by_slot = cache.values.zeros_like();
        for bucket in &self.buckets {
            let q = bucket.gather_queries(&q);
            let k = bucket.gather_kv(&cache.keys);
            let v = bucket.gather_kv(&cache.values);
            // A padding query repeats a real one, and must not add its gradient a second time.
            let grad_output = grad_output.clone().select(0, bucket.query_rows.clone()) * bucket.query_mask.clone();
            let grad_output = split_heads(grad_output, bucket.num_chunks, heads, heads.num_kv_groups());

            // The softmax's backward rule: grad_scores = weights ⊙ (grad_weights - Σ weights ⊙ grad_weights).
            let scores = self.scores(q.clone(), k.clone());
            let weights = bucket.attention_weights(scores.clone(), sliding_window);
            let weighted_grad = grad_output.clone().matmul(v.transpose()) * weights.clone();
            let mut grad_scores =
                (weighted_grad.clone() - weights.clone() * weighted_grad.sum_dim(2)) * heads.softmax_scale();
            if let Some(cap) = self.softcap {
                grad_scores = grad_scores * ((scores / cap).square().neg() + 1.0);
            }

            grad_q_by_bucket.push(merge_heads(grad_scores.clone().matmul(k), heads, heads.num_kv_groups()));
            grad_k_by_slot = bucket.scatter_add_kv(grad_k_by_slot, grad_scores.transpose().matmul(q));
            grad_v_by_slot = bucket.scatter_add_kv(grad_v_by_slot, weights.transpose().matmul(grad_output));
        }
        let grad_q = self.restore_row_order(grad_q_by_bucket);
        let grad_k = grad_k_by_slot.select(0, self.slots.clone());
        let grad_v = grad_v_by_slot.select(0, self.slots.clone());
        Qkv { q: grad_q, k: grad_k, v: grad_v }
    }

    /// Returns `q kᵀ / √head_dim` under any softcap, `[chunks * num_kv_heads, num_kv_groups * query_len, kv_len]`.
    fn scores(&self, q: Tensor<B, 3>, k: Tensor<B, 3>) -> Tensor<B, 3> {
        let scores = q.matmul(k.transpose()) * self.heads.softmax_scale();
        match self.softcap {
            Some(cap) => (scores / cap).tanh() * cap,
            None => scores,
        }
    }

    /// Returns the cache with this batch's keys and values in their slots.
    fn write_cache(&self, cache: Option<LayerKvCache<B>>, k: Tensor<B, 2>, v: Tensor<B, 2>) -> LayerKvCache<B> {
        match cache {
            Some(LayerKvCache { keys, values }) => {
                LayerKvCache { keys: self.write_slots(Some(keys), k), values: self.write_slots(Some(values), v) }
            }
            None => LayerKvCache { keys: self.write_slots(None, k), values: self.write_slots(None, v) },
        }
    }

    /// Writes `rows`, `[tokens, width]`, to their slots of `stored`, which is first allocated or grown if need be.
    fn write_slots(&self, stored: Option<Tensor<B, 2>>, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let num_slots = self.num_pages * PAGE_SIZE;
        let [_, width] = rows.dims();
        let device = rows.device();
        let stored = match stored {
            None => Tensor::zeros([num_slots, width], &device),
            Some(stored) if stored.dims()[0] >= num_slots => stored,
            Some(stored) => {
                let extra_slots = num_slots.next_power_of_two() - stored.dims()[0];
                Tensor::cat(vec![stored, Tensor::zeros([extra_slots, width], &device)], 0)
            }
        };
        // ndarray scatters only contiguous rows. A slice of columns is not contiguous until it has been reshaped.
        let rows = rows.flatten::<1>(0, 1).reshape([-1, width as i32]);
        stored.scatter_nd(self.slots.clone().unsqueeze_dim::<2>(1), rows, IndexingUpdateOp::Assign)
    }

    /// Concatenates one tensor for each bucket, drops the padding, and puts the rows in the order of the batch.
    fn restore_row_order(&self, by_bucket: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        Tensor::cat(by_bucket, 0).select(0, self.output_rows.clone())
    }
}

/// Cuts every segment into chunks, and groups those by the size to which they will be padded.
fn chunks_by_size(layout: &AttentionLayout) -> BTreeMap<PaddedSize, Vec<QueryChunk<'_>>> {
    let mut by_size: BTreeMap<PaddedSize, Vec<QueryChunk>> = BTreeMap::new();
    for segment in &layout.segments {
        for first_row in segment.rows.clone().step_by(MAX_CHUNK_ROWS) {
            let rows = first_row..segment.rows.end.min(first_row + MAX_CHUNK_ROWS);
            let kv_len = (layout.positions[rows.end - 1] + 1).max(PAGE_SIZE);
            let size = PaddedSize { query_len: rows.len().next_power_of_two(), kv_len: kv_len.next_power_of_two() };
            by_size.entry(size).or_default().push(QueryChunk { segment, rows });
        }
    }
    by_size
}

impl<B: Backend> Bucket<B> {
    fn new(
        layout: &AttentionLayout,
        heads: HeadConfig,
        chunks: &[QueryChunk],
        size: PaddedSize,
        device: &B::Device,
    ) -> Self {
        let mut query_rows = Vec::new();
        let mut query_mask = Vec::new();
        let mut kv_slots = Vec::new();
        for QueryChunk { segment, rows } in chunks {
            for row in rows.start..rows.start + size.query_len {
                query_rows.push(row.min(rows.end - 1) as u32);
                query_mask.push(f32::from(row < rows.end));
            }
            let slots = segment.kv_spans.iter().flat_map(|span| (span.page * PAGE_SIZE..).take(span.len));
            kv_slots.extend(slots.cycle().take(size.kv_len).map(|slot| slot as u32));
        }
        let query_positions = query_rows.iter().map(|&row| layout.positions[row as usize] as f32).collect();
        Self {
            heads,
            num_chunks: chunks.len(),
            query_rows: index_tensor(&query_rows, device),
            kv_slots: index_tensor(&kv_slots, device),
            query_positions: from_host(query_positions, 1, device),
            query_mask: from_host(query_mask, 1, device),
        }
    }

    /// Returns the bucket's queries, `[chunks * num_kv_heads, num_kv_groups * query_len, head_dim]`.
    fn gather_queries(&self, q: &Tensor<B, 2>) -> Tensor<B, 3> {
        let rows = q.clone().select(0, self.query_rows.clone());
        split_heads(rows, self.num_chunks, self.heads, self.heads.num_kv_groups())
    }

    /// Returns the bucket's keys or values from the cache, `[chunks * num_kv_heads, kv_len, head_dim]`.
    fn gather_kv(&self, by_slot: &Tensor<B, 2>) -> Tensor<B, 3> {
        split_heads(by_slot.clone().select(0, self.kv_slots.clone()), self.num_chunks, self.heads, 1)
    }

    /// Adds `grad`, in the shape that [`Self::gather_kv`] returns, to the slots from which that gathers.
    fn scatter_add_kv(&self, by_slot: Tensor<B, 2>, grad: Tensor<B, 3>) -> Tensor<B, 2> {
        by_slot.select_assign(0, self.kv_slots.clone(), merge_heads(grad, self.heads, 1), IndexingUpdateOp::Add)
    }

    /// Returns `softmax(scores + mask)`.
    fn attention_weights(&self, scores: Tensor<B, 3>, sliding_window: Option<usize>) -> Tensor<B, 3> {
        let shape = scores.dims();
        let [_, grouped_query_len, kv_len] = shape;
        let query_len = grouped_query_len / self.heads.num_kv_groups();

        let key_positions = Tensor::<B, 1, Int>::arange(0..kv_len as i64, &scores.device()).float();
        let distance = self.query_positions.clone() - key_positions.reshape([1, kv_len]); // [chunks * query_len, kv_len]
        let is_future = distance.clone().lower_elem(0.0);
        let is_outside_window = distance.greater_equal_elem(sliding_window.unwrap_or(kv_len).min(kv_len) as f32);
        let mask = is_future.bool_or(is_outside_window).float() * MASKED_SCORE;
        let mask = mask.reshape([self.num_chunks, 1, query_len, kv_len]);

        let masked_scores = scores.reshape([self.num_chunks, self.heads.num_heads, query_len, kv_len]) + mask;
        softmax(masked_scores.reshape(shape), 2)
    }
}

/// Reshapes `[chunks * len, num_kv_heads * group_size * head_dim]` to
/// `[chunks * num_kv_heads, group_size * len, head_dim]`.
///
/// `group_size` is `num_kv_groups` for queries, and 1 for keys and values. The query heads that share a KV head thus
/// become rows of one matrix, and the keys need not be repeated.
fn split_heads<B: Backend>(x: Tensor<B, 2>, num_chunks: usize, heads: HeadConfig, group_size: usize) -> Tensor<B, 3> {
    let len = x.dims()[0] / num_chunks;
    let by_head = x.reshape([num_chunks, len, heads.num_kv_heads * group_size, heads.head_dim]).swap_dims(1, 2);
    by_head.reshape([num_chunks * heads.num_kv_heads, group_size * len, heads.head_dim])
}

/// Undoes [`split_heads`].
fn merge_heads<B: Backend>(x: Tensor<B, 3>, heads: HeadConfig, group_size: usize) -> Tensor<B, 2> {
    let [num_matrices, grouped_len, _] = x.dims();
    let num_chunks = num_matrices / heads.num_kv_heads;
    let len = grouped_len / group_size;
    let by_token = x.reshape([num_chunks, heads.num_kv_heads * group_size, len, heads.head_dim]).swap_dims(1, 2);
    by_token.reshape([num_chunks * len, heads.num_kv_heads * group_size * heads.head_dim])
}
