//! The description of one matrix product.

use bytemuck::cast;

use crate::backend::cpu::buffer::zero_padded;
use crate::backend::cpu::packed_weight::{PackedWeight, TILE};
use crate::backend::cpu::simd::{LANES, Simd};

/// The product `addend + (x ⊙ input_scale) Wᵀ`, or with `W` in place of `Wᵀ` if `transposed`.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub weight: &'a PackedWeight,
    /// Whether the sum runs over the weight's outputs, as it does in the backward pass.
    pub transposed: bool,
    /// A factor for each column of `x`, `[depth]`, or for each of its values, `[rows, depth]`.
    pub input_scale: Option<&'a [f32]>,
    /// `[rows, width]`.
    pub addend: Option<&'a [f32]>,
}

/// One row of `x ⊙ input_scale`.
pub(super) struct InputRow<'a> {
    values: &'a [f32],
    scale: Option<&'a [f32]>,
}

impl<'a> Gemm<'a> {
    /// Returns the length of each sum, which is the number of columns of `x`.
    #[inline(always)]
    pub fn depth(&self) -> usize {
        if self.transposed { self.weight.out_features } else { self.weight.in_features }
    }

    /// Returns the number of columns of the output.
    #[inline(always)]
    pub fn width(&self) -> usize {
        if self.transposed { self.weight.in_features } else { self.weight.out_features }
    }

    #[inline(always)]
    pub(super) fn input_row(&self, x: &'a [f32], row: usize) -> InputRow<'a> {
        let depth = self.depth();
        // The remainder makes a single row of scales serve every row of `x`.
        let scale = self.input_scale.map(|scale| &scale[row * depth % scale.len()..][..depth]);
        InputRow { values: &x[row * depth..][..depth], scale }
    }
}

/// The values of one row in one tile.
pub(super) type TileRow<S> = [<S as Simd>::Vector; 2];

impl InputRow<'_> {
    /// Returns the inputs of one tile, with zeros beyond the end of the row.
    #[inline(always)]
    pub fn tile<S: Simd>(&self, simd: S, tile: usize) -> TileRow<S> {
        let values = load_tile(simd, &self.values[tile * TILE..]);
        match self.scale {
            Some(scale) => multiply_tiles(simd, values, load_tile(simd, &scale[tile * TILE..])),
            None => values,
        }
    }
}

/// Loads the first [`TILE`] values, followed by zeros if there are fewer.
#[inline(always)]
pub(super) fn load_tile<S: Simd>(simd: S, values: &[f32]) -> TileRow<S> {
    let [first, second]: [[f32; LANES]; 2] = cast(zero_padded::<TILE>(values));
    [simd.load(&first), simd.load(&second)]
}

#[inline(always)]
pub(super) fn multiply_tiles<S: Simd>(simd: S, a: TileRow<S>, b: TileRow<S>) -> TileRow<S> {
    [simd.mul(a[0], b[0]), simd.mul(a[1], b[1])]
}
