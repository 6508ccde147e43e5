//! The backward pass. It computes the attention weights `P` again, a tile at a time, from each softmax's denominator.
//!
//! With `dP = grad_output Vᵀ` and `δ = Σ grad_output ⊙ output` for each query, the scores' gradient is
//! `dS = P ⊙ (dP - δ)`. One kernel sums `dS K` for each query, and another sums `dSᵀ Q` and `Pᵀ grad_output` for each
//! key. No sum is shared between cubes, so there are no atomics, and the result is the same in every run.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::forward::{AttentionOutput, attend};
use super::head_layout::HeadLayout;
use super::kv_pages::{KvPages, key_start, value_start};
use super::plan::{AttentionPlan, NO_ROW, reader_column};
use super::tile::{
    add_components, cap_score, cap_slope, dot_with_slot, has_tile, head_index, is_visible, own_query, read_span,
    split_heads, store_components, tile_cube, window_len, zero_components,
};
use crate::backend::gpu::launch::{NUM_UNITS, dims, empty, flat, grid, words};
use crate::backend::gpu::matrix::{Matrix, load_pair, matrix, pair_at};
use crate::backend::{PAGE_SIZE, Qkv};

/// Returns the gradients of `qkv`, in f32, for attention from an empty cache.
pub fn attention_backward<R: CubeRuntime>(
    qkv: &Qkv<CubeTensor<R>>,
    plan: &AttentionPlan<R>,
    sliding_window: Option<usize>,
    grad_output: CubeTensor<R>,
) -> Qkv<CubeTensor<R>> {
    let mut pages = None;
    let pages = KvPages::reserve(&mut pages, plan);
    let queries = pages.write(qkv, None, plan);
    let AttentionOutput { output, log_sum_exp } = attend(&queries, pages, plan, sliding_window, DType::F32);

    // Keys and values are each needed in the other's layout too, and the output's gradient in that of the queries.
    let mut swapped = None;
    let swapped = KvPages::reserve(&mut swapped, plan);
    let grad_output = swapped.write(&Qkv { q: grad_output, k: qkv.v.clone(), v: qkv.k.clone() }, None, plan);
    let KvPages { keys: values_by_component, values: keys_by_slot } = swapped;

    let grads = Qkv { q: &qkv.q, k: &qkv.k, v: &qkv.v }.map(|input| empty(input, dims(input)));
    let delta = empty(&log_sum_exp, dims(&log_sum_exp));
    let [num_tiles, _] = dims(&plan.tiles);
    let heads = plan.head_layout.heads;
    let by_head = |x: &CubeTensor<R>| matrix(&split_heads(x, heads.head_dim));
    grad_queries_kernel::launch(
        &queries.client,
        grid(num_tiles * heads.num_kv_heads),
        tile_cube(),
        words(&queries),
        words(&pages.keys),
        words(keys_by_slot),
        words(values_by_component),
        by_head(&output),
        words(&grad_output),
        flat(&log_sum_exp),
        flat(&plan.positions),
        flat(&plan.tiles),
        flat(&plan.spans),
        flat(&delta),
        by_head(&grads.q),
        window_len(sliding_window),
        heads.softmax_scale(),
        plan.softcap,
        plan.head_layout,
    );
    let page_readers = plan.page_readers();
    grad_keys_values_kernel::launch(
        &queries.client,
        grid(plan.num_pages() * heads.num_kv_heads),
        tile_cube(),
        words(&queries),
        words(&pages.keys),
        words(values_by_component),
        words(&grad_output),
        flat(&log_sum_exp),
        flat(&delta),
        flat(&plan.positions),
        flat(&page_readers.offsets),
        flat(&page_readers.readers),
        flat(&page_readers.row_of_slot),
        by_head(&grads.k),
        by_head(&grads.v),
        window_len(sliding_window),
        heads.softmax_scale(),
        plan.softcap,
        plan.head_layout,
    );
    grads
}

/// Writes `grad_q` and `delta`. Its cubes and units are those of the forward kernel.
#[cube(launch)]
fn grad_queries_kernel(
    queries: &Array<u32>,
    keys_by_component: &Array<u32>,
    keys_by_slot: &Array<u32>,
    values_by_component: &Array<u32>,
    output: &Matrix,
    grad_output: &Array<u32>,
    log_sum_exp: &Array<f32>,
    positions: &Array<u32>,
    tiles: &Array<u32>,
    spans: &Array<u32>,
    delta: &mut Array<f32>,
    grad_q: &mut Matrix,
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
    let pairs_per_head = comptime!(layout.pairs_per_head());
    let slot = UNIT_POS_X as usize;

    let mut own_delta = 0.0f32;
    for pair in 0..pairs_per_head {
        let grads = load_pair(grad_output, head * pairs_per_head + pair, comptime!(layout.dtype));
        let outputs = pair_at(output, head, 2 * pair);
        own_delta += grads.first * outputs.first + grads.second * outputs.second;
    }

    let mut grad_scores = SharedMemory::<f32>::new(NUM_UNITS); // [PAGE_SIZE queries, PAGE_SIZE slots]
    let own_scores = UNIT_POS_Y as usize * PAGE_SIZE;
    let mut sums = zero_components(layout);

    for span_index in query.first_span..query.end_span {
        let span = read_span(spans, span_index);
        let mut grad_score = 0.0f32;
        if query.is_real && slot < span.len && is_visible(query.position, span.start + slot, window) {
            let key = key_start(span.page, slot, query.kv_head, layout);
            let score =
                cap_score(dot_with_slot(queries, head, keys_by_component, key, layout) * softmax_scale, softcap);
            let grad_weight = dot_with_slot(grad_output, head, values_by_component, key, layout);
            grad_score = f32::exp(score - log_sum_exp[head]) * (grad_weight - own_delta) * cap_slope(score, softcap);
        }
        grad_scores[own_scores + slot] = grad_score;
        sync_cube();
        for other in 0..span.len {
            let start = value_start(span.page, other, query.kv_head, layout);
            add_components(&mut sums, grad_scores[own_scores + other], keys_by_slot, start, layout);
        }
        sync_cube();
    }

    if query.is_real {
        store_components(&sums, softmax_scale, grad_q, head, layout);
        if UNIT_POS_X == 0 {
            delta[head] = own_delta;
        }
    }
}

