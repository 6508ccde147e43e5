//! Frozen weights on a GPU.
//!
//! A weight is stored in 32-bit words whatever its dtype, and the kernels unpack it with integer operations. So bf16
//! takes two bytes and int8 one, even on a device that has neither type.

use std::sync::{Mutex, PoisonError};

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{at, dims, elementwise_grid, empty, empty_of, flat, linear_cube, strided, upload};
use crate::backend::{HostMatrix, WeightDtype};

/// A `[out_features, in_features]` matrix.
#[derive(Clone)]
pub struct GpuWeight<R: CubeRuntime> {
    /// The matrix's rows, in order. There are several blocks only if one buffer of the device cannot hold them all.
    pub blocks: Vec<PackedMatrix<R>>,
}

/// A matrix in one buffer.
#[derive(Clone)]
pub struct PackedMatrix<R: CubeRuntime> {
    /// `[rows, words in a row]`. An f32 matrix may have any strides, and the others are contiguous. A row of int8
    /// starts with its f32 scale.
    pub words: CubeTensor<R>,
    pub num_columns: usize,
    pub dtype: WeightDtype,
}

impl<R: CubeRuntime> PackedMatrix<R> {
    /// Wraps an f32 tensor, without copying it.
    pub fn from_f32(tensor: CubeTensor<R>) -> Self {
        let [_, num_columns] = dims(&tensor);
        Self { words: tensor, num_columns, dtype: WeightDtype::F32 }
    }

    pub fn num_rows(&self) -> usize {
        let [num_rows, _] = dims(&self.words);
        num_rows
    }

    /// Returns the matrix as an ordinary tensor of a float `dtype`.
    pub fn unpack(&self, dtype: DType) -> CubeTensor<R> {
        let output = empty_of(&self.words, [self.num_rows(), self.num_columns], dtype);
        unpack_kernel::launch(
            &output.client,
            elementwise_grid(&output),
            linear_cube(),
            strided(&self.words),
            flat(&output),
            self.num_columns,
            self.dtype,
            dtype.into(),
        );
        output
    }
}

impl<R: CubeRuntime> GpuWeight<R> {
    /// Rounds `matrix` to `dtype`, and copies it to the device in buffers of at most `max_buffer_bytes`.
    pub fn upload(matrix: HostMatrix, dtype: WeightDtype, max_buffer_bytes: usize, device: &R::Device) -> Self {
        let num_columns = matrix.columns;
        let words_per_row = words_per_row(num_columns, dtype);
        let rows_per_block = (max_buffer_bytes / (words_per_row * size_of::<u32>())).max(1);
        let words = pack_on_host(matrix, dtype);
        let upload_block =
            |block| PackedMatrix { words: upload_persistent::<R>(block, words_per_row, device), num_columns, dtype };
        Self { blocks: words.chunks(rows_per_block * words_per_row).map(upload_block).collect() }
    }

    /// Rounds an f32 tensor to bf16 on its device.
    pub fn round_to_bf16(master: &CubeTensor<R>) -> Self {
        let [num_rows, num_columns] = dims(master);
        let dtype = WeightDtype::Bf16;
        let words = empty_of(master, [num_rows, words_per_row(num_columns, dtype)], DType::U32);
        pack_bf16_kernel::launch(
            &master.client,
            elementwise_grid(&words),
            linear_cube(),
            strided(master),
            flat(&words),
        );
        Self { blocks: vec![PackedMatrix { words, num_columns, dtype }] }
    }

    /// Looks up rows, and returns them in f32.
    pub fn select_rows(&self, rows: &[u32]) -> CubeTensor<R> {
        let first_block = &self.blocks[0];
        let indices = upload::<R>(rows, 1, &first_block.words.device);
        let output = empty(&indices, [rows.len(), first_block.num_columns]);
        let mut first_row = 0;
        for block in &self.blocks {
            select_rows_kernel::launch(
                &output.client,
                elementwise_grid(&output),
                linear_cube(),
                strided(&block.words),
                flat(&indices),
                flat(&output),
                first_row,
                block.num_columns,
                block.dtype,
            );
            first_row += block.num_rows();
        }
        output
    }
}

/// Uploads words into a buffer of exactly their size. CubeCL's usual pools take pages of up to a quarter of the
/// device's memory, and weights would leave much of those unusable.
fn upload_persistent<R: CubeRuntime>(words: &[u32], num_columns: usize, device: &R::Device) -> CubeTensor<R> {
    // The mode of allocation belongs to the stream, which all threads share.
    static MODE_LOCK: Mutex<()> = Mutex::new(());
    let _guard = MODE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let uploaded = R::client(device).memory_persistent_allocation((), |()| upload::<R>(words, num_columns, device));
    uploaded.expect("the device has failed")
}

