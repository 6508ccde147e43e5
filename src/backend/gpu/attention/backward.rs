//! The backward pass. It computes the attention weights `P` again, a tile at a time, from each softmax's denominator.
//!
//! With `dP = grad_output Vᵀ` and `δ = Σ grad_output ⊙ output` for each query, the scores' gradient is
//! `dS = P ⊙ (dP - δ)`. One kernel sums `dS K` for each query, and another sums `dSᵀ Q` and `Pᵀ grad_output` for each
//! key. No sum is shared between cubes, so there are no atomics, and the result is the same in every run.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::forward::{AttentionOutput, attend};
use super::kv_pages::KvPages;
use super::plan::{AttentionPlan, NO_ROW, reader_column};
use super::tile::{
    add_components, dot_with_slot, has_tile, head_index, head_start_in_values, is_visible, own_query, read_span,
    store_components, tile_cube, window_len, zero_components,
};
use crate::backend::gpu::launch::{NUM_UNITS, dims, empty, flat, grid};
use crate::backend::{HeadConfig, PAGE_SIZE, Qkv};

/// Returns the gradients of `qkv` for attention from an empty cache.
pub fn attention_backward<R: CubeRuntime>(
    qkv: &Qkv<CubeTensor<R>>,
    plan: &AttentionPlan<R>,
    sliding_window: Option<usize>,
    grad_output: CubeTensor<R>,
) -> Qkv<CubeTensor<R>> {
    let grad_output = into_contiguous(grad_output);
    let mut pages = None;
    let pages = KvPages::reserve(&mut pages, plan, &qkv.k);
    let queries = pages.write(qkv, None, plan);
    let AttentionOutput { output, log_sum_exp } = attend(&queries, pages, plan, sliding_window);

    // Here keys and values are each needed in the other's layout too. The `q` of this write only sets its number of
    // units.
    let mut swapped = None;
    let swapped = KvPages::reserve(&mut swapped, plan, &qkv.k);
    swapped.write(&Qkv { q: qkv.k.clone(), k: qkv.v.clone(), v: qkv.k.clone() }, None, plan);
    let KvPages { keys: values_by_component, values: keys_by_slot } = swapped;

    let grads = Qkv { q: &qkv.q, k: &qkv.k, v: &qkv.v }.map(|input| empty(input, dims(input)));
    let delta = empty(&log_sum_exp, dims(&log_sum_exp));
    let [num_tiles, _] = dims(&plan.tiles);
    let heads = plan.heads;
    grad_queries_kernel::launch(
        &queries.client,
        grid(num_tiles * heads.num_kv_heads),
        tile_cube(),
        flat(&queries),
        flat(&pages.keys),
        flat(keys_by_slot),
        flat(values_by_component),
        flat(&output),
        flat(&grad_output),
        flat(&log_sum_exp),
        flat(&plan.positions),
        flat(&plan.tiles),
        flat(&plan.spans),
        flat(&delta),
        flat(&grads.q),
        window_len(sliding_window),
        heads.softmax_scale(),
        heads,
    );
    let page_readers = plan.page_readers();
    grad_keys_values_kernel::launch(
        &queries.client,
        grid(plan.num_pages() * heads.num_kv_heads),
        tile_cube(),
        flat(&queries),
        flat(&pages.keys),
        flat(values_by_component),
        flat(&grad_output),
        flat(&log_sum_exp),
        flat(&delta),
        flat(&plan.positions),
        flat(&page_readers.offsets),
        flat(&page_readers.readers),
        flat(&page_readers.row_of_slot),
        flat(&grads.k),
        flat(&grads.v),
        window_len(sliding_window),
        heads.softmax_scale(),
        heads,
    );
    grads
}

