//! A weight matrix, packed in the order in which the GEMM microkernel reads it. One layout serves every instruction
//! set.
//!
//! The `[out_features, in_features]` matrix is padded with zeros and cut into *tiles* of 32 by 32. A *panel* is all the
//! tiles of 32 outputs, one after the other. Within a tile the 32 outputs lie side by side, one 32-bit word of each at
//! a time. A word holds one input in f32, two in bf16, or four in int8. So the layout is
//! `[panel][tile][word][output][input within the word]`. A tile of `int4` has a layout of its own, and unpacks to one of
//! int8.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;
use rayon::prelude::*;

use super::int4::{self, Int4Tile};
use super::simd::{CacheLine, Simd};
use super::weight_memory::WeightMemory;
use crate::backend::quantization::{GROUP_SIZE, QuantizedMatrix, dequantize_byte, rotate_row};
use crate::backend::{HostData, HostMatrix, WeightDtype};

/// The number of outputs, and of inputs, in a tile. The inputs of a tile are one group of the quantization.
pub const TILE: usize = GROUP_SIZE;

/// A weight matrix in the layout that this module describes.
pub struct PackedWeight {
    pub out_features: usize,
    pub in_features: usize,
    pub dtype: WeightDtype,
    pub lines: WeightMemory,
    /// The quantization scale of each output in int8 and int4, and empty otherwise.
    pub scales: Vec<f32>,
}

/// Returns the number of cache lines in one tile.
pub const fn lines_per_tile(dtype: WeightDtype) -> usize {
    match dtype {
        WeightDtype::F32 => 2 * TILE,
        WeightDtype::Bf16 => TILE,
        WeightDtype::Int8 => TILE / 2,
        WeightDtype::Int4 => int4::LINES_PER_TILE,
    }
}

impl PackedWeight {
    /// Rounds `matrix` to `dtype` and packs it.
    pub fn new(matrix: HostMatrix, dtype: WeightDtype) -> Self {
        let out_features = matrix.rows;
        let in_features = matrix.columns;
        if let Some(bits) = dtype.bits() {
            let quantized = matrix.quantize(bits);
            drop(matrix);
            return Self {
                out_features,
                in_features,
                dtype,
                lines: pack_quantized(&quantized),
                scales: quantized.scales,
            };
        }
        let lines = match matrix.cast(dtype).values {
            HostData::F32(values) => pack_panels::<f32, 1>(&values, in_features, dtype),
            HostData::Bf16(values) => pack_panels::<bf16, 2>(&values, in_features, dtype),
        };
        Self { out_features, in_features, dtype, lines, scales: Vec::new() }
    }

    pub fn lines_per_panel(&self) -> usize {
        self.in_features.div_ceil(TILE) * lines_per_tile(self.dtype)
    }

    /// Returns the index in `lines` at which a tile starts. `panel` counts along the outputs and `tile` along the
    /// inputs.
    pub fn tile_start(&self, panel: usize, tile: usize) -> usize {
        panel * self.lines_per_panel() + tile * lines_per_tile(self.dtype)
    }

    /// Unpacks one row of the matrix into `out`, `[in_features]`, as an embedding lookup does.
    pub fn copy_row(&self, row: usize, out: &mut [f32]) {
        let panel = &self.lines[self.tile_start(row / TILE, 0)..][..self.lines_per_panel()];
        let lane = row % TILE;
        for (input, out) in out.iter_mut().enumerate() {
            *out = match self.dtype {
                WeightDtype::F32 => cast_slice::<_, [f32; TILE]>(panel)[input][lane],
                WeightDtype::Bf16 => cast_slice::<_, [[bf16; 2]; TILE]>(panel)[input / 2][lane][input % 2].to_f32(),
                WeightDtype::Int8 => {
                    let byte = cast_slice::<_, [[u8; 4]; TILE]>(panel)[input / 4][lane][input % 4];
                    dequantize_byte(byte, self.scales[row])
                }
                WeightDtype::Int4 => {
                    let tile = Int4Tile::new(&panel[input / TILE * int4::LINES_PER_TILE..]);
                    dequantize_byte(tile.byte(lane, input % TILE), self.scales[row])
                }
            };
        }
        if self.dtype.is_quantized() {
            rotate_row(out);
        }
    }

    /// Returns the dtype of the tiles that [`Self::transpose_tile`] and [`Self::unpack_int4_tile`] write.
    pub fn unpacked_dtype(&self) -> WeightDtype {
        self.dtype.at_least_8_bits()
    }

