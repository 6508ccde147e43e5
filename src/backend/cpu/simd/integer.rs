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

    /// Returns the i32 `sum` plus, in each lane, the dot product of eight u8 from `weights` and eight i8 from `x`. Each
    /// of the two vectors has four of them.
    ///
    /// Without VNNI, four products are summed in 16 bits: those of the first two bytes of both vectors, and likewise
    /// those of the last two. So the positive ones among such four of `x` may add up to at most 128, and the negative
    /// ones to at least -128.
    fn dot_bytes(self, weights: [Vector<Self>; 2], x: [Vector<Self>; 2], sum: Vector<Self>) -> Vector<Self>;
}
