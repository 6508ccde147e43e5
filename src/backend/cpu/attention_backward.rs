//! The backward pass of attention. As in FlashAttention, the attention weights are computed again, not kept.

use rayon::prelude::*;

use super::attention::{AttentionPlan, QUERY_BLOCK, ScoreBuffer, Scorer, score_buffer, with_num_queries};
use super::buffer::par_zeros;
use super::kv_pages::{RowPages, TransposedPages};
use super::math::{dot, tanh};
use super::simd::Simd;
use crate::backend::{Qkv, Segment};

/// What one query head contributes to the gradients of its KV head, by cache slot.
struct HeadKvGrads {
    grad_k: RowPages,
    grad_v: RowPages,
}

/// Space for the values that a block of queries has at each position.
struct Scratch {
    weights: ScoreBuffer,
    grad_scores: ScoreBuffer,
}

/// Returns the gradients of `q`, `k` and `v` from an empty cache, given `grad_output`,
/// `[tokens, num_heads * head_dim]`.
pub fn attention_backward<S: Simd>(
    simd: S,
    plan: &AttentionPlan,
    Qkv { q, k, v }: Qkv<&[f32]>,
    sliding_window: Option<usize>,
    grad_output: &[f32],
) -> Qkv<Vec<f32>> {
    let AttentionPlan { layout, heads, .. } = plan;
    let mut transposed_keys = TransposedPages::default();
    let mut transposed_values = TransposedPages::default();
    let mut keys = RowPages::default();
    rayon::join(|| transposed_keys.write(k, layout, *heads), || transposed_values.write(v, layout, *heads));
    keys.write(k, layout, *heads);
    let scorer = Scorer { plan, q, keys: &transposed_keys, sliding_window };
    let backward = Backward { scorer, keys: &keys, values: &transposed_values, grad_output };

    // A segment adds to the gradients of the prefixes that it shares with others. So the work is divided by head and
    // not by segment, which fixes the order of each sum.
    let mut grad_q = par_zeros(q.len());
    let mut grad_q_by_head: Vec<Vec<&mut [f32]>> = (0..heads.num_heads).map(|_| Vec::new()).collect();
    for (query, grad) in grad_q.chunks_mut(heads.head_dim).enumerate() {
        grad_q_by_head[query % heads.num_heads].push(grad);
    }
    let kv_grads: Vec<HeadKvGrads> = grad_q_by_head
        .into_par_iter()
        .enumerate()
        .map(|(head, mut grad_q)| backward.backward_head(simd, head, &mut grad_q))
        .collect();

    let grad_k = sum_over_groups(plan, &kv_grads, |grads| &grads.grad_k);
    let grad_v = sum_over_groups(plan, &kv_grads, |grads| &grads.grad_v);
    Qkv { q: grad_q, k: grad_k, v: grad_v }
}

/// Adds up one `field` of the query heads that share each KV head. Returns `[tokens, num_kv_heads * head_dim]`.
fn sum_over_groups(
    plan: &AttentionPlan,
    kv_grads: &[HeadKvGrads],
    field: impl Fn(&HeadKvGrads) -> &RowPages + Sync,
) -> Vec<f32> {
    let AttentionPlan { layout, heads, .. } = plan;
    let width = heads.num_kv_heads * heads.head_dim;
    let mut sums = par_zeros(layout.slots.len() * width);
    sums.par_chunks_mut(width).zip(&layout.slots).with_min_len(32).for_each(|(row, &slot)| {
        for (kv_head_sums, group) in row.chunks_mut(heads.head_dim).zip(kv_grads.chunks(heads.num_kv_groups())) {
            for head_grads in group {
                for (sum, grad) in kv_head_sums.iter_mut().zip(field(head_grads).vector(slot, 0)) {
                    *sum += grad;
                }
            }
        }
    });
    sums
}

/// What the backward pass reads. Keys and values are laid out the other way round than for the forward pass.
struct Backward<'a> {
    scorer: Scorer<'a>,
    keys: &'a RowPages,
    values: &'a TransposedPages,
    grad_output: &'a [f32],
}

impl Backward<'_> {
    /// Writes one query head's `grad_q`, `[tokens][head_dim]`, and returns its part of the keys' and values' gradients.
    fn backward_head<S: Simd>(&self, simd: S, head: usize, grad_q: &mut [&mut [f32]]) -> HeadKvGrads {
        let AttentionPlan { layout, heads, .. } = self.scorer.plan;
        let mut kv_grads = HeadKvGrads {
            grad_k: RowPages::zeros_for_one_head(layout.num_pages(), heads.head_dim),
            grad_v: RowPages::zeros_for_one_head(layout.num_pages(), heads.head_dim),
        };
        for segment in &layout.segments {
            let mut scratch = Scratch { weights: score_buffer(segment), grad_scores: score_buffer(segment) };
            let queries: Vec<usize> = segment.rows.clone().map(|row| row * heads.num_heads + head).collect();
            let grad_q = &mut grad_q[segment.rows.clone()];
            for (block, grad_q) in queries.chunks(QUERY_BLOCK).zip(grad_q.chunks_mut(QUERY_BLOCK)) {
                with_num_queries!(
                    simd,
                    block.len(),
                    self.backward_block(segment, block, &mut scratch, grad_q, &mut kv_grads)
                );
            }
        }
        kv_grads
    }

    /// Writes `grad_q` for `R` queries of one head, and adds what they contribute to `kv_grads`.
    #[inline(always)]
    fn backward_block<S: Simd, const R: usize>(
        &self,
        simd: S,
        segment: &Segment,
        queries: &[usize],
        Scratch { weights, grad_scores }: &mut Scratch,
        grad_q: &mut [&mut [f32]],
        kv_grads: &mut HeadKvGrads,
    ) {
        let scorer = &self.scorer;
        let kv_head = scorer.kv_head(queries[0]);
        let softmax_scale = scorer.plan.heads.softmax_scale();
        let grad_output = scorer.head_vectors::<R>(self.grad_output, queries);
        let spans = scorer.attention_weights::<S, R>(simd, segment, queries, weights);
        let positions = spans[0].start..spans[spans.len() - 1].end();

        // The buffer first holds the gradient of the weights, `grad_output · v`. The softmax's backward rule then turns
        // that into the gradient of the scores, in place.
        self.values.dot_products::<S, R>(simd, kv_head, spans, grad_output, grad_scores);
        for (weights, grads) in weights.iter().zip(&mut grad_scores[..R]) {
            let weights = &weights[positions.clone()];
            let grads = &mut grads[positions.clone()];
            let weighted_mean = dot(weights, grads);
            for (grad, weight) in grads.iter_mut().zip(weights) {
                *grad = (*grad - weighted_mean) * weight * softmax_scale;
            }
        }

        kv_grads.grad_v.add_outer_products::<S, R>(simd, spans, weights, grad_output);

        let q = scorer.head_vectors::<R>(scorer.q, queries);
        if let Some(cap) = scorer.plan.softcap {
            // The weights are done with, so their buffer takes the scores from before the cap.
            scorer.keys.dot_products::<S, R>(simd, kv_head, spans, q, weights);
            for (scores, grads) in weights.iter().zip(&mut grad_scores[..R]) {
                for (grad, score) in grads[positions.clone()].iter_mut().zip(&scores[positions.clone()]) {
                    *grad *= 1.0 - tanh(score * (softmax_scale / cap)).powi(2);
                }
            }
        }
        self.keys.weighted_sums::<S, R>(simd, kv_head, spans, grad_scores, grad_q);
        kv_grads.grad_k.add_outer_products::<S, R>(simd, spans, grad_scores, q);
    }
}
