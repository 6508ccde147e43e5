//! A frozen matrix in the order in which the product reads it. One layout serves every instruction set.
//!
//! The matrix is padded with zeros and cut into tiles of 32 by 32. A panel is the tiles of 32 outputs, one after the
//! other. Within a tile the 32 outputs lie side by side, for one input (f32) or one pair of inputs (bf16) at a time.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;
use rayon::prelude::*;

use super::simd::Line;
use crate::backend::{Matrix, Storage, Values};

pub const TILE: usize = 32;

pub struct Packed {
    pub outputs: usize,
    pub inputs: usize,
    pub storage: Storage,
    pub lines: Vec<Line>,
}

pub const fn tile_lines(storage: Storage) -> usize {
    match storage {
        Storage::F32 => 2 * TILE,
        Storage::Bf16 => TILE,
    }
}

impl Packed {
    pub fn new(matrix: &Matrix) -> Self {
        let storage = matrix.storage();
        let panel_lines = matrix.columns.div_ceil(TILE) * tile_lines(storage);
        let mut lines = vec![Line::ZERO; matrix.rows.div_ceil(TILE) * panel_lines];
        match &matrix.values {
            Values::F32(values) => interleave::<f32, 1>(values, matrix.columns, &mut lines, panel_lines),
            Values::Bf16(values) => interleave::<bf16, 2>(values, matrix.columns, &mut lines, panel_lines),
        }
        Self { outputs: matrix.rows, inputs: matrix.columns, storage, lines }
    }

    pub fn panel_lines(&self) -> usize {
        self.inputs.div_ceil(TILE) * tile_lines(self.storage)
    }

    /// Where a tile starts in `lines`, by its place along the outputs and along the inputs.
    pub fn tile_start(&self, panel: usize, tile: usize) -> usize {
        panel * self.panel_lines() + tile * tile_lines(self.storage)
    }

    pub fn copy_row(&self, row: usize, out: &mut [f32]) {
        let panel = &self.lines[self.tile_start(row / TILE, 0)..][..self.panel_lines()];
        let lane = row % TILE;
        for (input, out) in out.iter_mut().enumerate() {
            *out = match self.storage {
                Storage::F32 => cast_slice::<_, [f32; TILE]>(panel)[input][lane],
                Storage::Bf16 => cast_slice::<_, [[bf16; 2]; TILE]>(panel)[input / 2][lane][input % 2].to_f32(),
            };
        }
    }

    /// Writes the tile that the transposed matrix would have, so that no second copy is kept for the backward pass.
    #[inline(always)]
    pub fn transpose_tile(&self, panel: usize, tile: usize, out: &mut [Line]) {
        let source = &self.lines[self.tile_start(panel, tile)..][..tile_lines(self.storage)];
        match self.storage {
            Storage::F32 => transpose::<f32, TILE>(cast_slice(source), cast_slice_mut(out)),
            Storage::Bf16 => {
                // Eight bytes hold a block of two outputs by two inputs: move the blocks, then turn each one.
                transpose::<u64, { TILE / 2 }>(cast_slice(source), cast_slice_mut(out));
                for block in cast_slice_mut::<_, u64>(out) {
                    let differing = (*block ^ (*block >> 16)) & 0xffff_0000;
                    *block ^= differing | (differing << 16);
                }
            }
        }
    }
}

/// Lays out each panel's rows side by side, `N` values of a row at a time.
fn interleave<T: Pod + Sync, const N: usize>(values: &[T], columns: usize, lines: &mut [Line], panel_lines: usize) {
    lines.par_chunks_mut(panel_lines).zip(values.par_chunks(TILE * columns)).for_each(|(panel, rows)| {
        let (steps, _) = cast_slice_mut::<_, T>(panel).as_chunks_mut::<N>();
        for (lane, row) in rows.chunks(columns).enumerate() {
            let (whole, rest) = row.as_chunks::<N>();
            for (step, values) in whole.iter().enumerate() {
                steps[step * TILE + lane] = *values;
            }
            if !rest.is_empty() {
                steps[whole.len() * TILE + lane][..rest.len()].copy_from_slice(rest);
            }
        }
    });
}

#[inline(always)]
fn transpose<T: Copy, const N: usize>(source: &[T], out: &mut [T]) {
    let (source, out) = (&source[..N * N], &mut out[..N * N]);
    for row in 0..N {
        for column in 0..N {
            out[row * N + column] = source[column * N + row];
        }
    }
}
