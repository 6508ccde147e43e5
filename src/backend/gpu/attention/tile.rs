//! What the forward and the backward kernels both do with a tile of queries and a page of keys.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::head_layout::HeadLayout;
use super::plan::{span_column, tile_column};
use crate::backend::gpu::launch::view;
use crate::backend::gpu::matrix::{Matrix, Pair, load_pair, set_pair};
use crate::backend::transformer_ops::TANH_SATURATION;
use crate::backend::{HeadConfig, PAGE_SIZE};

/// Returns a cube with a unit for each pair of a query and a key.
pub fn tile_cube() -> CubeDim {
    CubeDim::new_2d(PAGE_SIZE as u32, PAGE_SIZE as u32)
}

/// Returns the sliding window as the kernels take it.
pub fn window_len(sliding_window: Option<usize>) -> usize {
    const UNLIMITED: usize = 1 << 30;
    sliding_window.unwrap_or(UNLIMITED).min(UNLIMITED)
}

/// Returns how many of a head's pairs one unit owns. Unit `lane` owns `lane`, `lane + PAGE_SIZE`, and so on.
pub fn pairs_per_unit(layout: HeadLayout) -> usize {
    layout.pairs_per_head().div_ceil(PAGE_SIZE)
}

/// Views `[num_tokens, heads * head_dim]`, which must be contiguous, as `[num_tokens * heads, head_dim]`.
pub fn split_heads<R: CubeRuntime>(x: &CubeTensor<R>, head_dim: usize) -> CubeTensor<R> {
    view(x.handle.clone(), [x.meta.num_elements() / head_dim, head_dim], head_dim, x.dtype, &x.device)
}

/// Returns a query's index in a `[num_tokens, num_heads]` array.
#[cube]
pub fn head_index(query: usize, kv_head: usize, #[comptime] heads: HeadConfig) -> usize {
    let num_groups = comptime!(heads.num_kv_groups());
    query / num_groups * comptime!(heads.num_heads) + kv_head * num_groups + query % num_groups
}

#[cube]
pub fn is_visible(query_position: usize, key_position: usize, window: usize) -> bool {
    key_position <= query_position && query_position < key_position + window
}

/// Returns `softcap tanh(score / softcap)`, or the score itself if `softcap` is 0.
#[cube]
pub fn cap_score(score: f32, softcap: f32) -> f32 {
    let mut capped = score;
    if softcap > 0.0f32 {
        let limit = f32::new(TANH_SATURATION);
        capped = softcap * f32::tanh(clamp(score / softcap, -limit, limit));
    }
    capped
}

/// Returns the derivative of [`cap_score`], given its result.
#[cube]
pub fn cap_slope(capped: f32, softcap: f32) -> f32 {
    let mut slope = 1.0f32;
    if softcap > 0.0f32 {
        slope -= (capped / softcap) * (capped / softcap);
    }
    slope
}

/// The first `len` slots of a page, which hold the positions from `start`.
#[derive(CubeType)]
pub struct Span {
    pub page: usize,
    pub start: usize,
    pub len: usize,
}

#[cube]
pub fn read_span(spans: &Array<u32>, index: usize) -> Span {
    let entry = index * span_column::COUNT;
    Span {
        page: spans[entry + span_column::PAGE] as usize,
        start: spans[entry + span_column::START] as usize,
        len: spans[entry + span_column::LEN] as usize,
    }
}

/// A unit's query, in a kernel that has a cube for each KV head of each tile, and a `UNIT_POS_Y` for each query.
#[derive(CubeType)]
pub struct OwnQuery {
    /// The last tile of a segment may have fewer queries than units. The spare units repeat its first query.
    pub is_real: bool,
    pub position: usize,
    /// The query's [`head_index`].
    pub head: usize,
    pub kv_head: usize,
    /// The spans from this one up to `end_span` are those that any query of the tile sees.
    pub first_span: usize,
    pub end_span: usize,
}

/// Returns whether this cube has a tile, since a grid may have spare cubes.
#[cube]
pub fn has_tile(tiles: &Array<u32>, #[comptime] heads: HeadConfig) -> bool {
    CUBE_POS / comptime!(heads.num_kv_heads) * tile_column::COUNT < tiles.len()
}

