//! What every kernel needs: buffers, grids of cubes, and reads from strided tensors.
//!
//! CubeCL calls a thread a *unit*, and a thread block or workgroup a *cube*.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

/// The number of units in a cube. Every desktop GPU allows this many.
pub const NUM_UNITS: usize = 256;
/// wgpu allows 65,535 cubes along one axis of a grid.
const MAX_CUBES_PER_AXIS: usize = 1 << 15;

/// Returns a cube whose units all lie along one axis.
pub fn linear_cube() -> CubeDim {
    CubeDim::new_1d(NUM_UNITS as u32)
}

/// Returns a grid of at least `num_cubes` cubes. A kernel must ignore any `CUBE_POS` beyond those that it needs.
pub fn grid(num_cubes: usize) -> CubeCount {
    CubeCount::new_2d(num_cubes.min(MAX_CUBES_PER_AXIS) as u32, num_cubes.div_ceil(MAX_CUBES_PER_AXIS) as u32)
}

/// Returns a grid of [`linear_cube`]s with at least one unit for each element of `tensor`.
pub fn elementwise_grid<R: CubeRuntime>(tensor: &CubeTensor<R>) -> CubeCount {
    grid(tensor.meta.num_elements().div_ceil(NUM_UNITS))
}

/// Returns the `[rows, columns]` of a matrix.
pub fn dims<R: CubeRuntime>(matrix: &CubeTensor<R>) -> [usize; 2] {
    matrix.meta.shape().dims()
}

/// Allocates a contiguous matrix on the device of `like`, and leaves its values undefined.
pub fn empty_of<R: CubeRuntime>(like: &CubeTensor<R>, shape: [usize; 2], dtype: DType) -> CubeTensor<R> {
    let shape = Shape::new(shape);
    let handle = like.client.empty(shape.num_elements() * dtype.size());
    CubeTensor::new_contiguous(like.client.clone(), like.device.clone(), shape, handle, dtype)
}

/// Allocates a contiguous f32 matrix on the device of `like`, and leaves its values undefined.
pub fn empty<R: CubeRuntime>(like: &CubeTensor<R>, shape: [usize; 2]) -> CubeTensor<R> {
    empty_of(like, shape, DType::F32)
}

/// Copies row-major words to the device, as a contiguous matrix of `num_columns`.
pub fn upload<R: CubeRuntime>(words: &[u32], num_columns: usize, device: &R::Device) -> CubeTensor<R> {
    let client = R::client(device);
    let handle = client.create_from_slice(bytemuck::cast_slice(words));
    let shape = Shape::new([words.len() / num_columns, num_columns]);
    CubeTensor::new_contiguous(client, device.clone(), shape, handle, DType::U32)
}

/// Passes a tensor of any strides to a kernel's `Tensor` parameter.
pub fn strided<R: CubeRuntime>(tensor: &CubeTensor<R>) -> TensorArg<R> {
    tensor.clone().into_tensor_arg()
}

/// Passes a contiguous tensor to a kernel's `Array` parameter.
pub fn flat<R: CubeRuntime>(tensor: &CubeTensor<R>) -> ArrayArg<R> {
    tensor.clone().into_array_arg()
}

/// Returns where an element lies in a matrix's buffer. Burn's matrices may be transposed or sliced, and on CUDA their
/// rows are padded.
#[cube]
pub fn offset_of(matrix: &Tensor<f32>, row: usize, column: usize) -> usize {
    row * matrix.stride(0) + column * matrix.stride(1)
}

/// Returns `matrix[row, column]`.
#[cube]
pub fn at(matrix: &Tensor<f32>, row: usize, column: usize) -> f32 {
    matrix[offset_of(matrix, row, column)]
}

/// Returns `matrix.flatten()[index]`.
#[cube]
pub fn at_flat(matrix: &Tensor<f32>, index: usize) -> f32 {
    at(matrix, index / matrix.shape(1), index % matrix.shape(1))
}
