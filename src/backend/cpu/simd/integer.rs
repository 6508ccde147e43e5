//! The integer dot product that quantized weights need of an instruction set.

use super::vector::Simd;

/// The vector of an [`IntegerSimd`]. Its lanes hold the bits of four bytes or of an i32.
pub type Vector<I> = <<I as IntegerSimd>::Base as Simd>::Vector;

/// A token for an instruction set's dot product of bytes.
///
/// It is apart from [`Simd`] because processors that share their float instructions differ in these, and only the
/// integer GEMM should be compiled once more for each of them. All of them give the same integers.
pub trait IntegerSimd: Copy + Send + Sync {
    /// The instruction set of all other operations.
    type Base: Simd;

    /// The number of rows of a matrix product that are accumulated in registers at once.
    const GEMM_ROWS: usize;
    /// Whether [`Self::dot_bytes`] subtracts 128 from each weight, as Arm takes both operands signed.
    const SIGNED_WEIGHTS: bool = false;

    /// Runs `work` as [`Simd::enable`] does, with the dot product's target features too.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;

    fn base(self) -> Self::Base;

    /// Returns the i32 `sum` plus, in each lane, the dot product of four u8 from `weights` and four i8 from `x`.
    ///
    /// No i8 may be -128, and the first two of a lane must add up to at most 128 in magnitude, as must the last two.
    /// That keeps the 16-bit sums of `vpmaddubsw` from saturating.
    fn dot_bytes(self, weights: Vector<Self>, x: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
}