    /// Writes a tile of an int4 weight as a tile of int8.
    #[inline(always)]
    pub fn unpack_int4_tile(&self, panel: usize, tile: usize, out: &mut [CacheLine]) {
        Int4Tile::new(&self.lines[self.tile_start(panel, tile)..]).unpack(out);
    }

    /// Writes a tile as the transposed matrix would hold it, so that the backward pass needs no second copy of the
    /// weight.
    #[inline(always)]
    pub fn transpose_tile<S: Simd>(&self, simd: S, panel: usize, tile: usize, out: &mut [CacheLine]) {
        let source = &self.lines[self.tile_start(panel, tile)..][..lines_per_tile(self.dtype)];
        match self.dtype {
            WeightDtype::F32 => transpose_blocks::<S, 1>(simd, source, out),
            WeightDtype::Bf16 => transpose_blocks::<S, 2>(simd, source, out),
            WeightDtype::Int8 => transpose_blocks::<S, 4>(simd, source, out),
            WeightDtype::Int4 => {
                let mut bytes = [CacheLine::ZERO; lines_per_tile(WeightDtype::Int8)];
                Int4Tile::new(source).unpack(&mut bytes);
                transpose_blocks::<S, 4>(simd, std::hint::black_box(&bytes), out);
            }
        }
    }
}

fn pack_quantized(matrix: &QuantizedMatrix) -> WeightMemory {
    let QuantizedMatrix { columns, codes, scales, grids } = matrix;
    let Some(grids) = grids else { return pack_panels::<u8, 4>(codes, *columns, WeightDtype::Int8) };
    let num_tiles = columns.div_ceil(TILE);
    let lines_per_panel = num_tiles * int4::LINES_PER_TILE;
    let mut lines = WeightMemory::zeroed(scales.len().div_ceil(TILE) * lines_per_panel);
    let panels = codes.par_chunks(TILE * columns).zip(grids.par_chunks(TILE * num_tiles));
    lines.par_chunks_mut(lines_per_panel).zip(panels).for_each(|(panel, (codes, grids))| {
        for (output, (row_codes, row_grids)) in codes.chunks(*columns).zip(grids.chunks(num_tiles)).enumerate() {
            let groups = row_codes.chunks(TILE).zip(row_grids);
            for (tile, (indices, &grid)) in panel.chunks_mut(int4::LINES_PER_TILE).zip(groups) {
                int4::pack_group(tile, output, indices, grid);
            }
        }
    });
    lines
}

/// Packs a row-major matrix by interleaving the rows of each panel, one word of `N` values at a time.
fn pack_panels<T: Pod + Sync, const N: usize>(values: &[T], columns: usize, dtype: WeightDtype) -> WeightMemory {
    let num_panels = values.len().div_ceil(TILE * columns);
    let lines_per_panel = columns.div_ceil(TILE) * lines_per_tile(dtype);
    let mut lines = WeightMemory::zeroed(num_panels * lines_per_panel);
    lines.par_chunks_mut(lines_per_panel).enumerate().for_each(|(panel_index, panel)| {
        // [word][output]
        let (packed_words, _) = cast_slice_mut::<_, T>(panel).as_chunks_mut::<N>();
        for (lane, row) in values[panel_index * TILE * columns..].chunks(columns).take(TILE).enumerate() {
            let (row_words, remainder) = row.as_chunks::<N>();
            let (packed_steps, _) = packed_words.as_chunks_mut::<TILE>();
            for (step, word) in packed_steps.iter_mut().zip(row_words) {
                step[lane] = *word;
            }
            if !remainder.is_empty() {
                packed_words[row_words.len() * TILE + lane][..remainder.len()].copy_from_slice(remainder);
            }
        }
    });
    lines
}

/// Transposes a tile whose words hold `N` inputs each.
///
/// The tile is a grid of 8 by 8 blocks of 4 by 4 values. The blocks change places across the diagonal, and each is
/// transposed, 16 bytes at a time.
#[inline(always)]
fn transpose_blocks<S: Simd, const N: usize>(simd: S, source: &[CacheLine], out: &mut [CacheLine]) {
    // [word][block of four outputs][output within the block]
    let source = &cast_slice::<_, [[u32; 4]; 8]>(source)[..TILE / N];
    let out = &mut cast_slice_mut::<_, [[u32; 4]; 8]>(out)[..TILE / N];
    let words_per_block = 4 / N;
    for row in 0..8 {
        for column in 0..8 {
            let mut block = [[0; 4]; 4];
            for word in 0..words_per_block {
                block[word] = source[row * words_per_block + word][column];
            }
            let block = simd.transpose_4x4::<N>(block);
            for word in 0..words_per_block {
                out[column * words_per_block + word][row] = block[word];
            }
        }
    }
}