fn words_per_row(num_columns: usize, dtype: WeightDtype) -> usize {
    match dtype {
        WeightDtype::F32 => num_columns,
        WeightDtype::Bf16 => num_columns.div_ceil(2),
        WeightDtype::Int8 => 1 + num_columns.div_ceil(4),
    }
}

/// Returns the words of a [`PackedMatrix`]. The end of a row is padded with zeros.
fn pack_on_host(matrix: HostMatrix, dtype: WeightDtype) -> Vec<u32> {
    let num_columns = matrix.columns;
    let words_per_row = words_per_row(num_columns, dtype);
    let mut words = vec![0u32; matrix.rows * words_per_row];
    let packed_rows = words.chunks_mut(words_per_row);
    if dtype == WeightDtype::Int8 {
        let quantized = matrix.quantize_int8();
        for ((packed, row), scale) in packed_rows.zip(quantized.values.chunks(num_columns)).zip(quantized.scales) {
            packed[0] = scale.to_bits();
            bytemuck::cast_slice_mut(&mut packed[1..])[..num_columns].copy_from_slice(row);
        }
    } else {
        let num_rows = matrix.rows;
        let values = matrix.cast(dtype).values;
        let bytes = values.bytes();
        for (packed, row) in packed_rows.zip(bytes.chunks(bytes.len() / num_rows)) {
            bytemuck::cast_slice_mut(packed)[..row.len()].copy_from_slice(row);
        }
    }
    words
}

/// Returns one element of a [`PackedMatrix`].
#[cube]
pub fn weight_at(words: &Tensor<u32>, row: usize, column: usize, #[comptime] dtype: WeightDtype) -> f32 {
    let row_start = row * words.stride(0);
    match dtype {
        WeightDtype::F32 => f32::reinterpret(words[row_start + column * words.stride(1)]),
        WeightDtype::Bf16 => {
            // A bf16 is the upper half of an f32.
            let word = words[row_start + column / 2];
            f32::reinterpret((word >> (16 * (column % 2) as u32)) << 16)
        }
        WeightDtype::Int8 => {
            // The byte is moved to the top of the word, so that shifting it back extends its sign.
            let word = words[row_start + 1 + column / 4];
            let quantized = i32::reinterpret(word << (24 - 8 * (column % 4) as u32)) >> 24;
            quantized as f32 * f32::reinterpret(words[row_start])
        }
    }
}

#[cube(launch)]
pub fn unpack_kernel<F: Float>(
    words: &Tensor<u32>,
    output: &mut Array<F>,
    num_columns: usize,
    #[comptime] dtype: WeightDtype,
    #[define(F)] _output_type: StorageType,
) {
    let index = ABSOLUTE_POS;
    if index < output.len() {
        output[index] = F::cast_from(weight_at(words, index / num_columns, index % num_columns, dtype));
    }
}

/// Fills those rows of `output` whose index lies in the block that starts at `first_row`.
#[cube(launch)]
pub fn select_rows_kernel(
    words: &Tensor<u32>,
    indices: &Array<u32>,
    output: &mut Array<f32>,
    first_row: usize,
    num_columns: usize,
    #[comptime] dtype: WeightDtype,
) {
    let index = ABSOLUTE_POS;
    if index < output.len() {
        let row = indices[index / num_columns] as usize;
        if row >= first_row && row < first_row + words.shape(0) {
            output[index] = weight_at(words, row - first_row, index % num_columns, dtype);
        }
    }
}

/// Returns the 16 bits of the nearest bf16, with ties to even. A NaN stays a NaN.
#[cube]
fn bf16_bits(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let is_nan = (bits & 0x7fff_ffff) > 0x7f80_0000;
    select(is_nan, (bits >> 16) | 0x40, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)
}

#[cube(launch)]
pub fn pack_bf16_kernel(master: &Tensor<f32>, words: &mut Array<u32>) {
    let index = ABSOLUTE_POS;
    if index < words.len() {
        let num_columns = master.shape(1);
        let words_per_row = num_columns.div_ceil(2);
        let row = index / words_per_row;
        let column = 2 * (index % words_per_row);
        let mut word = bf16_bits(at(master, row, column));
        if column + 1 < num_columns {
            word |= bf16_bits(at(master, row, column + 1)) << 16;
        }
        words[index] = word;
    }
}
