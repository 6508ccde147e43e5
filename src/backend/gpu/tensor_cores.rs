//! Large products through Burn's autotuned tensor-core kernels.

use burn::tensor::DType;
use burn_cubecl::kernel::cast;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::ir::{ElemType, FloatKind, StorageType};

use super::launch::dims;
use super::matmul::{MAX_MATVEC_ROWS, Orientation};
use super::weight::PackedMatrix;
use crate::backend::WeightDtype;

/// A product of fewer multiplications than this is bound by its launches, of which Temper's own kernel needs fewer.
const MIN_MULTIPLICATIONS: usize = 1 << 24;

/// Returns whether the product of `x` with a matrix of `num_weights` elements should go to the tensor cores.
pub fn is_worthwhile<R: CubeRuntime>(x: &CubeTensor<R>, num_weights: usize) -> bool {
    let [num_rows, _] = dims(x);
    // CubeCL offers bf16 instructions from sm_70, but they compile only from sm_80. That is also where TF32 starts.
    let tf32 = StorageType::from(ElemType::Float(FloatKind::TF32));
    let is_supported = x.client.features().matmul.cmma.iter().any(|instruction| instruction.a_type == tf32);
    is_supported && num_rows >= MAX_MATVEC_ROWS && num_rows * num_weights >= MIN_MULTIPLICATIONS
}

/// Computes `x W` or `x Wᵀ` with both operands rounded to `dtype`. The sums and the result are f32.
pub fn product<R: CubeRuntime>(
    x: &CubeTensor<R>,
    weight: &PackedMatrix<R>,
    orientation: Orientation,
    dtype: DType,
) -> CubeTensor<R> {
    let mut rhs = as_tensor(weight, dtype);
    if orientation == Orientation::Transposed {
        rhs.meta.swap(0, 1);
    }
    matmul(cast(x.clone(), dtype), rhs, None, MatmulStrategy::default(), DType::F32)
        .expect("the autotuner panics by itself if none of its kernels works")
}

/// Returns a weight as an ordinary tensor of `dtype`. It shares the weight's buffer if that holds this dtype already.
pub(super) fn as_tensor<R: CubeRuntime>(weight: &PackedMatrix<R>, dtype: DType) -> CubeTensor<R> {
    let words = &weight.words;
    match (weight.dtype, dtype) {
        (WeightDtype::F32, DType::F32) => CubeTensor { dtype, ..words.clone() },
        // A row of an odd length ends in padding, so it would not be contiguous.
        (WeightDtype::Bf16, DType::BF16) if weight.num_columns.is_multiple_of(2) => {
            let shape = [weight.num_rows(), weight.num_columns].into();
            CubeTensor::new_contiguous(words.client.clone(), words.device.clone(), shape, words.handle.clone(), dtype)
        }
        _ => weight.unpack(dtype),
    }
}
