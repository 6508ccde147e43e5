//! NEON, on 64-bit Arm.

use std::arch::aarch64::*;
use std::arch::asm;

use super::impl_simd::{impl_integer_simd, impl_simd};
use super::integer::{IntegerSimd, Vector};
use super::vector::{HIGH_BF16_MASK, Simd};

impl_simd! {
    /// NEON: thirty-two registers of 128 bits.
    Neon: [float32x4_t; 4], detected by is_aarch64_feature_detected("neon");
    const GEMM_ROWS: usize = 4;
    splat: vdupq_n_f32,
    mul_add: mul_add,
    low_bf16: low_bf16,
    high_bf16: high_bf16,
    i32_to_f32: i32_to_f32,
}

impl_integer_simd! {
    /// NEON's widening multiplication of bytes.
    NeonMull extends Neon, detected by is_aarch64_feature_detected("neon");
    const GEMM_ROWS: usize = 4;
    const SIGNED_WEIGHTS: bool = true;
    dot_bytes: dot_bytes_mull,
}

impl_integer_simd! {
    /// NEON with `sdot`, the dot product of four bytes.
    NeonSdot extends Neon, detected by is_aarch64_feature_detected("neon", "dotprod");
    const GEMM_ROWS: usize = 6;
    const SIGNED_WEIGHTS: bool = true;
    dot_bytes: dot_bytes_sdot,
}

#[inline]
#[target_feature(enable = "neon")]
fn mul_add(a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
    vfmaq_f32(sum, a, b)
}

#[inline]
#[target_feature(enable = "neon")]
fn low_bf16(pairs: float32x4_t) -> float32x4_t {
    vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(pairs)))
}

#[inline]
#[target_feature(enable = "neon")]
fn high_bf16(pairs: float32x4_t) -> float32x4_t {
    vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(pairs), vdupq_n_u32(HIGH_BF16_MASK)))
}

#[inline]
#[target_feature(enable = "neon")]
fn signed_weights(weights: float32x4_t) -> int8x16_t {
    // Flipping the top bit subtracts 128.
    veorq_s8(vreinterpretq_s8_f32(weights), vdupq_n_s8(i8::MIN))
}

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn dot_bytes_sdot(weights: [float32x4_t; 2], x: [float32x4_t; 2], mut sum: float32x4_t) -> float32x4_t {
    for (weights, x) in weights.into_iter().zip(x) {
        // SAFETY: the instruction touches only these registers. Its intrinsic, `vdotq_s32`, is not stable.
        unsafe {
            asm!(
                "sdot {sum:v}.4s, {weights:v}.16b, {x:v}.16b",
                sum = inout(vreg) sum,
                weights = in(vreg) signed_weights(weights),
                x = in(vreg) x,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
    sum
}

#[inline]
#[target_feature(enable = "neon")]
fn dot_bytes_mull(weights: [float32x4_t; 2], x: [float32x4_t; 2], sum: float32x4_t) -> float32x4_t {
    let first_weights = signed_weights(weights[0]);
    let second_weights = signed_weights(weights[1]);
    let first_x = vreinterpretq_s8_f32(x[0]);
    let second_x = vreinterpretq_s8_f32(x[1]);
    let low = vmull_s8(vget_low_s8(first_weights), vget_low_s8(first_x));
    let low = vmlal_s8(low, vget_low_s8(second_weights), vget_low_s8(second_x));
    let high = vmlal_high_s8(vmull_high_s8(first_weights, first_x), second_weights, second_x);
    vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sum), vpaddq_s16(low, high)))
}

#[inline]
#[target_feature(enable = "neon")]
fn i32_to_f32(integers: float32x4_t) -> float32x4_t {
    vcvtq_f32_s32(vreinterpretq_s32_f32(integers))
}
