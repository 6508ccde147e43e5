//! Frozen weights on a GPU, in the layouts that [`Matrix`] describes.

use std::sync::{Mutex, PoisonError};

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::elementwise::copy_buffer;
use super::hadamard::rotate;
use super::launch::{WORD_BYTES, dims, empty, flat, linear_cube, pairwise_grid, upload, view};
use super::matrix::{INT4, INT8, Matrix, is_quantized, matrix, own_pair, pair_at, set_pair};
use crate::backend::quantization::{GROUP_SIZE, QuantizedMatrix};
use crate::backend::{HostMatrix, WeightDtype};

/// A `[out_features, in_features]` matrix.
#[derive(Clone)]
pub struct GpuWeight<R: CubeRuntime> {
    /// The matrix's rows, in order. There are several blocks only if one buffer of the device cannot hold them all.
    pub blocks: Vec<CubeTensor<R>>,
    /// Set if the only block is a part of a stack of weights.
    pub stacked: Option<StackedAt<R>>,
}

/// Where a weight lies among others of its shape, which a grouped product reads through one binding.
#[derive(Clone)]
pub struct StackedAt<R: CubeRuntime> {
    pub stack: CubeTensor<R>,
    pub first_row: usize,
}

impl<R: CubeRuntime> GpuWeight<R> {
    /// Wraps a tensor of f32 or bf16, without copying it.
    pub fn from_tensor(tensor: CubeTensor<R>) -> Self {
        Self { blocks: vec![tensor], stacked: None }
    }

    /// Rounds `matrix` to `dtype`, and copies it to the device in buffers of at most `max_buffer_bytes`.
    pub fn upload(matrix: HostMatrix, dtype: WeightDtype, max_buffer_bytes: usize, device: &R::Device) -> Self {
        let num_columns = matrix.columns;
        let words_per_row = words_per_row(num_columns, dtype);
        let rows_per_block = (max_buffer_bytes / (words_per_row * WORD_BYTES)).max(1);
        let element = element_dtype(dtype);
        let row_stride = words_per_row * WORD_BYTES / element.size();

        let client = R::client(device);
        let mut blocks = Vec::new();
        for words in pack_on_host(matrix, dtype).chunks(rows_per_block * words_per_row) {
            let handle = allocate_exactly(&client, || client.create_from_slice(bytemuck::cast_slice(words)));
            blocks.push(view(handle, [words.len() / words_per_row, num_columns], row_stride, element, device));
        }
        Self { blocks, stacked: None }
    }

    /// Moves weights of one shape into one buffer, unless that would exceed `max_buffer_bytes`.
    pub fn stack(weights: Vec<Self>, max_buffer_bytes: usize) -> Vec<Self> {
        let Some([first]) = weights.first().map(|weight| &weight.blocks[..]) else { return weights };
        let CubeTensor { client, device, dtype, .. } = first;
        let shape @ [num_rows, num_columns] = dims(first);
        let row_stride = first.meta.strides()[0];
        let row_bytes = row_stride * dtype.size();
        // Each weight can still be bound alone, so it must begin where the device lets a binding begin.
        let alignment = client.properties().memory.alignment as usize;
        let padded_rows = num_rows.next_multiple_of(alignment / WORD_BYTES);
        let total_bytes = weights.len() * padded_rows * row_bytes;
        if total_bytes > max_buffer_bytes {
            return weights;
        }

        let handle = allocate_exactly(client, || client.empty(total_bytes));
        let stack = view(handle.clone(), [weights.len() * padded_rows, num_columns], row_stride, *dtype, device);
        let mut stacked_weights = Vec::with_capacity(weights.len());
        for (index, weight) in weights.iter().enumerate() {
            let first_row = index * padded_rows;
            let bytes_before = first_row * row_bytes;
            let bytes_after = total_bytes - bytes_before - num_rows * row_bytes;
            let part = handle.clone().offset_start(bytes_before as u64).offset_end(bytes_after as u64);
            let block = view(part, shape, row_stride, *dtype, device);
            copy_buffer(&weight.blocks[0], &block);
            let stacked = Some(StackedAt { stack: stack.clone(), first_row });
            stacked_weights.push(Self { blocks: vec![block], stacked });
        }
        stacked_weights
    }

