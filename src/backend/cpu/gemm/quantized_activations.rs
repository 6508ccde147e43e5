//! The rotation and quantization of activations, for their product with an int8 or int4 weight.

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use super::product::TileRow;
use crate::backend::cpu::packed_weight::TILE;
use crate::backend::cpu::simd::{LANES, Simd};
use crate::backend::quantization::{HADAMARD_NORM, MIN_ABSMAX, ROUND_TO_INTEGER, ZERO_POINT};

/// The number of tiles whose activations share a scale. The products within such a group are summed exactly, in i32.
pub const TILES_PER_GROUP: usize = 4;
const GROUP_LEN: usize = TILES_PER_GROUP * TILE;
pub const QUADS_PER_GROUP: usize = GROUP_LEN / 4;

/// The activations of one row in [`TILES_PER_GROUP`] tiles. Each stands for its value times `scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedGroup {
    /// Each word holds four i8.
    pub quads: [u32; QUADS_PER_GROUP],
    pub scale: f32,
    /// What cancels the zero point of the weights in a dot product: `-ZERO_POINT` times the sum of the values.
    pub zero_point_offset: i32,
}

impl QuantizedGroup {
    /// Quantizes symmetrically. A NaN makes the scale NaN.
    ///
    /// The scale is fitted to the sums of neighbouring pairs as well as to the values, as `IntegerSimd::dot_bytes`
    /// requires. That costs a fraction of a bit, and spares AVX2 an instruction for the signs in every product.
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, tiles: &[TileRow<S>; TILES_PER_GROUP]) -> Self {
        let values: &[f32] = cast_slice(tiles);
        // Magnitudes are compared by their bits, as integers, because that vectorises.
        let magnitude = |value: f32| value.abs().to_bits() as i32;
        let mut pair_sums = [[0.0; LANES]; GROUP_LEN / LANES];
        for (sums, vector) in pair_sums.iter_mut().zip(values.as_chunks().0) {
            *sums = simd.store(butterfly::<S, 1>(simd, simd.load(vector), [1.0; LANES]));
        }
        let mut absmax_bits = magnitude(MIN_ABSMAX);
        for (&value, &pair_sum) in values.iter().zip(pair_sums.as_flattened()) {
            absmax_bits = absmax_bits.max(magnitude(value).max(magnitude(pair_sum)));
        }
        let absmax = f32::from_bits(absmax_bits as u32);

        let inverse_scale = 127.0 / absmax;
        let mut bytes = [0i8; GROUP_LEN];
        let mut sum = 0i32;
        for (byte, value) in bytes.iter_mut().zip(values) {
            let rounded = (value * inverse_scale + ROUND_TO_INTEGER).to_bits().wrapping_sub(ROUND_TO_INTEGER.to_bits());
            *byte = rounded as i8;
            sum = sum.wrapping_add(rounded as i32);
        }
        Self { quads: cast(bytes), scale: absmax / 127.0, zero_point_offset: sum.wrapping_mul(-i32::from(ZERO_POINT)) }
    }
}

/// Rotates one group as `quantization::rotate_row` does, with the same bits.
#[inline(always)]
pub fn rotate_tile<S: Simd>(simd: S, mut halves: TileRow<S>) -> TileRow<S> {
    for half in &mut halves {
        *half = simd.mul(*half, simd.splat(HADAMARD_NORM));
        *half = butterfly::<S, 1>(simd, *half, const { signs(1) });
        *half = butterfly::<S, 2>(simd, *half, const { signs(2) });
        *half = butterfly::<S, 4>(simd, *half, const { signs(4) });
        *half = butterfly::<S, 8>(simd, *half, const { signs(8) });
    }
    let [first, second] = halves;
    [simd.add(first, second), simd.mul_add(second, simd.splat(-1.0), first)]
}

/// Returns `vector[lane ^ STRIDE] + signs[lane] * vector[lane]` in each lane.
#[inline(always)]
fn butterfly<S: Simd, const STRIDE: usize>(simd: S, vector: S::Vector, signs: [f32; LANES]) -> S::Vector {
    let lanes = simd.store(vector);
    let mut swapped = lanes;
    for lane in 0..LANES {
        swapped[lane] = lanes[lane ^ STRIDE];
    }
    simd.mul_add(vector, simd.load(&signs), simd.load(&swapped))
}

/// Returns the signs of one stage of the Walsh-Hadamard transform.
const fn signs(stride: usize) -> [f32; LANES] {
    let mut signs = [1.0; LANES];
    let mut lane = 0;
    while lane < LANES {
        if lane & stride != 0 {
            signs[lane] = -1.0;
        }
        lane += 1;
    }
    signs
}
