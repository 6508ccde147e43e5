//! A frozen matrix in the order in which the product reads it. One layout serves every instruction set.
//!
//! The matrix is padded with zeros and cut into tiles of 32 by 32. A panel is the tiles of 32 outputs, one after the
//! other. Within a tile the 32 outputs lie side by side, four bytes of each at a time: one input in f32, a pair in
//! bf16, or four in int8.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::bf16;

use super::fresh::in_large_pages;
use super::simd::{Line, Simd};
use crate::backend::{HostData, HostMatrix, WeightDtype};

pub const TILE: usize = 32;

pub struct Packed {
    pub outputs: usize,
    pub inputs: usize,
    pub storage: WeightDtype,
    pub lines: Vec<Line>,
    /// Of each output, in int8.
    pub scales: Vec<f32>,
}

pub const fn tile_lines(storage: WeightDtype) -> usize {
    match storage {
        WeightDtype::F32 => 2 * TILE,
        WeightDtype::Bf16 => TILE,
        WeightDtype::Int8 => TILE / 2,
    }
}

impl Packed {
    pub fn new(matrix: HostMatrix, storage: WeightDtype) -> Self {
        let (outputs, inputs) = (matrix.rows, matrix.columns);
        let (lines, scales) = match storage {
            WeightDtype::Int8 => {
                let (bytes, scales) = matrix.quantize_int8();
                (interleave::<i8, 4>(&bytes, inputs, storage), scales)
            }
            _ => match matrix.cast(storage).values {
                HostData::F32(values) => (interleave::<f32, 1>(&values, inputs, storage), Vec::new()),
                HostData::Bf16(values) => (interleave::<bf16, 2>(&values, inputs, storage), Vec::new()),
            },
        };
        Self { outputs, inputs, storage, lines, scales }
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
                WeightDtype::F32 => cast_slice::<_, [f32; TILE]>(panel)[input][lane],
                WeightDtype::Bf16 => cast_slice::<_, [[bf16; 2]; TILE]>(panel)[input / 2][lane][input % 2].to_f32(),
                WeightDtype::Int8 => {
                    f32::from(cast_slice::<_, [[i8; 4]; TILE]>(panel)[input / 4][lane][input % 4]) * self.scales[row]
                }
            };
        }
    }

    /// Writes the tile that the transposed matrix would have, so that no second copy is kept for the backward pass.
    #[inline(always)]
    pub fn transpose_tile<S: Simd>(&self, simd: S, panel: usize, tile: usize, out: &mut [Line]) {
        let source = &self.lines[self.tile_start(panel, tile)..][..tile_lines(self.storage)];
        match self.storage {
            WeightDtype::F32 => turn::<S, 1>(simd, source, out),
            WeightDtype::Bf16 => turn::<S, 2>(simd, source, out),
            WeightDtype::Int8 => turn::<S, 4>(simd, source, out),
        }
    }
}

/// Lays out each panel's rows side by side, `N` values of a row at a time.
fn interleave<T: Pod + Sync, const N: usize>(values: &[T], columns: usize, storage: WeightDtype) -> Vec<Line> {
    let (panels, panel_lines) = (values.len().div_ceil(TILE * columns), columns.div_ceil(TILE) * tile_lines(storage));
    in_large_pages(panels * panel_lines, panel_lines, |index, panel: &mut [Line]| {
        let (steps, _) = cast_slice_mut::<_, T>(panel).as_chunks_mut::<N>();
        for (lane, row) in values[index * TILE * columns..].chunks(columns).take(TILE).enumerate() {
            let (whole, rest) = row.as_chunks::<N>();
            for (step, values) in steps.as_chunks_mut::<TILE>().0.iter_mut().zip(whole) {
                step[lane] = *values;
            }
            if !rest.is_empty() {
                steps[whole.len() * TILE + lane][..rest.len()].copy_from_slice(rest);
            }
        }
    })
}

/// Transposes a tile that has `N` inputs in each four bytes. `N` neighbouring outputs with those inputs are a square, so
/// the squares change places and each is turned over. That is done 16 bytes at a time.
#[inline(always)]
fn turn<S: Simd, const N: usize>(simd: S, source: &[Line], out: &mut [Line]) {
    let (source, out) =
        (&cast_slice::<_, [[u32; 4]; 8]>(source)[..TILE / N], &mut cast_slice_mut::<_, [[u32; 4]; 8]>(out)[..TILE / N]);
    let steps = 4 / N;
    for row in 0..8 {
        for column in 0..8 {
            let mut pieces = [[0; 4]; 4];
            for step in 0..steps {
                pieces[step] = source[row * steps + step][column];
            }
            let pieces = simd.turn::<N>(pieces);
            for step in 0..steps {
                out[column * steps + step][row] = pieces[step];
            }
        }
    }
}
