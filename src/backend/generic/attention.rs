//! Attention over runs in dense tensors.
//!
//! The host cuts runs into pieces and sorts those into buckets of like size. Each bucket gathers its queries and keys
//! into one padded batch, so the cost follows the runs and not the square of the whole batch, and few shapes occur.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::activation::softmax;
use burn::tensor::backend::Backend;
use burn::tensor::{IndexingUpdateOp, Int, Tensor};

use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE, Segment, from_host, index_tensor};

/// The most queries in a piece.
const PIECE: usize = 128;
/// The most values in a bucket's scores or gathered keys, unless one piece alone has more.
const BUCKET_VALUES: usize = 1 << 24;

/// Keys and values, one row for each slot.
pub type Cache<B> = [Tensor<B, 2>; 2];

pub struct Plan<B: Backend> {
    heads: HeadConfig,
    pages: usize,
    slots: Tensor<B, 1, Int>,
    buckets: Vec<Bucket<B>>,
    /// Where each row of the batch is found among the buckets' joined outputs.
    order: Tensor<B, 1, Int>,
}

/// Pieces padded to one size. Padding repeats a real row or slot, and is masked or dropped later.
struct Bucket<B: Backend> {
    pieces: usize,
    rows: Tensor<B, 1, Int>,
    slots: Tensor<B, 1, Int>,
    /// Each query's position, as a column.
    positions: Tensor<B, 2>,
    /// 1 for a real query and 0 for padding, as a column.
    real: Tensor<B, 2>,
}

type Piece<'a> = (&'a Segment, Range<usize>);

impl<B: Backend> Plan<B> {
    pub fn new(layout: &AttentionLayout, heads: HeadConfig, device: &B::Device) -> Self {
        let mut by_size: BTreeMap<(usize, usize), Vec<Piece>> = BTreeMap::new();
        for run in &layout.segments {
            for start in run.rows.clone().step_by(PIECE) {
                let rows = start..run.rows.end.min(start + PIECE);
                let keys = (layout.positions[rows.end - 1] + 1).max(PAGE_SIZE);
                by_size
                    .entry((rows.len().next_power_of_two(), keys.next_power_of_two()))
                    .or_default()
                    .push((run, rows));
            }
        }
        let (mut buckets, mut order, mut joined) = (Vec::new(), vec![0; layout.slots.len()], 0);
        for ((queries, keys), pieces) in by_size {
            let values = keys * (queries * heads.num_heads).max(heads.num_kv_heads * heads.head_dim);
            for pieces in pieces.chunks((BUCKET_VALUES / values).max(1)) {
                for (_, rows) in pieces {
                    rows.clone().zip(joined..).for_each(|(row, place)| order[row] = place);
                    joined += queries as u32;
                }
                buckets.push(Bucket::new(layout, pieces, queries, keys, device));
            }
        }
        let slots: Vec<u32> = layout.slots.iter().map(|&slot| slot as u32).collect();
        Self {
            heads,
            pages: layout.num_pages(),
            slots: index_tensor(&slots, device),
            buckets,
            order: index_tensor(&order, device),
        }
    }

    pub fn attend(
        &self,
        [q, k, v]: [Tensor<B, 2>; 3],
        window: Option<usize>,
        cache: &mut Option<Cache<B>>,
    ) -> Tensor<B, 2> {
        let written = self.write(cache.take(), [k, v]);
        let [keys, values] = &*cache.insert(written);
        self.join(self.buckets.iter().map(|bucket| {
            let [q, k, v] = bucket.gather(self.heads, &q, keys, values);
            unfold(bucket.weights(self.heads, q, k, window).matmul(v), self.heads, self.heads.num_kv_groups())
        }))
    }

    pub fn attend_grad(
        &self,
        [q, k, v]: [Tensor<B, 2>; 3],
        window: Option<usize>,
        grad: Tensor<B, 2>,
    ) -> [Tensor<B, 2>; 3] {
        let heads = self.heads;
        let [keys, values] = self.write(None, [k, v]);
        let (mut of_queries, mut of_keys, mut of_values) = (Vec::new(), keys.zeros_like(), values.zeros_like());
        for bucket in &self.buckets {
            let [q, k, v] = bucket.gather(heads, &q, &keys, &values);
            let grad = grad.clone().select(0, bucket.rows.clone()) * bucket.real.clone();
            let grad = fold(grad, bucket.pieces, heads, heads.num_kv_groups());
            let weights = bucket.weights(heads, q.clone(), k.clone(), window);
            let terms = grad.clone().matmul(v.transpose()) * weights.clone();
            let of_scores = (terms.clone() - weights.clone() * terms.sum_dim(2)) * heads.softmax_scale();
            let add = |sum: Tensor<B, 2>, part| {
                sum.select_assign(0, bucket.slots.clone(), unfold(part, heads, 1), IndexingUpdateOp::Add)
            };
            of_queries.push(unfold(of_scores.clone().matmul(k), heads, heads.num_kv_groups()));
            of_keys = add(of_keys, of_scores.transpose().matmul(q));
            of_values = add(of_values, weights.transpose().matmul(grad));
        }
        [self.join(of_queries), of_keys.select(0, self.slots.clone()), of_values.select(0, self.slots.clone())]
    }

