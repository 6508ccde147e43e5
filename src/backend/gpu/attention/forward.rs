//! The forward pass, with an online softmax over the pages.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::head_layout::HeadLayout;
use super::kv_pages::{KvPages, key_start, value_start};
use super::plan::AttentionPlan;
use super::tile::{
    add_components, cap_score, dot_with_slot, has_tile, is_visible, own_query, pairs_per_unit, read_span, split_heads,
    store_components, tile_cube, window_len, zero_components,
};
use crate::backend::gpu::launch::{NUM_UNITS, dims, empty, empty_of, flat, grid, words};
use crate::backend::gpu::matrix::{Matrix, matrix};
use crate::backend::gpu::rope::Rotation;
use crate::backend::{PAGE_SIZE, Qkv};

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
    let pages = KvPages::reserve(kv_cache, plan);
    let queries = pages.write(qkv, rotation, plan);
    // In bf16, heads of an odd size would share words.
    let HeadLayout { heads, dtype } = plan.head_layout;
    let output_dtype = if heads.head_dim.is_multiple_of(2) { dtype } else { DType::F32 };
    attend(&queries, pages, plan, sliding_window, output_dtype).output
}

/// Attends to keys and values that are in `pages` already, with the `queries` that writing them has returned.
pub(super) fn attend<R: CubeRuntime>(
    queries: &CubeTensor<R>,
    pages: &KvPages<R>,
    plan: &AttentionPlan<R>,
    sliding_window: Option<usize>,
    output_dtype: DType,
) -> AttentionOutput<R> {
    let heads = plan.head_layout.heads;
    let [num_tokens, _] = dims(&plan.positions);
    let [num_tiles, _] = dims(&plan.tiles);
    let output = empty_of(queries, [num_tokens, heads.num_heads * heads.head_dim], output_dtype);
    let log_sum_exp = empty(queries, [num_tokens, heads.num_heads]);
    attention_kernel::launch(
        &queries.client,
        grid(num_tiles * heads.num_kv_heads),
        tile_cube(),
        words(queries),
        words(&pages.keys),
        words(&pages.values),
        flat(&plan.positions),
        flat(&plan.tiles),
        flat(&plan.spans),
        matrix(&split_heads(&output, heads.head_dim)),
        flat(&log_sum_exp),
        window_len(sliding_window),
        heads.softmax_scale(),
        plan.softcap,
        plan.head_layout,
    );
    AttentionOutput { output, log_sum_exp }
}

/// One cube handles one tile of one KV head. `UNIT_POS_Y` is a query of the tile. `UNIT_POS_X` is a slot of the page
/// while the scores are computed, and the unit's components of the output while the values are added up.
#[cube(launch)]
fn attention_kernel(
    queries: &Array<u32>,
    keys: &Array<u32>,
    values: &Array<u32>,
    positions: &Array<u32>,
    tiles: &Array<u32>,
    spans: &Array<u32>,
    output: &mut Matrix,
    log_sum_exp: &mut Array<f32>,
    window: usize,
    softmax_scale: f32,
    softcap: f32,
    #[comptime] layout: HeadLayout,
) {
    let heads = comptime!(layout.heads);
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
    let mut sums = zero_components(layout);

    for span_index in query.first_span..query.end_span {
        let span = read_span(spans, span_index);
        let mut score = f32::new(MASKED_SCORE);
        if query.is_real && slot < span.len && is_visible(query.position, span.start + slot, window) {
            let key = key_start(span.page, slot, query.kv_head, layout);
            score = cap_score(dot_with_slot(queries, head, keys, key, layout) * softmax_scale, softcap);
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
            for index in 0..comptime!(2 * pairs_per_unit(layout)) {
                sums[index] *= rescale;
            }
            for other in 0..span.len {
                let weight = f32::exp(scores[own_scores + other] - max_score);
                denominator += weight;
                add_components(&mut sums, weight, values, value_start(span.page, other, query.kv_head, layout), layout);
            }
        }
        sync_cube();
    }

    if query.is_real {
        store_components(&sums, 1.0f32 / denominator, output, head, layout);
        if UNIT_POS_X == 0 {
            log_sum_exp[head] = max_score + f32::ln(denominator);
        }
    }
}
