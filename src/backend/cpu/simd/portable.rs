//! The fallback for any processor.

use bytemuck::cast;

use super::integer::{IntegerSimd, Vector};
use super::vector::{HIGH_BF16_MASK, LANES, Simd};

/// Plain Rust without intrinsics, which the compiler vectorises as far as the compilation target allows.
#[derive(Debug, Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];
    const GEMM_ROWS: usize = 2;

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
    fn low_bf16(self, mut pairs: Self::Vector) -> Self::Vector {
        for pair in &mut pairs {
            *pair = f32::from_bits(pair.to_bits() << 16);
        }
        pairs
    }

    #[inline(always)]
    fn high_bf16(self, mut pairs: Self::Vector) -> Self::Vector {
        for pair in &mut pairs {
            *pair = f32::from_bits(pair.to_bits() & HIGH_BF16_MASK);
        }
        pairs
    }

    #[inline(always)]
    fn i32_to_f32(self, mut integers: Self::Vector) -> Self::Vector {
        for lane in &mut integers {
            *lane = lane.to_bits() as i32 as f32;
        }
        integers
    }
}

impl IntegerSimd for Portable {
    type Base = Self;
    const GEMM_ROWS: usize = 2;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn base(self) -> Self {
        self
    }

    #[inline(always)]
    fn dot_bytes(self, weights: [Vector<Self>; 2], x: [Vector<Self>; 2], sum: Vector<Self>) -> Vector<Self> {
        let mut sum: [i32; LANES] = cast(sum);
        for (weights, x) in weights.into_iter().zip(x) {
            let weights: [[u8; 4]; LANES] = cast(weights);
            let x: [[i8; 4]; LANES] = cast(x);
            for lane in 0..LANES {
                sum[lane] += (0..4).map(|byte| i32::from(weights[lane][byte]) * i32::from(x[lane][byte])).sum::<i32>();
            }
        }
        cast(sum)
    }
}