    /// The cache with this batch's rows in their slots, grown if need be.
    fn write(&self, cache: Option<Cache<B>>, new: [Tensor<B, 2>; 2]) -> Cache<B> {
        let (needed, width, device) = (self.pages * PAGE_SIZE, new[0].dims()[1], new[0].device());
        let mut old = cache.into_iter().flatten();
        new.map(|new| {
            let store = match old.next() {
                None => Tensor::zeros([needed, width], &device),
                Some(store) if store.dims()[0] >= needed => store,
                Some(store) => {
                    let more = needed.next_power_of_two() - store.dims()[0];
                    Tensor::cat(vec![store, Tensor::zeros([more, width], &device)], 0)
                }
            };
            // ndarray scatters only rows that lie in order, which those of a selection of columns do not until they are reshaped.
            let new = new.flatten::<1>(0, 1).reshape([-1, width as i32]);
            store.scatter_nd(self.slots.clone().unsqueeze_dim::<2>(1), new, IndexingUpdateOp::Assign)
        })
    }

    fn join(&self, outputs: impl IntoIterator<Item = Tensor<B, 2>>) -> Tensor<B, 2> {
        Tensor::cat(outputs.into_iter().collect(), 0).select(0, self.order.clone())
    }
}

impl<B: Backend> Bucket<B> {
    fn new(layout: &AttentionLayout, pieces: &[Piece], queries: usize, keys: usize, device: &B::Device) -> Self {
        let (mut rows, mut slots, mut real) = (Vec::new(), Vec::new(), Vec::new());
        for (run, piece) in pieces {
            rows.extend((piece.start..).take(queries).map(|row| row.min(piece.end - 1) as u32));
            real.extend((0..queries).map(|query| f32::from(query < piece.len())));
            let context = run.kv_spans.iter().flat_map(|span| (span.page * PAGE_SIZE..).take(span.len));
            slots.extend(context.cycle().take(keys).map(|slot| slot as u32));
        }
        let positions = rows.iter().map(|&row| layout.positions[row as usize] as f32).collect();
        Self {
            pieces: pieces.len(),
            rows: index_tensor(&rows, device),
            slots: index_tensor(&slots, device),
            positions: from_host(positions, 1, device),
            real: from_host(real, 1, device),
        }
    }

    fn gather(
        &self,
        heads: HeadConfig,
        q: &Tensor<B, 2>,
        keys: &Tensor<B, 2>,
        values: &Tensor<B, 2>,
    ) -> [Tensor<B, 3>; 3] {
        [(q, &self.rows, heads.num_kv_groups()), (keys, &self.slots, 1), (values, &self.slots, 1)]
            .map(|(source, rows, group)| fold(source.clone().select(0, rows.clone()), self.pieces, heads, group))
    }

    /// The attention weights, `[pieces * key heads, group * queries, keys]`.
    fn weights(&self, heads: HeadConfig, q: Tensor<B, 3>, k: Tensor<B, 3>, window: Option<usize>) -> Tensor<B, 3> {
        let scores = q.matmul(k.transpose()) * heads.softmax_scale();
        let shape @ [_, rows, keys] = scores.dims();
        let queries = rows / heads.num_kv_groups();
        let key_positions = Tensor::<B, 1, Int>::arange(0..keys as i64, &scores.device()).float().reshape([1, keys]);
        let age = self.positions.clone() - key_positions;
        let hidden =
            age.clone().lower_elem(0.0).bool_or(age.greater_equal_elem(window.unwrap_or(keys).min(keys) as f32));
        let mask = (hidden.float() * -1e30).reshape([self.pieces, 1, queries, keys]);
        softmax((scores.reshape([self.pieces, heads.num_heads, queries, keys]) + mask).reshape(shape), 2)
    }
}

/// `[pieces * tokens, key heads * group * width]` to `[pieces * key heads, group * tokens, width]`.
fn fold<B: Backend>(x: Tensor<B, 2>, pieces: usize, heads: HeadConfig, group: usize) -> Tensor<B, 3> {
    let tokens = x.dims()[0] / pieces;
    let by_head = x.reshape([pieces, tokens, heads.num_kv_heads * group, heads.head_dim]).swap_dims(1, 2);
    by_head.reshape([pieces * heads.num_kv_heads, group * tokens, heads.head_dim])
}

/// The inverse of [`fold`].
fn unfold<B: Backend>(x: Tensor<B, 3>, heads: HeadConfig, group: usize) -> Tensor<B, 2> {
    let (pieces, tokens) = (x.dims()[0] / heads.num_kv_heads, x.dims()[1] / group);
    let by_token = x.reshape([pieces, heads.num_kv_heads * group, tokens, heads.head_dim]).swap_dims(1, 2);
    by_token.reshape([pieces * tokens, heads.num_kv_heads * group * heads.head_dim])
}
