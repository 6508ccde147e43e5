//! Sixteen f32 lanes on each instruction set.
//!
//! A value of one of these types proves that the processor has its instructions: only `detect` makes one. That
//! proof is the reason for every `unsafe` block here, and it lets the kernels themselves be safe code.

use bytemuck::{Pod, Zeroable, cast};

pub const LANES: usize = 16;

/// One vector in memory, on a cache line of its own. A lane holds an f32 or the bits of two bf16.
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

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        cast(vector)
    }
}

/// Hints that `line` will be read soon. Any address will do.
#[inline(always)]
pub fn prefetch(line: *const Line) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: every x86-64 processor has the instruction, and it never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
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
}

/// Defines a proof type whose vector is `$count` registers, from what each operation does to one register.
macro_rules! instruction_set {
    (
        $name:ident: [$register:ty; $count:literal], detected by $detected:ident($($feature:tt),+);
        $(const $constant:ident: $type:ty = $value:expr;)*
        splat: $splat:expr, mul_add: $mul_add:expr, first: $first:expr, second: $second:expr,
        $(dot_pairs: $dot_pairs:expr,)?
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
    }

    instruction_set! {
        Avx512: [__m512; 1], detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl");
        const ROWS: usize = 12;
        const WIDE: bool = true;
        splat: _mm512_set1_ps, mul_add: _mm512_fmadd_ps, first: first_512, second: second_512,
    }

    instruction_set! {
        Avx512Bf16: [__m512; 1],
        detected by is_x86_feature_detected("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16");
        const ROWS: usize = 12;
        const WIDE: bool = true;
        const NATIVE_BF16: bool = true;
        splat: _mm512_set1_ps, mul_add: _mm512_fmadd_ps, first: first_512, second: second_512,
        dot_pairs: dot_pairs_512,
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
        splat: vdupq_n_f32, mul_add: mul_add, first: first, second: second,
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