    /// Looks up rows, and returns them in f32.
    pub fn select_rows(&self, rows: &[u32]) -> CubeTensor<R> {
        let first_block = &self.blocks[0];
        let [_, num_columns] = dims(first_block);
        let indices = upload::<R>(rows, 1, &first_block.device);
        let output = empty(&indices, [rows.len(), num_columns]);
        let mut first_row = 0;
        for block in &self.blocks {
            select_rows_kernel::launch(
                &output.client,
                pairwise_grid(&output),
                linear_cube(),
                matrix(block),
                flat(&indices),
                matrix(&output),
                first_row,
            );
            let [num_rows, _] = dims(block);
            first_row += num_rows;
        }
        if is_quantized(first_block) { rotate(None, &output, DType::F32) } else { output }
    }
}

/// Gives what `allocate` allocates a buffer of exactly its size. CubeCL's usual pools take pages of up to a quarter of
/// the device's memory, and weights would leave much of those unusable.
fn allocate_exactly<R: CubeRuntime, T: Send>(client: &ComputeClient<R>, allocate: impl FnOnce() -> T + Send) -> T {
    // The mode of allocation belongs to the stream, which all threads share.
    static MODE_LOCK: Mutex<()> = Mutex::new(());
    let _guard = MODE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    client.memory_persistent_allocation((), |()| allocate()).expect("the device has failed")
}

fn element_dtype(dtype: WeightDtype) -> DType {
    match dtype {
        WeightDtype::F32 => DType::F32,
        WeightDtype::Bf16 => DType::BF16,
        WeightDtype::Int8 => INT8,
        WeightDtype::Int4 => INT4,
    }
}

fn words_per_row(num_columns: usize, dtype: WeightDtype) -> usize {
    match dtype {
        WeightDtype::F32 => num_columns,
        WeightDtype::Bf16 => num_columns.div_ceil(2),
        WeightDtype::Int8 => 1 + num_columns.div_ceil(4),
        WeightDtype::Int4 => 1 + num_columns.div_ceil(2 * GROUP_SIZE) + num_columns.div_ceil(8),
    }
}

/// Returns the words of a [`Matrix`]. The end of a row is padded with zeros.
fn pack_on_host(matrix: HostMatrix, dtype: WeightDtype) -> Vec<u32> {
    let num_columns = matrix.columns;
    let words_per_row = words_per_row(num_columns, dtype);
    let mut words = vec![0u32; matrix.rows * words_per_row];
    let packed_rows = words.chunks_mut(words_per_row);
    if let Some(bits) = dtype.bits() {
        let quantized = matrix.quantize(bits);
        for (row, packed) in packed_rows.enumerate() {
            pack_quantized_row(&quantized, row, packed);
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

fn pack_quantized_row(matrix: &QuantizedMatrix, row: usize, words: &mut [u32]) {
    words[0] = matrix.scales[row].to_bits();
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words[1..]);
    let codes = &matrix.codes[row * matrix.columns..][..matrix.columns];
    let Some(grids) = &matrix.grids else {
        bytes[..codes.len()].copy_from_slice(codes);
        return;
    };
    let num_groups = matrix.columns.div_ceil(GROUP_SIZE);
    let (grid_bytes, index_bytes) = bytes.split_at_mut((2 * num_groups).next_multiple_of(WORD_BYTES));
    for (out, grid) in grid_bytes.as_chunks_mut().0.iter_mut().zip(&grids[row * num_groups..][..num_groups]) {
        *out = [grid.step, grid.lowest];
    }
    for (out, indices) in index_bytes.iter_mut().zip(codes.chunks(2)) {
        *out = indices[0] | indices.get(1).map_or(0, |second| second << 4);
    }
}

/// Fills those rows of `output` whose index lies in the block that starts at `first_row`.
#[cube(launch)]
fn select_rows_kernel(block: &Matrix, indices: &Array<u32>, output: &mut Matrix, first_row: usize) {
    let own = own_pair(block.num_columns);
    if own.row < indices.len() {
        let row = indices[own.row] as usize;
        if row >= first_row && row < first_row + block.num_rows {
            set_pair(output, own.row, own.column, pair_at(block, row - first_row, own.column));
        }
    }
}