#[cube]
pub fn own_query(
    tiles: &Array<u32>,
    spans: &Array<u32>,
    positions: &Array<u32>,
    window: usize,
    #[comptime] heads: HeadConfig,
) -> OwnQuery {
    let num_groups = comptime!(heads.num_kv_groups());
    let kv_head = CUBE_POS % comptime!(heads.num_kv_heads);
    let entry = CUBE_POS / comptime!(heads.num_kv_heads) * tile_column::COUNT;
    let first_query = tiles[entry + tile_column::FIRST_QUERY] as usize;
    let end_query = tiles[entry + tile_column::END_QUERY] as usize;
    let is_real = first_query + (UNIT_POS_Y as usize) < end_query;
    let query = select(is_real, first_query + UNIT_POS_Y as usize, first_query);

    // This skips the spans that even the tile's first query has left behind its window.
    let first_position = positions[first_query / num_groups] as usize;
    let mut first_span = tiles[entry + tile_column::FIRST_SPAN] as usize;
    loop {
        let span = read_span(spans, first_span);
        let last_key_position = span.start + span.len - 1;
        if first_position < last_key_position + window {
            break;
        }
        first_span += 1;
    }
    OwnQuery {
        is_real,
        position: positions[query / num_groups] as usize,
        head: head_index(query, kv_head, heads),
        kv_head,
        first_span,
        end_span: tiles[entry + tile_column::END_SPAN] as usize,
    }
}

/// Returns the dot product of one of `heads` with the head that begins at pair `key_start` of `pages`, which is laid out
/// as [`KvPages::keys`](super::KvPages) is.
#[cube]
pub fn dot_with_slot(
    heads: &Array<u32>,
    head_index: usize,
    pages: &Array<u32>,
    key_start: usize,
    #[comptime] layout: HeadLayout,
) -> f32 {
    let num_pairs = comptime!(layout.pairs_per_head());
    let dtype = comptime!(layout.dtype);
    let head_start = head_index * num_pairs;
    let mut dot = 0.0f32;
    #[unroll]
    for pair in 0..num_pairs {
        let left = load_pair(heads, head_start + pair, dtype);
        let right = load_pair(pages, key_start + comptime!(pair * PAGE_SIZE), dtype);
        dot += left.first * right.first + left.second * right.second;
    }
    dot
}

/// Returns zeros for the components that a unit owns.
#[cube]
pub fn zero_components(#[comptime] layout: HeadLayout) -> Array<f32> {
    let num_components = comptime!(2 * pairs_per_unit(layout));
    let mut sums = Array::<f32>::new(num_components);
    #[unroll]
    for index in 0..num_components {
        sums[index] = 0.0f32;
    }
    sums
}

/// Adds `factor` times this unit's components of the head that begins at pair `start` of `source` to `sums`.
#[cube]
pub fn add_components(
    sums: &mut Array<f32>,
    factor: f32,
    source: &Array<u32>,
    start: usize,
    #[comptime] layout: HeadLayout,
) {
    #[unroll]
    for index in 0..comptime!(pairs_per_unit(layout)) {
        let pair = UNIT_POS_X as usize + index * PAGE_SIZE;
        if pair < comptime!(layout.pairs_per_head()) {
            let values = load_pair(source, start + pair, comptime!(layout.dtype));
            sums[comptime!(2 * index)] += factor * values.first;
            sums[comptime!(2 * index + 1)] += factor * values.second;
        }
    }
}

/// Writes `factor` times this unit's `sums` to one row of `output`, which is a result of [`split_heads`].
#[cube]
pub fn store_components(
    sums: &Array<f32>,
    factor: f32,
    output: &mut Matrix,
    head_index: usize,
    #[comptime] layout: HeadLayout,
) {
    #[unroll]
    for index in 0..comptime!(pairs_per_unit(layout)) {
        let pair = UNIT_POS_X as usize + index * PAGE_SIZE;
        if pair < comptime!(layout.pairs_per_head()) {
            let first = factor * sums[comptime!(2 * index)];
            let second = factor * sums[comptime!(2 * index + 1)];
            set_pair(output, head_index, 2 * pair, Pair { first, second });
        }
    }
}
