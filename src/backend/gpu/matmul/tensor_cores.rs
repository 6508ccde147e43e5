//! Large products through Burn's autotuned tensor-core kernels.
//!
//! The autotuner times its kernels once for each key. A key has a product's three sizes, each rounded up to a power of
//! two, and the alignment of each operand's contiguous dimension. Tokens are never that dimension here, so token counts
//! fall into a few buckets without any padding, and tuning settles after the first steps.

use burn::tensor::DType;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::client::ComputeClient;
use cubecl::ir::{ElemType, FloatKind, StorageType};

use super::orientation::Orientation;
use crate::backend::gpu::elementwise::convert;
use crate::backend::gpu::launch::empty_activations;

/// Returns whether the device has tensor cores for both bf16 and TF32.
pub fn are_available<R: CubeRuntime>(client: &ComputeClient<R>) -> bool {
    // CubeCL offers bf16 instructions from sm_70, but they compile only from sm_80. That is also where TF32 starts.
    let tf32 = StorageType::from(ElemType::Float(FloatKind::TF32));
    client.features().matmul.cmma.iter().any(|instruction| instruction.a_type == tf32)
}

/// Computes `x W` or `x Wᵀ` with both operands rounded to `operand_dtype`. The sums are f32.
pub fn product<R: CubeRuntime>(
    x: &CubeTensor<R>,
    weight: &CubeTensor<R>,
    orientation: Orientation,
    operand_dtype: DType,
    output_dtype: DType,
) -> CubeTensor<R> {
    let output = empty_activations(x, orientation.output_shape(x, weight), output_dtype);
    let lhs = convert_keeping_layout(x, operand_dtype);
    let mut rhs = convert_keeping_layout(weight, operand_dtype);
    if orientation == Orientation::Transposed {
        rhs = transposed(rhs);
    }
    let dtype = output.dtype;
    matmul(lhs, rhs, Some(output), MatmulStrategy::default(), dtype)
        .expect("the autotuner panics by itself if none of its kernels works")
}

/// Converts a matrix. A transposed view stays one, so that its contiguous dimension is the same as before.
pub(in crate::backend::gpu) fn convert_keeping_layout<R: CubeRuntime>(
    x: &CubeTensor<R>,
    dtype: DType,
) -> CubeTensor<R> {
    let is_transposed = x.meta.strides()[1] != 1;
    if is_transposed { transposed(convert(&transposed(x.clone()), dtype)) } else { convert(x, dtype) }
}

fn transposed<R: CubeRuntime>(mut matrix: CubeTensor<R>) -> CubeTensor<R> {
    matrix.meta.swap(0, 1);
    matrix
}
