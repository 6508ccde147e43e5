//! Sixteen f32 lanes on each instruction set.
//!
//! A value of one of these types proves that the processor has its instructions: only `detect` makes one. That
//! proof is the reason for every `unsafe` block here, and it lets the kernels themselves be safe code.

use bytemuck::{Pod, Zeroable, cast};

pub const LANES: usize = 16;

/// One vector in memory, on a cache line of its own. A lane holds an f32, or the bits of two bf16, four bytes or an i32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

impl Line {
    pub const ZERO: Self = Self([0.0; LANES]);
}

const HIGH_HALF: u32 = 0xffff_0000;

pub trait Simd: Copy + Send + Sync {
    type Vector: Pod;

    /// Rows of a matrix product that are accumulated in registers at once.
    const ROWS: usize;
    /// Whether a vector takes only one register, so that several can be accumulated side by side.
    const WIDE: bool = false;
    /// Whether [`Self::dot_pairs`] is one instruction.
    const NATIVE_BF16: bool = false;
    /// Whether [`Self::dot_quads`] adds 128 to each weight, as VNNI needs one side unsigned.
    const UNSIGNED_WEIGHTS: bool = false;

    /// Runs `work`, which must be inlined, with this instruction set enabled.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Vector;

    /// `a * b + sum`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// The first bf16 of each lane, as f32.
    fn first(self, pairs: Self::Vector) -> Self::Vector;

    /// The second bf16 of each lane, as f32.
    fn second(self, pairs: Self::Vector) -> Self::Vector;

    /// `sum` plus the dot product of each lane's two pairs of bf16.
    #[inline(always)]
    fn dot_pairs(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.mul_add(self.first(a), self.first(b), self.mul_add(self.second(a), self.second(b), sum))
    }

    /// The i32 `sum` plus the dot product of each lane's four bytes of `weights` and of `x`. No byte is -128.
    fn dot_quads(self, weights: Self::Vector, x: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// Each lane's i32 as f32.
    fn to_float(self, whole: Self::Vector) -> Self::Vector;

    /// Transposes a square of 4 by 4 values, of which `N` in a row of the square share a word. It fills the first `4 / N`
    /// pieces, each with a word for every row.
    #[inline(always)]
    fn turn<const N: usize>(self, pieces: [[u32; 4]; 4]) -> [[u32; 4]; 4] {
        turn_bytewise::<N>(pieces)
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        cast(vector)
    }
}

#[inline(always)]
fn turn_bytewise<const N: usize>(pieces: [[u32; 4]; 4]) -> [[u32; 4]; 4] {
    let (source, mut out) = (cast::<_, [[[u8; 4]; 4]; 4]>(pieces), [[[0u8; 4]; 4]; 4]);
    let size = 4 / N;
    for row in 0..4 {
        for column in 0..4 {
            out[row / N][column][row % N * size..][..size]
                .copy_from_slice(&source[column / N][row][column % N * size..][..size]);
        }
    }
    cast(out)
}

/// Hints that `line` will be read soon, or next if it `IS_NEAR`. Any address will do.
#[inline(always)]
pub fn prefetch<const IS_NEAR: bool>(line: *const Line) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            // SAFETY: every x86-64 processor has the instruction, and it never faults.
            unsafe {
                if IS_NEAR { _mm_prefetch::<_MM_HINT_T0>(line.cast()) } else { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
            }
        }
        _ => { let _ = line; }
    }
}

/// Plain Rust, vectorised as far as the compilation target allows.
#[derive(Debug, Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];
    const ROWS: usize = 2;
    const UNSIGNED_WEIGHTS: bool = true;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, mut sum: Self::Vector) -> Self::Vector {
        for lane in 0..LANES {
            sum[lane] += a[lane] * b[lane];
        }
        sum
    }

    #[inline(always)]
    fn first(self, mut pairs: Self::Vector) -> Self::Vector {
        pairs.iter_mut().for_each(|pair| *pair = f32::from_bits(pair.to_bits() << 16));
        pairs
    }

    #[inline(always)]
    fn second(self, mut pairs: Self::Vector) -> Self::Vector {
        pairs.iter_mut().for_each(|pair| *pair = f32::from_bits(pair.to_bits() & HIGH_HALF));
        pairs
    }

    #[inline(always)]
    fn dot_quads(self, weights: Self::Vector, x: Self::Vector, sum: Self::Vector) -> Self::Vector {
        let (weights, x, mut sum): ([[u8; 4]; LANES], [[i8; 4]; LANES], [i32; LANES]) =
            (cast(weights), cast(x), cast(sum));
        for lane in 0..LANES {
            sum[lane] +=
                (0..4).map(|byte| i32::from(weights[lane][byte] ^ 0x80) * i32::from(x[lane][byte])).sum::<i32>();
        }
        cast(sum)
    }

    #[inline(always)]
    fn to_float(self, mut whole: Self::Vector) -> Self::Vector {
        whole.iter_mut().for_each(|lane| *lane = lane.to_bits() as i32 as f32);
        whole
    }
}

