//! The bridge between Burn's tensors and the slices that the kernels read and write.

use burn::tensor::Tensor;
use burn_flex::{Flex, FlexDevice, FlexTensor};

use super::buffer::par_init;
use super::isa::{Isa, with_simd};
use super::simd::Simd;
use crate::backend::from_host;

/// The number of values that make a task of row-wise work worth its start.
pub const VALUES_PER_TASK: usize = 8192;

/// A `[rows, width]` f32 tensor in row-major order. Making one copies the values only if they were in another order.
pub struct Contiguous {
    tensor: FlexTensor,
    pub rows: usize,
    pub width: usize,
}

impl Contiguous {
    pub fn new(x: Tensor<Flex, 2>) -> Self {
        let [rows, width] = x.dims();
        Self { tensor: x.into_primitive().tensor().to_contiguous(), rows, width }
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        self.tensor.as_slice().expect("activations are f32 and were made contiguous")
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }
}

/// Wraps row-major `values` in a tensor with `width` columns, without a copy.
pub fn to_tensor(values: Vec<f32>, width: usize) -> Tensor<Flex, 2> {
    from_host(values, width, &FlexDevice)
}

/// Builds a `[rows, width]` tensor in parallel. `fill(row, out)` writes each row, which it receives zeroed.
///
/// `fill` must be `#[inline(always)]` to be compiled for the current instruction set.
pub fn from_row_fn(rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Tensor<Flex, 2> {
    let rows_per_task = VALUES_PER_TASK.div_ceil(width);
    let values = par_init(rows * width, rows_per_task * width, |task, out| {
        with_simd!(Isa::current(), |simd| simd.enable(
            #[inline(always)]
            || {
                for (row, out) in (task * rows_per_task..).zip(out.chunks_mut(width)) {
                    fill(row, out);
                }
            }
        ));
    });
    to_tensor(values, width)
}

/// Builds a tensor in the shape of the [`Contiguous`] `$like` with [`from_row_fn`], and has the closure inlined.
macro_rules! map_rows {
    ($like:ident, $fill:expr) => {
        from_row_fn(
            $like.rows,
            $like.width,
            #[inline(always)]
            $fill,
        )
    };
}
pub(super) use map_rows;
