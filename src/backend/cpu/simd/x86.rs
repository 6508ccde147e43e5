//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::impl_simd::{impl_integer_simd, impl_simd};
use super::integer::{IntegerSimd, Vector};
use super::vector::{HIGH_BF16_MASK, Simd};

impl_simd! {
    /// AVX2 with FMA: sixteen registers of 256 bits.
    Avx2: [__m256; 2], detected by is_x86_feature_detected("avx2", "fma");
    const GEMM_ROWS: usize = 6;
    splat: _mm256_set1_ps,
    mul_add: _mm256_fmadd_ps,
    low_bf16: low_bf16_256,
    high_bf16: high_bf16_256,
    i32_to_f32: i32_to_f32_256,
    transpose_4x4: transpose_4x4,
}

impl_simd! {
    /// AVX-512: thirty-two registers of 512 bits.
    Avx512: [__m512; 1], detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl");
    const GEMM_ROWS: usize = 12;
    const WIDE_REGISTERS: bool = true;
    splat: _mm512_set1_ps,
    mul_add: _mm512_fmadd_ps,
    low_bf16: low_bf16_512,
    high_bf16: high_bf16_512,
    i32_to_f32: i32_to_f32_512,
    transpose_4x4: transpose_4x4,
}

impl_simd! {
    /// AVX-512 with the dot product of bf16.
    Avx512Bf16: [__m512; 1],
    detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16");
    const GEMM_ROWS: usize = 12;
    const WIDE_REGISTERS: bool = true;
    const NATIVE_BF16: bool = true;
    splat: _mm512_set1_ps,
    mul_add: _mm512_fmadd_ps,
    low_bf16: low_bf16_512,
    high_bf16: high_bf16_512,
    i32_to_f32: i32_to_f32_512,
    transpose_4x4: transpose_4x4,
    dot_bf16: dot_bf16_512,
}

impl_integer_simd! {
    /// AVX2's `vpmaddubsw`, whose 16-bit results take more instructions to add up.
    Avx2Madd extends Avx2, detected by is_x86_feature_detected("avx2", "fma");
    const GEMM_ROWS: usize = 4;
    dot_bytes: dot_bytes_madd_256,
}

impl_integer_simd! {
    /// AVX2 with `vpdpbusd`, the dot product of four bytes.
    AvxVnni extends Avx2, detected by is_x86_feature_detected("avx2", "fma", "avxvnni");
    const GEMM_ROWS: usize = 6;
    dot_bytes: dot_bytes_vnni_256,
}

impl_integer_simd! {
    /// AVX-512's `vpmaddubsw`.
    Avx512Madd extends Avx512, detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl");
    const GEMM_ROWS: usize = 8;
    dot_bytes: dot_bytes_madd_512,
}

impl_integer_simd! {
    /// AVX-512 with `vpdpbusd`.
    Avx512Vnni extends Avx512,
    detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");
    const GEMM_ROWS: usize = 12;
    dot_bytes: dot_bytes_vnni_512,
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_bf16_256(pairs: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn high_bf16_256(pairs: __m256) -> __m256 {
    _mm256_and_ps(pairs, _mm256_set1_ps(f32::from_bits(HIGH_BF16_MASK)))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn low_bf16_512(pairs: __m512) -> __m512 {
    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(pairs)))
}

#[inline]
#[target_feature(enable = "avx512dq")]
fn high_bf16_512(pairs: __m512) -> __m512 {
    _mm512_and_ps(pairs, _mm512_set1_ps(f32::from_bits(HIGH_BF16_MASK)))
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn dot_bf16_512(a: __m512, b: __m512, sum: __m512) -> __m512 {
    // SAFETY: both types are 64 bytes in which every bit pattern is valid.
    unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot_bytes_madd_256(weights: [__m256; 2], x: [__m256; 2], sum: __m256) -> __m256 {
    let first = _mm256_maddubs_epi16(cast(weights[0]), cast(x[0]));
    let second = _mm256_maddubs_epi16(cast(weights[1]), cast(x[1]));
    let products = _mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(1));
    cast(_mm256_add_epi32(cast(sum), products))
}

#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn dot_bytes_vnni_256(weights: [__m256; 2], x: [__m256; 2], sum: __m256) -> __m256 {
    let with_first = _mm256_dpbusd_avx_epi32(cast(sum), cast(weights[0]), cast(x[0]));
    cast(_mm256_dpbusd_avx_epi32(with_first, cast(weights[1]), cast(x[1])))
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn dot_bytes_madd_512(weights: [__m512; 2], x: [__m512; 2], sum: __m512) -> __m512 {
    let first = _mm512_maddubs_epi16(cast(weights[0]), cast(x[0]));
    let second = _mm512_maddubs_epi16(cast(weights[1]), cast(x[1]));
    let products = _mm512_madd_epi16(_mm512_add_epi16(first, second), _mm512_set1_epi16(1));
    cast(_mm512_add_epi32(cast(sum), products))
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_bytes_vnni_512(weights: [__m512; 2], x: [__m512; 2], sum: __m512) -> __m512 {
    let with_first = _mm512_dpbusd_epi32(cast(sum), cast(weights[0]), cast(x[0]));
    cast(_mm512_dpbusd_epi32(with_first, cast(weights[1]), cast(x[1])))
}

#[inline]
#[target_feature(enable = "avx2")]
fn i32_to_f32_256(integers: __m256) -> __m256 {
    _mm256_cvtepi32_ps(_mm256_castps_si256(integers))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn i32_to_f32_512(integers: __m512) -> __m512 {
    _mm512_cvtepi32_ps(_mm512_castps_si512(integers))
}

/// Implements [`Simd::transpose_4x4`] for 32-bit (`N = 1`), 16-bit (`N = 2`) and 8-bit (`N = 4`) values.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_4x4<const N: usize>([a, b, c, d]: [__m128i; 4]) -> [__m128i; 4] {
    match N {
        1 => {
            let ab_low = _mm_unpacklo_epi32(a, b);
            let cd_low = _mm_unpacklo_epi32(c, d);
            let ab_high = _mm_unpackhi_epi32(a, b);
            let cd_high = _mm_unpackhi_epi32(c, d);
            [
                _mm_unpacklo_epi64(ab_low, cd_low),
                _mm_unpackhi_epi64(ab_low, cd_low),
                _mm_unpacklo_epi64(ab_high, cd_high),
                _mm_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        2 => {
            let order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
            [_mm_shuffle_epi8(_mm_unpacklo_epi64(a, b), order), _mm_shuffle_epi8(_mm_unpackhi_epi64(a, b), order), c, d]
        }
        _ => {
            let order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            [_mm_shuffle_epi8(a, order), b, c, d]
        }
    }
}
