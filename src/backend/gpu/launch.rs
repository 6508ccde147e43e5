//! What every launch needs: buffers, and grids of cubes.
//!
//! CubeCL calls a thread a *unit*, and a thread block or workgroup a *cube*.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl::zspace::metadata::Metadata;

/// The number of units in a cube. Every desktop GPU allows this many.
pub const NUM_UNITS: usize = 256;
/// wgpu allows 65,535 cubes along one axis of a grid.
const MAX_CUBES_PER_AXIS: usize = 1 << 15;
pub const WORD_BYTES: usize = size_of::<u32>();

/// Returns a cube whose units all lie along one axis.
pub fn linear_cube() -> CubeDim {
    CubeDim::new_1d(NUM_UNITS as u32)
}

/// Returns a grid of at least `num_cubes` cubes. A kernel must ignore any `CUBE_POS` beyond those that it needs.
pub fn grid(num_cubes: usize) -> CubeCount {
    CubeCount::new_2d(num_cubes.min(MAX_CUBES_PER_AXIS) as u32, num_cubes.div_ceil(MAX_CUBES_PER_AXIS) as u32)
}

/// Returns a grid of [`linear_cube`]s with at least `num_units` units.
pub fn grid_of_units(num_units: usize) -> CubeCount {
    grid(num_units.div_ceil(NUM_UNITS))
}

/// Returns a grid of [`linear_cube`]s with a unit for each [`Pair`](super::matrix::Pair) of `matrix`.
pub fn pairwise_grid<R: CubeRuntime>(matrix: &CubeTensor<R>) -> CubeCount {
    let [num_rows, num_columns] = dims(matrix);
    grid_of_units(num_rows * num_columns.div_ceil(2))
}

/// Returns the `[rows, columns]` of a matrix.
pub fn dims<R: CubeRuntime>(matrix: &CubeTensor<R>) -> [usize; 2] {
    matrix.meta.shape().dims()
}

/// Describes `handle` as a row-major matrix whose rows begin `row_stride` elements apart.
pub fn view<R: CubeRuntime>(
    handle: Handle,
    shape: [usize; 2],
    row_stride: usize,
    dtype: DType,
    device: &R::Device,
) -> CubeTensor<R> {
    CubeTensor::new(R::client(device), handle, Metadata::new(shape, [row_stride, 1]), device.clone(), dtype)
}

/// Allocates a matrix on the device of `like`, and leaves its values undefined. Each row begins on a whole word.
pub fn empty_of<R: CubeRuntime>(like: &CubeTensor<R>, shape: [usize; 2], dtype: DType) -> CubeTensor<R> {
    let [num_rows, num_columns] = shape;
    let row_bytes = (num_columns * dtype.size()).next_multiple_of(WORD_BYTES);
    let handle = like.client.empty(num_rows * row_bytes);
    let metadata = Metadata::new(shape, [row_bytes / dtype.size(), 1]);
    CubeTensor::new(like.client.clone(), handle, metadata, like.device.clone(), dtype)
}

/// Allocates a contiguous f32 matrix on the device of `like`, and leaves its values undefined.
pub fn empty<R: CubeRuntime>(like: &CubeTensor<R>, shape: [usize; 2]) -> CubeTensor<R> {
    empty_of(like, shape, DType::F32)
}

/// Allocates a contiguous matrix of activations. One of an odd width is f32 whatever `dtype` says, since its rows would
/// need padding in bf16, and Burn could then not reshape it on a device without that type.
pub fn empty_activations<R: CubeRuntime>(like: &CubeTensor<R>, shape: [usize; 2], dtype: DType) -> CubeTensor<R> {
    let [_, num_columns] = shape;
    empty_of(like, shape, if num_columns.is_multiple_of(2) { dtype } else { DType::F32 })
}

/// Copies row-major words to the device, as a contiguous matrix of `num_columns`.
pub fn upload<R: CubeRuntime>(words: &[u32], num_columns: usize, device: &R::Device) -> CubeTensor<R> {
    let handle = R::client(device).create_from_slice(bytemuck::cast_slice(words));
    view(handle, [words.len() / num_columns, num_columns], num_columns, DType::U32, device)
}

/// Returns the number of 32-bit words in a tensor's buffer.
pub fn num_words<R: CubeRuntime>(tensor: &CubeTensor<R>) -> usize {
    tensor.handle.size_in_used() as usize / WORD_BYTES
}

/// Passes a tensor's whole buffer to a kernel's `Array<u32>` parameter, whatever its dtype and strides.
pub fn words<R: CubeRuntime>(tensor: &CubeTensor<R>) -> ArrayArg<R> {
    let CubeTensor { client, device, handle, .. } = tensor;
    let shape = Shape::new([num_words(tensor)]);
    CubeTensor::new_contiguous(client.clone(), device.clone(), shape, handle.clone(), DType::U32).into_array_arg()
}

/// Passes a contiguous tensor to a kernel's `Array` parameter of the same dtype.
pub fn flat<R: CubeRuntime>(tensor: &CubeTensor<R>) -> ArrayArg<R> {
    tensor.clone().into_array_arg()
}
