//! The vector operations that the kernels need of an instruction set.

use bytemuck::{Pod, Zeroable, cast};

/// The number of 32-bit lanes in a vector, on every instruction set.
pub const LANES: usize = 16;

/// Selects the upper bf16 of a 32-bit lane, which is then a valid f32.
pub const HIGH_BF16_MASK: u32 = 0xffff_0000;

/// One vector in memory, aligned to a cache line. A lane holds an f32, or the bits of two bf16, four bytes or an i32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine(pub [f32; LANES]);

impl CacheLine {
    pub const ZERO: Self = Self([0.0; LANES]);
}

/// A token for an instruction set, through which its operations are called.
pub trait Simd: Copy + Send + Sync {
    /// [`LANES`] lanes, in as many registers as they take.
    type Vector: Pod;

    /// The number of rows of a matrix product that are accumulated in registers at once (`MR` in BLIS).
    const GEMM_ROWS: usize;
    /// Whether a vector takes only one register, so that several can be accumulated side by side.
    const WIDE_REGISTERS: bool = false;
    /// Whether [`Self::dot_bf16`] is a single instruction.
    const NATIVE_BF16: bool = false;

    /// Runs `work` with this instruction set's target features enabled. `work` must be `#[inline(always)]`, and so
    /// must all that it calls: a function that is not inlined is compiled without them.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;

    /// Returns a vector with `value` in every lane.
    fn splat(self, value: f32) -> Self::Vector;

    /// Returns `a * b + sum`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// Returns `a * b`.
    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        // Adding a negative zero changes no value, so the compiler drops the addition.
        self.mul_add(a, b, self.splat(-0.0))
    }

    /// Returns `a + b`.
    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(a, self.splat(1.0), b)
    }

    /// Returns the lower bf16 of each lane, which comes first in memory, as f32.
    fn low_bf16(self, pairs: Self::Vector) -> Self::Vector;

    /// Returns the upper bf16 of each lane, which comes second in memory, as f32.
    fn high_bf16(self, pairs: Self::Vector) -> Self::Vector;

    /// Returns `sum` plus, in each lane, the dot product of a pair of bf16 from `a` and a pair from `b`.
    #[inline(always)]
    fn dot_bf16(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.mul_add(self.low_bf16(a), self.low_bf16(b), self.mul_add(self.high_bf16(a), self.high_bf16(b), sum))
    }

    /// Converts each lane from i32 to f32.
    fn i32_to_f32(self, integers: Self::Vector) -> Self::Vector;

    /// Transposes a 4 by 4 block of values, where a 32-bit word holds `N` neighbouring values of a row.
    ///
    /// The block fills the first `4 / N` of `words`, each of which has one word for every row. The rest is ignored.
    #[inline(always)]
    fn transpose_4x4<const N: usize>(self, words: [[u32; 4]; 4]) -> [[u32; 4]; 4] {
        let source: [[[u8; 4]; 4]; 4] = cast(words);
        let mut transposed = [[[0u8; 4]; 4]; 4];
        let value_bytes = 4 / N;
        for row in 0..4 {
            for column in 0..4 {
                let value = &source[column / N][row][column % N * value_bytes..][..value_bytes];
                transposed[row / N][column][row % N * value_bytes..][..value_bytes].copy_from_slice(value);
            }
        }
        cast(transposed)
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
