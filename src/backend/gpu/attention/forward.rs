//! The forward pass, with an online softmax over the pages.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::kv_pages::KvPages;
use super::plan::AttentionPlan;
use super::tile::{
    add_components, components_per_unit, dot_with_slot, has_tile, head_start_in_values, is_visible, own_query,
    read_span, store_components, tile_cube, window_len, zero_components,
};
use crate::backend::gpu::launch::{NUM_UNITS, dims, empty, flat, grid};
use crate::backend::gpu::rope::Rotation;
use crate::backend::{HeadConfig, PAGE_SIZE, Qkv};

/// The score of a key that a query does not see. It is finite so that the difference of two is not NaN.
const MASKED_SCORE: f32 = -1e30;

pub(super) struct AttentionOutput<R: CubeRuntime> {
    /// `[num_tokens, num_heads * head_dim]`.
    pub output: CubeTensor<R>,
    /// `[num_tokens, num_heads]`: the logarithm of each softmax's denominator.
    pub log_sum_exp: CubeTensor<R>,
}

/// Applies any `rotation`, writes the keys and values to `kv_cache`, and returns the attention output. It takes two
/// launches.
pub fn attention<R: CubeRuntime>(
    qkv: &Qkv<CubeTensor<R>>,
    rotation: Option<&Rotation<R>>,
    plan: &AttentionPlan<R>,
    sliding_window: Option<usize>,
    kv_cache: &mut Option<KvPages<R>>,
) -> CubeTensor<R> {
    let pages = KvPages::reserve(kv_cache, plan, &qkv.k);
    let queries = pages.write(qkv, rotation, plan);
    attend(&queries, pages, plan, sliding_window).output
}

/// Attends with contiguous `queries` to keys and values that are in `pages` already.
pub(super) fn attend<R: CubeRuntime>(
    queries: &CubeTensor<R>,
    pages: &KvPages<R>,
    plan: &AttentionPlan<R>,
    sliding_window: Option<usize>,
) -> AttentionOutput<R> {
    let shape @ [num_tokens, _] = dims(queries);
    let [num_tiles, _] = dims(&plan.tiles);
    let output = empty(queries, shape);
    let log_sum_exp = empty(queries, [num_tokens, plan.heads.num_heads]);
    attention_kernel::launch(
        &queries.client,
        grid(num_tiles * plan.heads.num_kv_heads),
        tile_cube(),
        flat(queries),
        flat(&pages.keys),
        flat(&pages.values),
        flat(&plan.positions),
        flat(&plan.tiles),
        flat(&plan.spans),
        flat(&output),
        flat(&log_sum_exp),
        window_len(sliding_window),
        plan.heads.softmax_scale(),
        plan.heads,
    );
    AttentionOutput { output, log_sum_exp }
}

/// One cube handles one tile of one KV head. `UNIT_POS_Y` is a query of the tile. `UNIT_POS_X` is a slot of the page
/// while the scores are computed, and the unit's components of the output while the values are added up.
#[cube(launch)]
pub fn attention_kernel(
    queries: &Array<f32>,
    keys: &Array<f32>,
    values: &Array<f32>,
    positions: &Array<u32>,
    tiles: &Array<u32>,
    spans: &Array<u32>,
    output: &mut Array<f32>,
    log_sum_exp: &mut Array<f32>,
    window: usize,
    softmax_scale: f32,
    #[comptime] heads: HeadConfig,
) {
    if !has_tile(tiles, heads) {
        terminate!();
    }
    let query = own_query(tiles, spans, positions, window, heads);
    let head = query.head;
    let slot = UNIT_POS_X as usize;

    let mut scores = SharedMemory::<f32>::new(NUM_UNITS); // [PAGE_SIZE queries, PAGE_SIZE slots]
    let own_scores = UNIT_POS_Y as usize * PAGE_SIZE;
    let mut max_score = f32::new(MASKED_SCORE);
    let mut denominator = 0.0f32;
    let mut sums = zero_components(heads);

    for span_index in query.first_span..query.end_span {
        let span = read_span(spans, span_index);
        let mut score = f32::new(MASKED_SCORE);
        if query.is_real && slot < span.len && is_visible(query.position, span.start + slot, window) {
            score = dot_with_slot(queries, head, keys, span.page, slot, query.kv_head, heads) * softmax_scale;
        }
        scores[own_scores + slot] = score;
        sync_cube();

        if query.is_real {
            let mut new_max = max_score;
            #[unroll]
            for other in 0..PAGE_SIZE {
                new_max = max(new_max, scores[own_scores + other]);
            }
            // Until a query meets its first visible key, it adds up masked ones. This factor is 0 when it does.
            let rescale = f32::exp(max_score - new_max);
            max_score = new_max;
            denominator *= rescale;
            #[unroll]
            for index in 0..comptime!(components_per_unit(heads)) {
                sums[index] *= rescale;
            }
            for other in 0..span.len {
                let weight = f32::exp(scores[own_scores + other] - max_score);
                denominator += weight;
                add_components(
                    &mut sums,
                    weight,
                    values,
                    head_start_in_values(span.page, other, query.kv_head, heads),
                    heads,
                );
            }
        }
        sync_cube();
    }

    if query.is_real {
        store_components(&sums, 1.0f32 / denominator, output, head * comptime!(heads.head_dim), heads);
        if UNIT_POS_X == 0 {
            log_sum_exp[head] = max_score + f32::ln(denominator);
        }
    }
}
