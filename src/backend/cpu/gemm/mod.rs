//! Matrix multiplication (GEMM) of activations with a packed weight or its transpose.
//!
//! The activations `[rows, depth]` are packed into *strips* of a few rows. The output `[rows, width]` is cut into
//! *panels* of 32 columns, as the weight is. One call of a *microkernel* multiplies a strip with a panel, over a block
//! of the depth.
//!
//! `product` says what is computed, and `blocking` divides it among the caches and the threads. `kernel` has what a
//! microkernel must offer. There are two: `float` for f32 and bf16 weights, and `integer` for int8 and int4.
//!
//! Each output is one sum, taken over the inputs in order. Threads and blocks only divide the outputs, so a row's
//! result has the same bits alone or in a batch, on any number of threads.

mod blocking;
mod compute_mode;
mod float;
mod integer;
mod kernel;
mod product;
mod quantized_activations;

use self::blocking::multiply;
use self::compute_mode::{BF16_NATIVE, BF16_UPCAST, F32};
use self::float::FloatKernel;
use self::integer::IntegerKernel;
pub use self::product::Gemm;
use super::isa::{Isa, with_integer_simd, with_simd};
use super::simd::Simd;
use crate::backend::WeightDtype;

impl Gemm<'_> {
    /// Returns the product, `[rows, width]`, for the activations `x`, `[rows, depth]`.
    pub fn run(&self, isa: Isa, x: &[f32]) -> Vec<f32> {
        match self.weight.dtype {
            WeightDtype::F32 => with_simd!(isa, |simd| multiply(self, FloatKernel::<_, F32>(simd), x)),
            WeightDtype::Bf16 => with_simd!(isa, |simd| self.run_in_bf16(simd, x)),
            WeightDtype::Int8 | WeightDtype::Int4 => {
                with_integer_simd!(isa, |simd| multiply(self, IntegerKernel(simd), x))
            }
        }
    }

    fn run_in_bf16<S: Simd>(&self, simd: S, x: &[f32]) -> Vec<f32> {
        if S::NATIVE_BF16 {
            multiply(self, FloatKernel::<S, BF16_NATIVE>(simd), x)
        } else {
            multiply(self, FloatKernel::<S, BF16_UPCAST>(simd), x)
        }
    }
}
