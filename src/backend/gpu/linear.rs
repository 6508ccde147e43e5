//! The choice of a kernel for each matrix product.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::ops::numeric::add;
use burn_cubecl::tensor::CubeTensor;

use super::matmul::{Orientation, matmul};
use super::tensor_cores;
use super::weight::PackedMatrix;
use crate::backend::WeightDtype;

/// Computes `addend + x W` or `addend + x Wᵀ` for a model's weight.
///
/// Tensor cores would round an f32 weight to TF32, so such a weight never goes to them. That keeps a router, and a
/// model in precision `f32`, exact.
pub fn weight_product<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &PackedMatrix<R>,
    orientation: Orientation,
) -> CubeTensor<R> {
    match weight.dtype {
        WeightDtype::F32 => matmul(addend, x, weight, orientation),
        WeightDtype::Bf16 | WeightDtype::Int8 => fastest_product(addend, x, weight, orientation, DType::BF16),
    }
}

/// Computes `addend + a b` for two f32 tensors. A large product on tensor cores rounds both to TF32.
pub fn addmm<R: CubeRuntime>(addend: Option<&CubeTensor<R>>, a: &CubeTensor<R>, b: CubeTensor<R>) -> CubeTensor<R> {
    fastest_product(addend, a, &PackedMatrix::from_f32(b), Orientation::Plain, DType::F32)
}

fn fastest_product<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &PackedMatrix<R>,
    orientation: Orientation,
    tensor_core_dtype: DType,
) -> CubeTensor<R> {
    if !tensor_cores::is_worthwhile(x, weight.num_rows() * weight.num_columns) {
        return matmul(addend, x, weight, orientation);
    }
    let product = tensor_cores::product(x, weight, orientation, tensor_core_dtype);
    match addend {
        Some(addend) => add(product, addend.clone()),
        None => product,
    }
}
