//! The choice of a kernel for each matrix product. The thresholds are estimates, and have not been tuned on a card.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;

use super::matvec::matvec;
use super::orientation::Orientation;
use super::tensor_cores;
use super::tiled::tiled_matmul;
use crate::backend::gpu::elementwise::{BinaryOp, binary};
use crate::backend::gpu::hadamard::rotate;
use crate::backend::gpu::launch::dims;
use crate::backend::gpu::matrix::is_quantized;
use crate::backend::gpu::weight::GpuWeight;

/// The matrix-vector kernel reads the whole weight for each row of the input, so it takes fewer rows than this.
const MIN_ROWS_FOR_TILES: usize = 8;
/// A product of fewer multiplications than this is bound by its launches, of which Temper's own kernel needs fewer.
const MIN_TENSOR_CORE_MULTIPLICATIONS: usize = 1 << 24;
/// A product with a shorter inner dimension, such as LoRA's rank, is bound by writing its output. Temper's own kernel
/// adds the addend as it does so.
const MIN_TENSOR_CORE_DEPTH: usize = 64;
/// An expert with this many rows gains more from tensor cores than from sharing a launch.
const MIN_ROWS_FOR_OWN_LAUNCH: usize = 128;

/// Computes `addend + x W` or `addend + x Wᵀ` for a model's weight, in the dtype of `addend`, or else of `x`.
///
/// Tensor cores would round an f32 weight to TF32, so such a weight never goes to them. That keeps a router, and the
/// frozen weights of a model in precision `f32`, exact.
pub fn weight_product<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &CubeTensor<R>,
    orientation: Orientation,
) -> CubeTensor<R> {
    let dtype = addend.unwrap_or(x).dtype;
    if !is_quantized(weight) {
        return product_as_stored(addend, x, weight, orientation, dtype);
    }
    match orientation {
        Orientation::Transposed => product_as_stored(addend, &rotate(None, x, x.dtype), weight, orientation, dtype),
        Orientation::Plain => rotate(addend, &product_as_stored(None, x, weight, orientation, dtype), dtype),
    }
}

/// Computes [`weight_product`] with the values that the weight stores, which are rotated if it is quantized.
fn product_as_stored<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &CubeTensor<R>,
    orientation: Orientation,
    dtype: DType,
) -> CubeTensor<R> {
    let [num_rows, _] = dims(x);
    if weight.dtype != DType::F32 && suits_tensor_cores(x, weight) {
        on_tensor_cores(addend, x, weight, orientation, dtype)
    } else if num_rows < MIN_ROWS_FOR_TILES && orientation == Orientation::Transposed && addend.is_none() {
        matvec(x, weight)
    } else {
        tiled_matmul(addend, x, weight, orientation, dtype)
    }
}

/// Computes `addend + a b` in the dtype of `addend`, or else in f32.
///
/// On tensor cores, both operands are rounded to bf16 if either is bf16, and otherwise to TF32.
pub fn addmm<R: CubeRuntime>(addend: Option<&CubeTensor<R>>, a: &CubeTensor<R>, b: &CubeTensor<R>) -> CubeTensor<R> {
    let dtype = addend.map_or(DType::F32, |addend| addend.dtype);
    if suits_tensor_cores(a, b) {
        on_tensor_cores(addend, a, b, Orientation::Plain, dtype)
    } else {
        tiled_matmul(addend, a, b, Orientation::Plain, dtype)
    }
}

/// Returns whether an expert with `num_rows` should join a grouped product.
pub fn should_group<R: CubeRuntime>(weight: &GpuWeight<R>, num_rows: usize) -> bool {
    let block = &weight.blocks[0];
    let could_use_tensor_cores = block.dtype != DType::F32 && tensor_cores::are_available(&block.client);
    weight.stacked.is_some() && !(could_use_tensor_cores && num_rows >= MIN_ROWS_FOR_OWN_LAUNCH)
}

fn suits_tensor_cores<R: CubeRuntime>(x: &CubeTensor<R>, weight: &CubeTensor<R>) -> bool {
    let [num_rows, depth] = dims(x);
    num_rows >= MIN_ROWS_FOR_TILES
        && depth >= MIN_TENSOR_CORE_DEPTH
        && num_rows * weight.meta.num_elements() >= MIN_TENSOR_CORE_MULTIPLICATIONS
        && tensor_cores::are_available(&x.client)
}

fn on_tensor_cores<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &CubeTensor<R>,
    orientation: Orientation,
    output_dtype: DType,
) -> CubeTensor<R> {
    let is_all_f32 = x.dtype == DType::F32 && weight.dtype == DType::F32;
    let operand_dtype = if is_all_f32 { DType::F32 } else { DType::BF16 };
    let product = tensor_cores::product(x, weight, orientation, operand_dtype, output_dtype);
    match addend {
        Some(addend) => binary(BinaryOp::Add, addend, &product),
        None => product,
    }
}
