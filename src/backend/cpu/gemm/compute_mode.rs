//! The number formats in which the float microkernel multiplies, and how each of them packs the activations.

use bytemuck::cast_slice_mut;

use crate::backend::WeightDtype;
use crate::backend::cpu::packed_weight::TILE;
use crate::backend::cpu::simd::CacheLine;

/// One of the constants of this module. It is an integer because a const generic parameter cannot be an enum.
pub type ComputeMode = u8;

/// Weights and activations are f32.
pub const F32: ComputeMode = 0;
/// Weights are upcast from bf16, and activations stay f32.
pub const BF16_UPCAST: ComputeMode = 1;
/// Weights are bf16, and activations are rounded to bf16 too, for the processor's own dot product.
pub const BF16_NATIVE: ComputeMode = 2;

/// Returns the dtype of the weights that `mode` reads.
pub const fn weight_dtype(mode: ComputeMode) -> WeightDtype {
    if mode == F32 { WeightDtype::F32 } else { WeightDtype::Bf16 }
}

/// Returns the number of cache lines that [`TILE`] activations of one row take once they are packed.
pub const fn lines_per_row(mode: ComputeMode) -> usize {
    if mode == BF16_NATIVE { 1 } else { 2 }
}

/// Converts [`TILE`] activations of one row to the format of `MODE`, and writes them to [`lines_per_row`] lines.
#[inline(always)]
pub fn pack_activations<const MODE: ComputeMode>(values: [f32; TILE], lines: &mut [CacheLine]) {
    match MODE {
        BF16_NATIVE => {
            // Going through an array of a known length lets the compiler round whole vectors.
            let mut rounded = [0u16; TILE];
            for (out, &value) in rounded.iter_mut().zip(&values) {
                *out = round_to_bf16(value);
            }
            lines[0] = bytemuck::cast(rounded);
        }
        _ => cast_slice_mut(lines).copy_from_slice(&values),
    }
}

/// Returns the bits of the nearest bf16, ties to even. Unlike `half`'s conversion it has no branch, so it vectorises.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16
}
