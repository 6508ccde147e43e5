//! Causal grouped-query attention over a paged KV cache, a few queries at a time. No score matrix is ever held.
//!
//! A *query* is one head of one row of the batch. Its index is `row * num_heads + head`.

use std::array::from_fn;
use std::ops::Range;

use rayon::prelude::*;

use super::buffer::par_zeros;
use super::kv_pages::{RowPages, TransposedPages};
use super::math::{softmax_in_whole_vectors, tanh};
use super::simd::{LANES, Simd};
use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE, PageSpan, Qkv, Segment};

/// The number of queries that share one pass over the keys.
pub const QUERY_BLOCK: usize = 4;
/// The number of rows of a segment that one task of the forward pass takes.
const ROWS_PER_TASK: usize = 4 * QUERY_BLOCK;

/// One layer's KV cache.
#[derive(Default)]
pub struct LayerKvCache {
    keys: TransposedPages,
    values: RowPages,
}

/// What attention needs to know of a batch. The CPU reads the layout as it is.
pub struct AttentionPlan {
    pub layout: AttentionLayout,
    pub heads: HeadConfig,
    pub softcap: Option<f32>,
}

/// One value for each query of a block and each position of its sequence: `[query][position]`.
pub type ScoreBuffer = [Vec<f32>; QUERY_BLOCK];

/// Allocates a buffer for the positions of `segment`, and for the page beyond them that the dot products overwrite.
pub fn score_buffer(segment: &Segment) -> ScoreBuffer {
    let num_positions = segment.kv_spans.last().map_or(0, PageSpan::end);
    from_fn(|_| vec![0.0; num_positions + PAGE_SIZE])
}

/// Calls a method whose const parameter is the number of queries in a block, with the instruction set enabled.
macro_rules! with_num_queries {
    ($simd:ident, $num_queries:expr, $receiver:ident.$method:ident($($argument:expr),*)) => {
        $simd.enable(
            #[inline(always)]
            || match $num_queries {
                1 => $receiver.$method::<_, 1>($simd, $($argument),*),
                2 => $receiver.$method::<_, 2>($simd, $($argument),*),
                3 => $receiver.$method::<_, 3>($simd, $($argument),*),
                _ => $receiver.$method::<_, QUERY_BLOCK>($simd, $($argument),*),
            },
        )
    };
}
pub(super) use with_num_queries;

/// The queries of a few rows of one segment that share a KV head.
struct Task<'a> {
    segment: &'a Segment,
    queries: Vec<usize>,
    /// The output of each query, `[head_dim]`.
    outputs: Vec<&'a mut [f32]>,
}

/// Writes the keys and values to `cache`, and returns the attention output, `[tokens, num_heads * head_dim]`.
pub fn attention<S: Simd>(
    simd: S,
    plan: &AttentionPlan,
    Qkv { q, k, v }: Qkv<&[f32]>,
    sliding_window: Option<usize>,
    cache: &mut LayerKvCache,
) -> Vec<f32> {
    let AttentionPlan { layout, heads, .. } = plan;
    let mut write_keys = || cache.keys.write(k, layout, *heads);
    let mut write_values = || cache.values.write(v, layout, *heads);
    // A few rows are written before another thread would have begun.
    if layout.slots.len() > 4 {
        rayon::join(write_keys, write_values);
    } else {
        write_keys();
        write_values();
    }

    let scorer = Scorer { plan, q, keys: &cache.keys, sliding_window };
    let mut out = par_zeros(q.len());
    split_into_tasks(&scorer, &mut out).into_par_iter().for_each(|mut task| {
        let mut weights = score_buffer(task.segment);
        for (queries, outputs) in task.queries.chunks(QUERY_BLOCK).zip(task.outputs.chunks_mut(QUERY_BLOCK)) {
            with_num_queries!(
                simd,
                queries.len(),
                scorer.attend(task.segment, queries, &cache.values, &mut weights, outputs)
            );
        }
    });
    out
}

/// Divides the queries, and their parts of `out`, into one task for each KV head and each few rows of a segment.
fn split_into_tasks<'a>(scorer: &Scorer<'a>, out: &'a mut [f32]) -> Vec<Task<'a>> {
    let AttentionPlan { layout, heads, .. } = scorer.plan;
    let mut outputs = out.chunks_mut(heads.head_dim);
    let mut tasks = Vec::new();
    for segment in &layout.segments {
        for first_row in segment.rows.clone().step_by(ROWS_PER_TASK) {
            let end_row = segment.rows.end.min(first_row + ROWS_PER_TASK);
            let first_task = tasks.len();
            tasks.extend((0..heads.num_kv_heads).map(|_| Task { segment, queries: Vec::new(), outputs: Vec::new() }));
            for (query, output) in (first_row * heads.num_heads..end_row * heads.num_heads).zip(&mut outputs) {
                let task = &mut tasks[first_task + scorer.kv_head(query)];
                task.queries.push(query);
                task.outputs.push(output);
            }
        }
    }
    tasks
}

