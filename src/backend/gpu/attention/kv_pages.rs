//! One layer's KV cache, and the kernel that writes to it.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::head_layout::HeadLayout;
use super::plan::AttentionPlan;
use crate::backend::gpu::elementwise::copy_buffer;
use crate::backend::gpu::launch::{dims, empty_of, flat, linear_cube, pairwise_grid, words};
use crate::backend::gpu::matrix::{Matrix, Pair, at, matrix, own_pair, store_pair};
use crate::backend::gpu::rope::{Rotation, rotated};
use crate::backend::{GPU_KV_CACHE_GROWTH, PAGE_SIZE, Qkv};

/// Keys and values in pages. A slot that has not been written holds anything, and is never read.
pub struct KvPages<R: CubeRuntime> {
    /// `[num_pages, num_kv_heads, pairs_per_head, PAGE_SIZE]` pairs, so that the units that take the keys of a page read
    /// neighbouring words.
    pub(super) keys: CubeTensor<R>,
    /// `[num_pages, PAGE_SIZE, num_kv_heads, pairs_per_head]` pairs, so that the units that take the components of a
    /// value do the same.
    pub(super) values: CubeTensor<R>,
}

impl<R: CubeRuntime> KvPages<R> {
    /// Returns `pages`, allocated or grown so as to take the batch of `plan`.
    pub(super) fn reserve<'a>(pages: &'a mut Option<Self>, plan: &AttentionPlan<R>) -> &'a Self {
        let layout = plan.head_layout;
        let page_len = PAGE_SIZE * layout.heads.num_kv_heads * 2 * layout.pairs_per_head();
        let allocate = |num_pages: usize| {
            let buffer = || empty_of(&plan.slots, [num_pages, page_len], layout.dtype);
            Self { keys: buffer(), values: buffer() }
        };
        let pages = pages.get_or_insert_with(|| allocate(plan.num_pages()));
        let [capacity, _] = dims(&pages.keys);
        if capacity < plan.num_pages() {
            let grown = allocate((plan.num_pages() as f64 * GPU_KV_CACHE_GROWTH) as usize);
            copy_buffer(&pages.keys, &grown.keys);
            copy_buffer(&pages.values, &grown.values);
            *pages = grown;
        }
        pages
    }

    /// Writes a batch's keys and values to their slots, and returns its queries as [`HeadLayout::empty_heads`] lays them
    /// out. With a `rotation`, the same launch applies RoPE to the queries and the keys.
    pub(super) fn write(
        &self,
        qkv: &Qkv<CubeTensor<R>>,
        rotation: Option<&Rotation<R>>,
        plan: &AttentionPlan<R>,
    ) -> CubeTensor<R> {
        let Qkv { q, k, v } = qkv;
        let [num_tokens, _] = dims(q);
        let queries = plan.head_layout.empty_heads(q, num_tokens);
        write_pages_kernel::launch(
            &q.client,
            pairwise_grid(&queries),
            linear_cube(),
            matrix(q),
            matrix(k),
            matrix(v),
            // Without a rotation, these two bindings are not read.
            matrix(rotation.map_or(q, |rotation| &rotation.cos)),
            matrix(rotation.map_or(q, |rotation| &rotation.sin)),
            flat(&plan.slots),
            words(&queries),
            words(&self.keys),
            words(&self.values),
            plan.head_layout,
            rotation.is_some(),
        );
        queries
    }
}

/// Returns the index in [`KvPages::keys`] of the first pair of a head. The others follow [`PAGE_SIZE`] apart.
#[cube]
pub fn key_start(page: usize, slot_in_page: usize, kv_head: usize, #[comptime] layout: HeadLayout) -> usize {
    let head = page * comptime!(layout.heads.num_kv_heads) + kv_head;
    head * comptime!(layout.pairs_per_head() * PAGE_SIZE) + slot_in_page
}

/// Returns the index in [`KvPages::values`] of the first pair of a head. The others follow it.
#[cube]
pub fn value_start(page: usize, slot_in_page: usize, kv_head: usize, #[comptime] layout: HeadLayout) -> usize {
    let slot = page * PAGE_SIZE + slot_in_page;
    (slot * comptime!(layout.heads.num_kv_heads) + kv_head) * comptime!(layout.pairs_per_head())
}

/// Where a pair lies in the `[num_tokens, heads * head_dim]` inputs.
#[derive(CubeType, Clone, Copy)]
struct HeadPair {
    token: usize,
    head: usize,
    component: usize,
}

#[cube]
fn read_pair(
    x: &Matrix,
    cos: &Matrix,
    sin: &Matrix,
    own: HeadPair,
    #[comptime] head_dim: usize,
    #[comptime] with_rope: bool,
) -> Pair {
    let mut values = Array::<f32>::new(2usize);
    #[unroll]
    for offset in 0..2usize {
        let column = own.head * head_dim + own.component + offset;
        values[offset] = 0.0f32;
        if own.component + offset < head_dim {
            if with_rope {
                values[offset] = rotated(x, cos, sin, own.token, column, head_dim);
            } else {
                values[offset] = at(x, own.token, column);
            }
        }
    }
    Pair { first: values[0], second: values[1] }
}

/// There is a unit for each pair of the queries, which have at least as many heads as the keys and the values.
#[cube(launch)]
fn write_pages_kernel(
    q: &Matrix,
    k: &Matrix,
    v: &Matrix,
    cos: &Matrix,
    sin: &Matrix,
    slots: &Array<u32>,
    queries: &mut Array<u32>,
    keys: &mut Array<u32>,
    values: &mut Array<u32>,
    #[comptime] layout: HeadLayout,
    #[comptime] with_rope: bool,
) {
    let head_dim = comptime!(layout.heads.head_dim);
    let num_heads = comptime!(layout.heads.num_heads);
    let dtype = comptime!(layout.dtype);
    let position = own_pair(head_dim);
    let own = HeadPair { token: position.row / num_heads, head: position.row % num_heads, component: position.column };
    if own.token >= slots.len() {
        terminate!();
    }
    store_pair(queries, ABSOLUTE_POS, read_pair(q, cos, sin, own, head_dim, with_rope), dtype);

    if own.head < comptime!(layout.heads.num_kv_heads) {
        let slot = slots[own.token] as usize;
        let pair = own.component / 2;
        let key_index = key_start(slot / PAGE_SIZE, slot % PAGE_SIZE, own.head, layout) + pair * PAGE_SIZE;
        let value_index = value_start(slot / PAGE_SIZE, slot % PAGE_SIZE, own.head, layout) + pair;
        store_pair(keys, key_index, read_pair(k, cos, sin, own, head_dim, with_rope), dtype);
        store_pair(values, value_index, read_pair(v, cos, sin, own, head_dim, false), dtype);
    }
}
