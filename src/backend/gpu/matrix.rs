//! How kernels read and write matrices of f32, bf16, int8 and int4.
//!
//! A kernel sees every buffer as 32-bit words, and converts with integer operations. So weights stay packed even on a
//! device that has no such type, and a T4 or software Vulkan runs the same code as an H100. All arithmetic
//! is f32.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{dims, words};
use crate::backend::quantization::{GROUP_SIZE, ZERO_POINT};

/// The dtype of a tensor that holds int8 weights. A row has its f32 scale in one word, and then its bytes.
pub const INT8: DType = DType::I8;
/// The dtype of a tensor that holds int4 weights. A row has its f32 scale in one word, then the step and the lowest byte
/// of each group's grid, padded to a whole word, and then eight indices in each word. Strides count bytes.
pub const INT4: DType = DType::U8;

/// A matrix as a kernel's parameter.
///
/// CubeCL's own `Tensor` would do for f32, but under CUDA its shape and strides are copied to the device before each
/// launch. Scalars travel with the launch.
#[derive(CubeLaunch, CubeType)]
pub struct Matrix {
    pub words: Array<u32>,
    pub num_rows: usize,
    pub num_columns: usize,
    /// In elements. It is 0 for a single row, which thus stands for every row.
    pub row_stride: usize,
    /// In elements. Only an f32 matrix may be a transposed view.
    pub column_stride: usize,
    /// `F32`, `BF16`, [`INT8`] or [`INT4`].
    #[cube(comptime)]
    pub dtype: DType,
}

/// Passes a tensor to a kernel's [`Matrix`] parameter.
pub fn matrix<R: CubeRuntime>(tensor: &CubeTensor<R>) -> MatrixLaunch<R> {
    let [num_rows, num_columns] = dims(tensor);
    let strides = tensor.meta.strides();
    let row_stride = if num_rows == 1 { 0 } else { strides[0] };
    let is_packed = matches!(tensor.dtype, DType::BF16 | INT8 | INT4) && strides[1] == 1;
    assert!(tensor.dtype == DType::F32 || is_packed, "the kernels cannot read {tensor:?}");
    MatrixLaunch::new(words(tensor), num_rows, num_columns, row_stride, strides[1], tensor.dtype)
}

/// An even column's value and the next one's. In bf16 they share a word, so one unit must write both.
#[derive(CubeType, Clone, Copy)]
pub struct Pair {
    pub first: f32,
    pub second: f32,
}

/// Where a [`Pair`] lies in a matrix.
#[derive(CubeType, Clone, Copy)]
pub struct PairPosition {
    pub row: usize,
    pub column: usize,
}

/// Returns this unit's pair in a [`pairwise_grid`](super::launch::pairwise_grid). A spare unit's row is beyond the last.
#[cube]
pub fn own_pair(num_columns: usize) -> PairPosition {
    let pairs_per_row = num_columns.div_ceil(2);
    PairPosition { row: ABSOLUTE_POS / pairs_per_row, column: 2 * (ABSOLUTE_POS % pairs_per_row) }
}

/// Returns whether a tensor holds quantized weights, whose rows are rotated as `hadamard` rotates them.
pub fn is_quantized<R: CubeRuntime>(tensor: &CubeTensor<R>) -> bool {
    matches!(tensor.dtype, INT8 | INT4)
}