/// Computes attention weights, for the forward pass and again for the backward pass.
pub struct Scorer<'a> {
    pub plan: &'a AttentionPlan,
    /// `[tokens, num_heads * head_dim]`.
    pub q: &'a [f32],
    pub keys: &'a TransposedPages,
    /// The length of the sliding window, if there is one.
    pub sliding_window: Option<usize>,
}

impl Scorer<'_> {
    /// Returns the KV head that a query reads.
    #[inline]
    pub fn kv_head(&self, query: usize) -> usize {
        query % self.plan.heads.num_heads / self.plan.heads.num_kv_groups()
    }

    /// Returns the positions that the causal mask and the sliding window let a query see.
    #[inline]
    fn visible_positions(&self, query: usize) -> Range<usize> {
        let end = self.plan.layout.positions[query / self.plan.heads.num_heads] + 1;
        let start = self.sliding_window.map_or(0, |sliding_window| end.saturating_sub(sliding_window));
        start..end
    }

    /// Returns the vectors of `R` queries within `rows`, `[tokens, num_heads * head_dim]`.
    #[inline(always)]
    pub fn head_vectors<'v, const R: usize>(&self, rows: &'v [f32], queries: &[usize]) -> [&'v [f32]; R] {
        let head_dim = self.plan.heads.head_dim;
        // Unlike `from_fn`, a loop is always inlined, and so keeps the slices out of memory.
        let mut vectors: [&[f32]; R] = [&[]; R];
        for (vector, query) in vectors.iter_mut().zip(&queries[..R]) {
            *vector = &rows[query * head_dim..][..head_dim];
        }
        vectors
    }

    /// Writes `softmax(q kᵀ / √head_dim)` to `weights`, for `R` queries that share a KV head.
    ///
    /// Returns the spans that any of the queries sees. Within those, a masked position gets a weight of zero.
    #[inline(always)]
    pub fn attention_weights<'s, S: Simd, const R: usize>(
        &self,
        simd: S,
        segment: &'s Segment,
        queries: &[usize],
        weights: &mut ScoreBuffer,
    ) -> &'s [PageSpan] {
        let start = self.visible_positions(queries[0]).start;
        let end = self.visible_positions(queries[R - 1]).end;
        let first_span = segment.kv_spans.partition_point(|span| span.end() <= start);
        let end_span = segment.kv_spans.partition_point(|span| span.start < end);
        let spans = &segment.kv_spans[first_span..end_span];

        let q = self.head_vectors(self.q, queries);
        self.keys.dot_products::<S, R>(simd, self.kv_head(queries[0]), spans, q, weights);
        for (&query, scores) in queries.iter().zip(weights) {
            let visible = self.visible_positions(query);
            // Whole vectors spare the softmax a scalar loop over the last few scores, which would take most of its time.
            let padded = &mut scores[visible.start..][..visible.len().next_multiple_of(LANES)];
            let mut scale = self.plan.heads.softmax_scale();
            if let Some(cap) = self.plan.softcap {
                for score in padded.iter_mut() {
                    *score = tanh(*score * (scale / cap));
                }
                scale = cap;
            }
            softmax_in_whole_vectors(padded, visible.len(), scale);
            let padded_end = visible.start + padded.len();
            scores[spans[0].start..visible.start].fill(0.0);
            scores[padded_end..spans[spans.len() - 1].end().max(padded_end)].fill(0.0);
        }
        spans
    }

    /// Writes the outputs of `R` queries that share a KV head. `weights` is scratch space.
    #[inline(always)]
    fn attend<S: Simd, const R: usize>(
        &self,
        simd: S,
        segment: &Segment,
        queries: &[usize],
        values: &RowPages,
        weights: &mut ScoreBuffer,
        outputs: &mut [&mut [f32]],
    ) {
        let kv_head = self.kv_head(queries[0]);
        let spans = self.attention_weights::<S, R>(simd, segment, queries, weights);
        values.weighted_sums::<S, R>(simd, kv_head, spans, weights, outputs);
    }
}