/// Defines a proof type whose vector is `$count` registers, from what each operation does to one register.
macro_rules! instruction_set {
    (
        $name:ident: [$register:ty; $count:literal], detected by $detected:ident($($feature:tt),+);
        $(const $constant:ident: $type:ty = $value:expr;)*
        splat: $splat:expr, mul_add: $mul_add:expr, first: $first:expr, second: $second:expr,
        dot_quads: $dot_quads:expr, to_float: $to_float:expr, $(turn: $turn:ident,)? $(dot_pairs: $dot_pairs:expr,)?
    ) => {
        #[derive(Debug, Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl Simd for $name {
            type Vector = [$register; $count];
            $(const $constant: $type = $value;)*

            #[inline(always)]
            fn enable<T>(self, work: impl FnOnce() -> T) -> T {
                $(#[target_feature(enable = $feature)])+
                fn enabled<T>(work: impl FnOnce() -> T) -> T {
                    work()
                }
                // SAFETY: `self` proves that the features were detected.
                unsafe { enabled(work) }
            }

            #[inline(always)]
            fn splat(self, value: f32) -> Self::Vector {
                // SAFETY: `self` proves that the features were detected.
                [unsafe { $splat(value) }; $count]
            }

            instruction_set!(@each_register mul_add(sum; a, b), $count, $mul_add);
            instruction_set!(@each_register first(pairs;), $count, $first);
            instruction_set!(@each_register second(pairs;), $count, $second);
            instruction_set!(@each_register dot_quads(sum; weights, x), $count, $dot_quads);
            instruction_set!(@each_register to_float(whole;), $count, $to_float);
            $(
                #[inline(always)]
                fn turn<const N: usize>(self, pieces: [[u32; 4]; 4]) -> [[u32; 4]; 4] {
                    // SAFETY: `self` proves that the features were detected.
                    bytemuck::cast(unsafe { $turn::<N>(bytemuck::cast(pieces)) })
                }
            )?
            $(instruction_set!(@each_register dot_pairs(sum; a, b), $count, $dot_pairs);)?
        }
    };
    (@each_register $method:ident($last:ident; $($other:ident),*), $count:literal, $operation:expr) => {
        #[inline(always)]
        fn $method(self, $($other: Self::Vector,)* mut $last: Self::Vector) -> Self::Vector {
            for register in 0..$count {
                // SAFETY: `self` proves that the features were detected.
                $last[register] = unsafe { $operation($($other[register],)* $last[register]) };
            }
            $last
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512, Avx512Bf16};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{HIGH_HALF, Simd};

    instruction_set! {
        Avx2: [__m256; 2], detected by is_x86_feature_detected("avx2", "fma");
        const ROWS: usize = 6;
        splat: _mm256_set1_ps, mul_add: _mm256_fmadd_ps, first: first_256, second: second_256,
        dot_quads: dot_quads_256, to_float: to_float_256, turn: turn,
    }

    instruction_set! {
        Avx512: [__m512; 1], detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl");
        const ROWS: usize = 12;
        const WIDE: bool = true;
        splat: _mm512_set1_ps, mul_add: _mm512_fmadd_ps, first: first_512, second: second_512,
        dot_quads: dot_quads_512, to_float: to_float_512, turn: turn,
    }

    instruction_set! {
        Avx512Bf16: [__m512; 1],
        detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16", "avx512vnni");
        const ROWS: usize = 12;
        const WIDE: bool = true;
        const NATIVE_BF16: bool = true;
        const UNSIGNED_WEIGHTS: bool = true;
        splat: _mm512_set1_ps, mul_add: _mm512_fmadd_ps, first: first_512, second: second_512,
        dot_quads: dot_quads_vnni, to_float: to_float_512, turn: turn, dot_pairs: dot_pairs_512,
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn first_256(pairs: __m256) -> __m256 {
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs)))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn second_256(pairs: __m256) -> __m256 {
        _mm256_and_ps(pairs, _mm256_set1_ps(f32::from_bits(HIGH_HALF)))
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn first_512(pairs: __m512) -> __m512 {
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(pairs)))
    }

    #[inline]
    #[target_feature(enable = "avx512dq")]
    fn second_512(pairs: __m512) -> __m512 {
        _mm512_and_ps(pairs, _mm512_set1_ps(f32::from_bits(HIGH_HALF)))
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bf16")]
    fn dot_pairs_512(a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: both types are 64 bytes in which every bit pattern is valid.
        let (a, b) = unsafe { (transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) };
        _mm512_dpbf16_ps(sum, a, b)
    }

    /// The instruction takes one side unsigned, so the signs of `x` move to the weights.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn dot_quads_256(weights: __m256, x: __m256, sum: __m256) -> __m256 {
        let (weights, x) = (_mm256_castps_si256(weights), _mm256_castps_si256(x));
        let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(weights, x));
        _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    fn dot_quads_512(weights: __m512, x: __m512, sum: __m512) -> __m512 {
        let (weights, x) = (_mm512_castps_si512(weights), _mm512_castps_si512(x));
        let signed = _mm512_mask_sub_epi8(weights, _mm512_movepi8_mask(x), _mm512_setzero_si512(), weights);
        let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(x), signed);
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn dot_quads_vnni(weights: __m512, x: __m512, sum: __m512) -> __m512 {
        let unsigned = _mm512_xor_si512(_mm512_castps_si512(weights), _mm512_set1_epi8(i8::MIN));
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum), unsigned, _mm512_castps_si512(x)))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn to_float_256(whole: __m256) -> __m256 {
        _mm256_cvtepi32_ps(_mm256_castps_si256(whole))
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn to_float_512(whole: __m512) -> __m512 {
        _mm512_cvtepi32_ps(_mm512_castps_si512(whole))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn turn<const N: usize>([a, b, c, d]: [__m128i; 4]) -> [__m128i; 4] {
        match N {
            1 => {
                let (low, high) = (
                    [_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d)],
                    [_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)],
                );
                [
                    _mm_unpacklo_epi64(low[0], low[1]),
                    _mm_unpackhi_epi64(low[0], low[1]),
                    _mm_unpacklo_epi64(high[0], high[1]),
                    _mm_unpackhi_epi64(high[0], high[1]),
                ]
            }
            2 => {
                let order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
                [
                    _mm_shuffle_epi8(_mm_unpacklo_epi64(a, b), order),
                    _mm_shuffle_epi8(_mm_unpackhi_epi64(a, b), order),
                    c,
                    d,
                ]
            }
            _ => [_mm_shuffle_epi8(a, _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)), b, c, d],
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub use arm::Neon;

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::{HIGH_HALF, Simd};

    instruction_set! {
        Neon: [float32x4_t; 4], detected by is_aarch64_feature_detected("neon");
        const ROWS: usize = 4;
        splat: vdupq_n_f32, mul_add: mul_add, first: first, second: second, dot_quads: dot_quads, to_float: to_float,
    }

    #[inline]
    #[target_feature(enable = "neon")]
    fn dot_quads(weights: float32x4_t, x: float32x4_t, sum: float32x4_t) -> float32x4_t {
        let (weights, x) = (vreinterpretq_s8_f32(weights), vreinterpretq_s8_f32(x));
        let pairs = vpaddq_s16(vmull_s8(vget_low_s8(weights), vget_low_s8(x)), vmull_high_s8(weights, x));
        vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sum), pairs))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    fn to_float(whole: float32x4_t) -> float32x4_t {
        vcvtq_f32_s32(vreinterpretq_s32_f32(whole))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    fn mul_add(a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        vfmaq_f32(sum, a, b)
    }

    #[inline]
    #[target_feature(enable = "neon")]
    fn first(pairs: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(pairs)))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    fn second(pairs: float32x4_t) -> float32x4_t {
        vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(pairs), vdupq_n_u32(HIGH_HALF)))
    }
}