/// Returns `matrix[row, column]`. For quantized weights it is the rotated value.
#[cube]
pub fn at(matrix: &Matrix, row: usize, column: usize) -> f32 {
    let row_start = row * matrix.row_stride;
    if comptime!(matrix.dtype == DType::BF16) {
        // A bf16 is the upper half of an f32.
        let word = matrix.words[(row_start + column) / 2];
        f32::reinterpret((word >> (16 * (column % 2) as u32)) << 16)
    } else if comptime!(matrix.dtype == INT8) {
        let word = matrix.words[row_start / 4 + 1 + column / 4];
        dequantize((word >> (8 * (column % 4) as u32)) & 0xff, matrix.words[row_start / 4])
    } else if comptime!(matrix.dtype == INT4) {
        let group = column / GROUP_SIZE;
        let first_grid_word = row_start / 4 + 1;
        let first_index_word = first_grid_word + matrix.num_columns.div_ceil(comptime!(2 * GROUP_SIZE));
        let grid = matrix.words[first_grid_word + group / 2] >> (16 * (group % 2) as u32);
        let index = (matrix.words[first_index_word + column / 8] >> (4 * (column % 8) as u32)) & 0xf;
        dequantize(((grid >> 8) & 0xff) + (grid & 0xff) * index, matrix.words[row_start / 4])
    } else {
        f32::reinterpret(matrix.words[row_start + column * matrix.column_stride])
    }
}

#[cube]
fn dequantize(byte: u32, scale_bits: u32) -> f32 {
    (byte as f32 - f32::new(comptime!(f32::from(ZERO_POINT)))) * f32::reinterpret(scale_bits)
}

/// Returns `matrix.flatten()[index]`.
#[cube]
pub fn at_flat(matrix: &Matrix, index: usize) -> f32 {
    at(matrix, index / matrix.num_columns, index % matrix.num_columns)
}

/// Returns the pair that begins at an even `column`. Beyond the last column it has 0.
#[cube]
pub fn pair_at(matrix: &Matrix, row: usize, column: usize) -> Pair {
    if comptime!(matrix.dtype == DType::BF16) {
        load_pair(&matrix.words, (row * matrix.row_stride + column) / 2, matrix.dtype)
    } else {
        let mut second = 0.0f32;
        if column + 1 < matrix.num_columns {
            second = at(matrix, row, column + 1);
        }
        Pair { first: at(matrix, row, column), second }
    }
}

/// Writes the pair that begins at an even `column` of a row-major matrix of f32 or bf16. Padding is set to 0.
#[cube]
pub fn set_pair(matrix: &mut Matrix, row: usize, column: usize, pair: Pair) {
    let offset = row * matrix.row_stride + column;
    let has_second = column + 1 < matrix.num_columns;
    if comptime!(matrix.dtype == DType::BF16) {
        matrix.words[offset / 2] = bf16_word(pair.first, select(has_second, pair.second, 0.0f32));
    } else {
        matrix.words[offset] = u32::reinterpret(pair.first);
        if has_second {
            matrix.words[offset + 1] = u32::reinterpret(pair.second);
        }
    }
}

/// Returns pair number `index` of a buffer of f32 or bf16.
#[cube]
pub fn load_pair(words: &Array<u32>, index: usize, #[comptime] dtype: DType) -> Pair {
    if comptime!(dtype == DType::BF16) {
        let word = words[index];
        Pair { first: f32::reinterpret(word << 16), second: f32::reinterpret(word & 0xffff_0000u32) }
    } else {
        Pair { first: f32::reinterpret(words[2 * index]), second: f32::reinterpret(words[2 * index + 1]) }
    }
}

/// Writes pair number `index` of a buffer of f32 or bf16.
#[cube]
pub fn store_pair(words: &mut Array<u32>, index: usize, pair: Pair, #[comptime] dtype: DType) {
    if comptime!(dtype == DType::BF16) {
        words[index] = bf16_word(pair.first, pair.second);
    } else {
        words[2 * index] = u32::reinterpret(pair.first);
        words[2 * index + 1] = u32::reinterpret(pair.second);
    }
}

#[cube]
fn bf16_word(first: f32, second: f32) -> u32 {
    bf16_bits(first) | (bf16_bits(second) << 16)
}

/// Returns the 16 bits of the nearest bf16, with ties to even. A NaN stays a NaN.
#[cube]
fn bf16_bits(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let is_nan = (bits & 0x7fff_ffff) > 0x7f80_0000;
    select(is_nan, (bits >> 16) | 0x40, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)
}
