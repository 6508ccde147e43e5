//! The rotation and quantization of activations, for their product with an int8 or int4 weight.

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use super::product::TileRow;
use crate::backend::cpu::packed_weight::TILE;
use crate::backend::cpu::simd::{LANES, Simd};
use crate::backend::quantization::{HADAMARD_NORM, MIN_ABSMAX, ROUND_TO_INTEGER, ZERO_POINT};

/// The number of tiles whose activations share a scale. The products within such a group are summed exactly, in i32.
pub const TILES_PER_GROUP: usize = 4;
const GROUP_LEN: usize = TILES_PER_GROUP * TILE;
/// One *step* of a dot product takes eight consecutive inputs, in two words.
pub const STEPS_PER_TILE: usize = TILE / 8;
/// Rounding adds up to 2 to a sum of four values, which may then be at most 128.
const MAX_SUM_BEFORE_ROUNDING: f32 = 126.0;

/// The activations of one row in [`TILES_PER_GROUP`] tiles. Each stands for its value times `scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedGroup {
    /// `[tile][step][word]`, where each word holds four i8.
    pub words: [[[u32; 2]; STEPS_PER_TILE]; TILES_PER_GROUP],
    pub scale: f32,
    /// What cancels the zero point of the weights in a dot product: `-ZERO_POINT` times the sum of the values.
    pub zero_point_offset: i32,
}

impl QuantizedGroup {
    /// Quantizes symmetrically. A NaN makes the scale NaN.
    ///
    /// The scale is fitted to sums of four values, as `IntegerSimd::dot_bytes` requires: two neighbours in the first word
    /// of a step, and the same two in its second. That costs about half a bit, and lets AVX2 multiply twice as fast.
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, tiles: &[TileRow<S>; TILES_PER_GROUP]) -> Self {
        let mut twice_largest_sums = [simd.splat(0.0); TILES_PER_GROUP];
        for (out, &tile) in twice_largest_sums.iter_mut().zip(tiles) {
            let steps: [[[f32; 4]; 2]; STEPS_PER_TILE] = cast(tile);
            let first: S::Vector = cast([steps[0][0], steps[1][0], steps[2][0], steps[3][0]]);
            let second: S::Vector = cast([steps[0][1], steps[1][1], steps[2][1], steps[3][1]]);
            let sums = add_neighbours(simd, simd.add(first, second));
            let magnitudes = add_neighbours(simd, simd.add(abs(simd, first), abs(simd, second)));
            // `Σ |x| + |Σ x|` is twice the sum of the positive values or that of the negative ones, whichever is larger.
            *out = simd.add(magnitudes, abs(simd, sums));
        }
        // They are compared by their bits, as integers, because that vectorises and keeps a NaN.
        let mut largest_bits = MIN_ABSMAX.to_bits();
        for &bits in cast_slice::<_, u32>(&twice_largest_sums) {
            largest_bits = largest_bits.max(bits);
        }
        let scale = f32::from_bits(largest_bits) * (0.5 / MAX_SUM_BEFORE_ROUNDING);

        let inverse_scale = scale.recip();
        let values: &[f32] = cast_slice(tiles);
        let mut bytes = [0i8; GROUP_LEN];
        let mut sum = 0i32;
        for (byte, value) in bytes.iter_mut().zip(values) {
            let rounded = (value * inverse_scale + ROUND_TO_INTEGER).to_bits().wrapping_sub(ROUND_TO_INTEGER.to_bits());
            *byte = rounded as i8;
            sum = sum.wrapping_add(rounded as i32);
        }
        Self { words: cast(bytes), scale, zero_point_offset: sum.wrapping_mul(-i32::from(ZERO_POINT)) }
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

#[inline(always)]
fn abs<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
    let mut lanes = simd.store(vector);
    for lane in &mut lanes {
        *lane = lane.abs();
    }
    simd.load(&lanes)
}

/// Returns the sum of lanes `2 i` and `2 i + 1` in both of them.
#[inline(always)]
fn add_neighbours<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
    butterfly::<S, 1>(simd, vector, [1.0; LANES])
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