/// One cube handles one page of one KV head, and goes through the tiles of queries that see it.
///
/// While a tile's weights are computed, `UNIT_POS_Y` is a query and `UNIT_POS_X` a slot. While they are added up,
/// `UNIT_POS_Y` is a slot, and `UNIT_POS_X` gives the unit's components of that slot's gradients.
#[cube(launch)]
fn grad_keys_values_kernel(
    queries: &Array<u32>,
    keys_by_component: &Array<u32>,
    values_by_component: &Array<u32>,
    grad_output: &Array<u32>,
    log_sum_exp: &Array<f32>,
    delta: &Array<f32>,
    positions: &Array<u32>,
    reader_offsets: &Array<u32>,
    readers: &Array<u32>,
    row_of_slot: &Array<u32>,
    grad_k: &mut Matrix,
    grad_v: &mut Matrix,
    window: usize,
    softmax_scale: f32,
    softcap: f32,
    #[comptime] layout: HeadLayout,
) {
    let heads = comptime!(layout.heads);
    let kv_head = CUBE_POS % comptime!(heads.num_kv_heads);
    let page = CUBE_POS / comptime!(heads.num_kv_heads);
    if page + 1 >= reader_offsets.len() {
        terminate!();
    }
    let num_groups = comptime!(heads.num_kv_groups());
    let pairs_per_head = comptime!(layout.pairs_per_head());
    let slot = UNIT_POS_X as usize;

    // Both are `[PAGE_SIZE queries, PAGE_SIZE slots]`.
    let mut weights = SharedMemory::<f32>::new(NUM_UNITS);
    let mut grad_scores = SharedMemory::<f32>::new(NUM_UNITS);
    let mut key_sums = zero_components(layout);
    let mut value_sums = zero_components(layout);

    for reader in reader_offsets[page] as usize..reader_offsets[page + 1] as usize {
        let first_row = readers[reader * reader_column::COUNT + reader_column::FIRST_ROW] as usize;
        let end_row = readers[reader * reader_column::COUNT + reader_column::END_ROW] as usize;
        let start = readers[reader * reader_column::COUNT + reader_column::START] as usize;
        let len = readers[reader * reader_column::COUNT + reader_column::LEN] as usize;
        // Any later row has left the page behind its window.
        let end_query = min(end_row, first_row + len + window) * num_groups;

        for first_query in range_stepped(first_row * num_groups, end_query, PAGE_SIZE) {
            let query = first_query + UNIT_POS_Y as usize;
            let mut weight = 0.0f32;
            let mut grad_score = 0.0f32;
            if query < end_query && slot < len {
                let position = positions[query / num_groups] as usize;
                if is_visible(position, start + slot, window) {
                    let head = head_index(query, kv_head, heads);
                    let key = key_start(page, slot, kv_head, layout);
                    let dot = dot_with_slot(queries, head, keys_by_component, key, layout);
                    let score = cap_score(dot * softmax_scale, softcap);
                    let grad_weight = dot_with_slot(grad_output, head, values_by_component, key, layout);
                    weight = f32::exp(score - log_sum_exp[head]);
                    grad_score = weight * (grad_weight - delta[head]) * cap_slope(score, softcap);
                }
            }
            weights[UNIT_POS as usize] = weight;
            grad_scores[UNIT_POS as usize] = grad_score;
            sync_cube();
            for other in 0..min(end_query - first_query, PAGE_SIZE) {
                let head_start = head_index(first_query + other, kv_head, heads) * pairs_per_head;
                let score_index = other * PAGE_SIZE + UNIT_POS_Y as usize;
                add_components(&mut key_sums, grad_scores[score_index], queries, head_start, layout);
                add_components(&mut value_sums, weights[score_index], grad_output, head_start, layout);
            }
            sync_cube();
        }
    }

    let row = row_of_slot[page * PAGE_SIZE + UNIT_POS_Y as usize];
    if row != NO_ROW {
        let head = row as usize * comptime!(heads.num_kv_heads) + kv_head;
        store_components(&key_sums, softmax_scale, grad_k, head, layout);
        store_components(&value_sums, 1.0f32, grad_v, head, layout);
    }
}