/// Writes `grad_q` and `delta`. Its cubes and units are those of the forward kernel.
#[cube(launch)]
pub fn grad_queries_kernel(
    queries: &Array<f32>,
    keys_by_component: &Array<f32>,
    keys_by_slot: &Array<f32>,
    values_by_component: &Array<f32>,
    output: &Array<f32>,
    grad_output: &Array<f32>,
    log_sum_exp: &Array<f32>,
    positions: &Array<u32>,
    tiles: &Array<u32>,
    spans: &Array<u32>,
    delta: &mut Array<f32>,
    grad_q: &mut Array<f32>,
    window: usize,
    softmax_scale: f32,
    #[comptime] heads: HeadConfig,
) {
    if !has_tile(tiles, heads) {
        terminate!();
    }
    let query = own_query(tiles, spans, positions, window, heads);
    let head = query.head;
    let head_dim = comptime!(heads.head_dim);
    let slot = UNIT_POS_X as usize;

    let mut own_delta = 0.0f32;
    for component in 0..head_dim {
        own_delta += grad_output[head * head_dim + component] * output[head * head_dim + component];
    }

    let mut grad_scores = SharedMemory::<f32>::new(NUM_UNITS); // [PAGE_SIZE queries, PAGE_SIZE slots]
    let own_scores = UNIT_POS_Y as usize * PAGE_SIZE;
    let mut sums = zero_components(heads);

    for span_index in query.first_span..query.end_span {
        let span = read_span(spans, span_index);
        let mut grad_score = 0.0f32;
        if query.is_real && slot < span.len && is_visible(query.position, span.start + slot, window) {
            let score =
                dot_with_slot(queries, head, keys_by_component, span.page, slot, query.kv_head, heads) * softmax_scale;
            let grad_weight =
                dot_with_slot(grad_output, head, values_by_component, span.page, slot, query.kv_head, heads);
            grad_score = f32::exp(score - log_sum_exp[head]) * (grad_weight - own_delta);
        }
        grad_scores[own_scores + slot] = grad_score;
        sync_cube();
        for other in 0..span.len {
            let key_start = head_start_in_values(span.page, other, query.kv_head, heads);
            add_components(&mut sums, grad_scores[own_scores + other], keys_by_slot, key_start, heads);
        }
        sync_cube();
    }

    if query.is_real {
        store_components(&sums, softmax_scale, grad_q, head * head_dim, heads);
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
pub fn grad_keys_values_kernel(
    queries: &Array<f32>,
    keys_by_component: &Array<f32>,
    values_by_component: &Array<f32>,
    grad_output: &Array<f32>,
    log_sum_exp: &Array<f32>,
    delta: &Array<f32>,
    positions: &Array<u32>,
    reader_offsets: &Array<u32>,
    readers: &Array<u32>,
    row_of_slot: &Array<u32>,
    grad_k: &mut Array<f32>,
    grad_v: &mut Array<f32>,
    window: usize,
    softmax_scale: f32,
    #[comptime] heads: HeadConfig,
) {
    let kv_head = CUBE_POS % comptime!(heads.num_kv_heads);
    let page = CUBE_POS / comptime!(heads.num_kv_heads);
    if page + 1 >= reader_offsets.len() {
        terminate!();
    }
    let num_groups = comptime!(heads.num_kv_groups());
    let head_dim = comptime!(heads.head_dim);
    let slot = UNIT_POS_X as usize;

    // Both are `[PAGE_SIZE queries, PAGE_SIZE slots]`.
    let mut weights = SharedMemory::<f32>::new(NUM_UNITS);
    let mut grad_scores = SharedMemory::<f32>::new(NUM_UNITS);
    let mut key_sums = zero_components(heads);
    let mut value_sums = zero_components(heads);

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
                    let score = dot_with_slot(queries, head, keys_by_component, page, slot, kv_head, heads);
                    let grad_weight = dot_with_slot(grad_output, head, values_by_component, page, slot, kv_head, heads);
                    weight = f32::exp(score * softmax_scale - log_sum_exp[head]);
                    grad_score = weight * (grad_weight - delta[head]);
                }
            }
            weights[UNIT_POS as usize] = weight;
            grad_scores[UNIT_POS as usize] = grad_score;
            sync_cube();
            for other in 0..min(end_query - first_query, PAGE_SIZE) {
                let head_start = head_index(first_query + other, kv_head, heads) * head_dim;
                let pair = other * PAGE_SIZE + UNIT_POS_Y as usize;
                add_components(&mut key_sums, grad_scores[pair], queries, head_start, heads);
                add_components(&mut value_sums, weights[pair], grad_output, head_start, heads);
            }
            sync_cube();
        }
    }

    let row = row_of_slot[page * PAGE_SIZE + UNIT_POS_Y as usize];
    if row != NO_ROW {
        let head_start = (row as usize * comptime!(heads.num_kv_heads) + kv_head) * head_dim;
        store_components(&key_sums, softmax_scale, grad_k, head_start, heads);
        store_components(&value_sums, 1.0f32, grad_v, head_start, heads);
    }
}
