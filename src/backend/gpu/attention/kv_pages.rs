//! One layer's KV cache, and the kernel that writes to it.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::plan::AttentionPlan;
use crate::backend::gpu::launch::{at, dims, elementwise_grid, empty, flat, linear_cube, strided};
use crate::backend::gpu::rope::{Rotation, rotated};
use crate::backend::{PAGE_SIZE, Qkv};

/// Keys and values in pages. A slot that has not been written holds anything, and is never read.
pub struct KvPages<R: CubeRuntime> {
    /// `[num_pages, width, PAGE_SIZE]`, so that the units that take the keys of a page read neighbouring words.
    pub(super) keys: CubeTensor<R>,
    /// `[num_pages, PAGE_SIZE, width]`, so that the units that take the components of a value do the same.
    pub(super) values: CubeTensor<R>,
}

impl<R: CubeRuntime> KvPages<R> {
    /// Returns `pages`, allocated or grown so as to take the batch of `plan`. `k` gives the width and the device.
    pub(super) fn reserve<'a>(pages: &'a mut Option<Self>, plan: &AttentionPlan<R>, k: &CubeTensor<R>) -> &'a Self {
        let [_, width] = dims(k);
        let allocate = |num_pages: usize| {
            let shape = [num_pages, PAGE_SIZE * width];
            Self { keys: empty(k, shape), values: empty(k, shape) }
        };
        let pages = pages.get_or_insert_with(|| allocate(plan.num_pages()));
        let [capacity, _] = dims(&pages.keys);
        if capacity < plan.num_pages() {
            // Growing by a quarter keeps the copies linear in the final size, and wastes little of a large cache.
            let grown = allocate(plan.num_pages() + plan.num_pages() / 4);
            for (old, new) in [(&pages.keys, &grown.keys), (&pages.values, &grown.values)] {
                copy_kernel::launch(&old.client, elementwise_grid(old), linear_cube(), flat(old), flat(new));
            }
            *pages = grown;
        }
        pages
    }

    /// Writes a batch's keys and values to their slots, and returns its queries as a contiguous tensor. With a
    /// `rotation`, the same launch applies RoPE to the queries and the keys.
    pub(super) fn write(
        &self,
        qkv: &Qkv<CubeTensor<R>>,
        rotation: Option<&Rotation<R>>,
        plan: &AttentionPlan<R>,
    ) -> CubeTensor<R> {
        let Qkv { q, k, v } = qkv;
        let queries = empty(q, dims(q));
        write_pages_kernel::launch(
            &q.client,
            elementwise_grid(q),
            linear_cube(),
            strided(q),
            strided(k),
            strided(v),
            // Without a rotation, these two bindings are not read.
            strided(rotation.map_or(q, |rotation| &rotation.cos)),
            strided(rotation.map_or(q, |rotation| &rotation.sin)),
            flat(&plan.slots),
            flat(&queries),
            flat(&self.keys),
            flat(&self.values),
            plan.heads.head_dim,
            rotation.is_some(),
        );
        queries
    }
}

/// Returns where a component of a slot lies in [`KvPages::keys`].
#[cube]
pub fn key_offset(page: usize, slot_in_page: usize, column: usize, #[comptime] width: usize) -> usize {
    (page * width + column) * PAGE_SIZE + slot_in_page
}

/// Returns where a component of a slot lies in [`KvPages::values`].
#[cube]
pub fn value_offset(page: usize, slot_in_page: usize, column: usize, #[comptime] width: usize) -> usize {
    (page * PAGE_SIZE + slot_in_page) * width + column
}

/// There is a unit for each element of `q`, which is at least as wide as `k` and `v`.
#[cube(launch)]
pub fn write_pages_kernel(
    q: &Tensor<f32>,
    k: &Tensor<f32>,
    v: &Tensor<f32>,
    cos: &Tensor<f32>,
    sin: &Tensor<f32>,
    slots: &Array<u32>,
    queries: &mut Array<f32>,
    keys: &mut Array<f32>,
    values: &mut Array<f32>,
    head_dim: usize,
    #[comptime] with_rope: bool,
) {
    let index = ABSOLUTE_POS;
    if index >= queries.len() {
        terminate!();
    }
    let row = index / q.shape(1);
    let column = index % q.shape(1);
    queries[index] = if with_rope { rotated(q, cos, sin, row, column, head_dim) } else { at(q, row, column) };

    let width = k.shape(1);
    if column < width {
        let slot = slots[row] as usize;
        let key = if with_rope { rotated(k, cos, sin, row, column, head_dim) } else { at(k, row, column) };
        // These are `key_offset` and `value_offset`, for a width that is known only at run time.
        keys[(slot / PAGE_SIZE * width + column) * PAGE_SIZE + slot % PAGE_SIZE] = key;
        values[slot * width + column] = at(v, row, column);
    }
}

#[cube(launch)]
pub fn copy_kernel(source: &Array<f32>, destination: &mut Array<f32>) {
    let index = ABSOLUTE_POS;
    if index < source.len() {
        destination[index] = source[index];
    }
}
