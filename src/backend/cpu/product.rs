//! Products of activations with a packed matrix or its transpose.
//!
//! Each output is one f32 sum, taken over the inputs in order. Threads and blocks only divide the outputs, so a row's
//! result has the same bits alone or in a batch, on any number of threads.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::packed::{Packed, TILE, tile_lines};
use super::simd::{LANES, Line, Simd, prefetch};
use crate::backend::Storage;

/// Tiles of a panel that are multiplied in one sweep, so that they stay in the second-level cache.
const SWEEP_TILES: usize = 48;
/// Bytes of activations that stay in that cache beside them.
const BLOCK_BYTES: usize = 384 << 10;
/// Multiplications below which waking another thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 16;

/// How a step of the sum is computed.
const F32: u8 = 0;
/// Weights are widened from bf16, and activations stay f32.
const WIDENED: u8 = 1;
/// Activations are rounded to bf16 too, for the processor's own dot product.
const PAIRED: u8 = 2;

/// `x Wᵀ`, or `x W` when transposed.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub weight: &'a Packed,
    pub transposed: bool,
    /// A factor for each column of `x`, or for each of its values.
    pub scale: Option<&'a [f32]>,
}

/// A block of rows against a group of panels.
struct Task<'a> {
    activations: &'a [Line],
    panels: Range<usize>,
    /// The part of each output row that belongs to the panels.
    out: Vec<&'a mut [f32]>,
}

impl Product<'_> {
    pub fn depth(&self) -> usize {
        if self.transposed { self.weight.outputs } else { self.weight.inputs }
    }

    pub fn width(&self) -> usize {
        if self.transposed { self.weight.inputs } else { self.weight.outputs }
    }

    /// Adds the product to `out`.
    pub fn add_to<S: Simd>(&self, simd: S, x: &[f32], out: &mut [f32]) {
        match self.weight.storage {
            Storage::F32 => self.run::<S, F32>(simd, x, out),
            Storage::Bf16 if S::NATIVE_BF16 => self.run::<S, PAIRED>(simd, x, out),
            Storage::Bf16 => self.run::<S, WIDENED>(simd, x, out),
        }
    }

    fn run<S: Simd, const MODE: u8>(&self, simd: S, x: &[f32], out: &mut [f32]) {
        let (tiles, panels) = (self.depth().div_ceil(TILE), self.width().div_ceil(TILE));
        let strip_lines = tiles * S::ROWS * row_lines(MODE);
        let strips = x.len().div_ceil(S::ROWS * self.depth());
        let mut activations = vec![Line::ZERO; strips * strip_lines];
        activations
            .par_chunks_mut(strip_lines)
            .zip(x.par_chunks(S::ROWS * self.depth()))
            .enumerate()
            .with_min_len(4)
            .for_each(|(index, (strip, rows))| {
                simd.enable(
                    #[inline(always)]
                    || self.pack_strip::<S, MODE>(rows, index * S::ROWS, strip),
                )
            });

        let swept_bytes = tiles.min(SWEEP_TILES) * S::ROWS * row_lines(MODE) * size_of::<Line>();
        let block_strips = strips.div_ceil(strips.div_ceil(BLOCK_BYTES / swept_bytes));
        let groups = if x.len() * self.width() < PARALLEL_WORK { 1 } else { 4 * rayon::current_num_threads() };
        let group_panels = panels.div_ceil(groups);
        let mut tasks = Vec::new();
        let blocks = out.chunks_mut(block_strips * S::ROWS * self.width());
        for (activations, block) in activations.chunks(block_strips * strip_lines).zip(blocks) {
            let first_task = tasks.len();
            tasks.extend((0..panels).step_by(group_panels).map(|first| Task {
                activations,
                panels: first..panels.min(first + group_panels),
                out: Vec::with_capacity(block_strips * S::ROWS),
            }));
            for row in block.chunks_mut(self.width()) {
                for (task, part) in tasks[first_task..].iter_mut().zip(row.chunks_mut(group_panels * TILE)) {
                    task.out.push(part);
                }
            }
        }
        tasks.into_par_iter().with_max_len(1).for_each(|task| self.compute::<S, MODE>(simd, task));
    }

    /// Lays out up to `S::ROWS` rows tile by tile, so that the innermost loop reads them from one address.
    #[inline(always)]
    fn pack_strip<S: Simd, const MODE: u8>(&self, rows: &[f32], first_row: usize, strip: &mut [Line]) {
        for (row, values) in rows.chunks(self.depth()).enumerate() {
            let scale =
                self.scale.map(|scale| &scale[(first_row + row) * self.depth() % scale.len()..][..self.depth()]);
            for tile in 0..values.len().div_ceil(TILE) {
                let mut values: [f32; TILE] = padded(&values[tile * TILE..]);
                if let Some(scale) = scale {
                    let scale: [f32; TILE] = padded(&scale[tile * TILE..]);
                    values.iter_mut().zip(scale).for_each(|(value, scale)| *value *= scale);
                }
                let lines = &mut strip[(tile * S::ROWS + row) * row_lines(MODE)..][..row_lines(MODE)];
                if MODE == PAIRED {
                    cast_slice_mut(lines).iter_mut().zip(values).for_each(|(out, value)| *out = round_to_bf16(value));
                } else {
                    cast_slice_mut(lines).copy_from_slice(&values);
                }
            }
        }
    }

    fn compute<S: Simd, const MODE: u8>(&self, simd: S, mut task: Task) {
        let weight = self.weight;
        let (tiles, lines) = (self.depth().div_ceil(TILE), tile_lines(weight.storage));
        let strip_tile_lines = S::ROWS * row_lines(MODE);
        let mut turned = vec![Line::ZERO; if self.transposed { tiles.min(SWEEP_TILES) * lines } else { 0 }];
        for first in (0..tiles).step_by(SWEEP_TILES) {
            let count = SWEEP_TILES.min(tiles - first);
            for panel in task.panels.clone() {
                let (weights, next, next_stride) = if self.transposed {
                    simd.enable(
                        #[inline(always)]
                        || {
                            for (tile, out) in turned.chunks_mut(lines).take(count).enumerate() {
                                weight.transpose_tile(first + tile, panel, out);
                            }
                        },
                    );
                    (&turned[..], weight.tile_start(first, panel + 1), weight.panel_lines())
                } else {
                    (&weight.lines[weight.tile_start(panel, first)..], weight.tile_start(panel + 1, first), lines)
                };
                let strips = task.activations.chunks(tiles * strip_tile_lines).zip(task.out.chunks_mut(S::ROWS));
                for (index, (strip, out)) in strips.enumerate() {
                    let sweep = Sweep {
                        activations: &strip[first * strip_tile_lines..][..count * strip_tile_lines],
                        weights: &weights[..count * lines],
                        // Strips take turns to fetch the next panel, a part of each tile at a time.
                        ahead: weight.lines.as_ptr().wrapping_add(next + index * LANES % lines),
                        ahead_stride: next_stride,
                        column: (panel - task.panels.start) * TILE,
                    };
                    sweep.add_to::<S, MODE>(simd, out);
                }
            }
        }
    }
}

/// One strip of activations against consecutive tiles of one panel.
struct Sweep<'a> {
    activations: &'a [Line],
    weights: &'a [Line],
    ahead: *const Line,
    ahead_stride: usize,
    column: usize,
}

impl Sweep<'_> {
    fn add_to<S: Simd, const MODE: u8>(&self, simd: S, out: &mut [&mut [f32]]) {
        let mut row = 0;
        while row < out.len() {
            row += match out.len() - row {
                12.. if S::ROWS >= 12 => self.rows::<S, MODE, 12>(simd, row, out),
                8.. if S::ROWS >= 8 => self.rows::<S, MODE, 8>(simd, row, out),
                6.. if S::ROWS >= 6 => self.rows::<S, MODE, 6>(simd, row, out),
                4.. if S::ROWS >= 4 => self.rows::<S, MODE, 4>(simd, row, out),
                2.. => self.rows::<S, MODE, 2>(simd, row, out),
                _ => self.rows::<S, MODE, 1>(simd, row, out),
            };
        }
    }

    /// Does `R` rows from `row` on, and returns `R`.
    #[inline(never)]
    fn rows<S: Simd, const MODE: u8, const R: usize>(&self, simd: S, row: usize, out: &mut [&mut [f32]]) -> usize {
        let out = &mut out[row..row + R];
        simd.enable(
            #[inline(always)]
            || {
                if S::WIDE || R == 1 {
                    self.accumulate::<S, MODE, R, 2>(simd, row, 0, out);
                } else {
                    self.accumulate::<S, MODE, R, 1>(simd, row, 0, out);
                    self.accumulate::<S, MODE, R, 1>(simd, row, 1, out);
                }
            },
        );
        R
    }

    /// The innermost loop: `R` rows by `C` vectors of sums, held in registers.
    #[inline(always)]
    fn accumulate<S: Simd, const MODE: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        row: usize,
        half: usize,
        out: &mut [&mut [f32]],
    ) {
        let column = self.column + half * LANES;
        let mut edge = [[[0.0; LANES]; C]; R];
        for (edge, out) in edge.iter_mut().zip(&*out) {
            for (c, edge) in edge.iter_mut().enumerate() {
                *edge = padded(out.get(column + c * LANES..).unwrap_or_default());
            }
        }
        let mut sums = [[simd.splat(0.0); C]; R];
        for r in 0..R {
            for c in 0..C {
                sums[r][c] = simd.load(&edge[r][c]);
            }
        }

        let row_width = row_lines(MODE) * LANES;
        let lines = tile_lines(if MODE == F32 { Storage::F32 } else { Storage::Bf16 });
        let tiles = self.activations.chunks_exact(S::ROWS * row_lines(MODE)).zip(self.weights.chunks_exact(lines));
        let mut ahead = self.ahead;
        for (x, weights) in tiles {
            let x = &cast_slice::<_, f32>(x)[row * row_width..][..R * row_width];
            for pair in 0..TILE / 2 {
                prefetch(ahead.wrapping_add(pair));
                for part in 0..if MODE == PAIRED { 1 } else { 2 } {
                    let step = if MODE == F32 { 2 * pair + part } else { pair };
                    let mut w = [simd.splat(0.0); C];
                    for (c, w) in w.iter_mut().enumerate() {
                        let stored = simd.load(&weights[2 * step + half + c].0);
                        *w = match (MODE, part) {
                            (WIDENED, 0) => simd.first(stored),
                            (WIDENED, _) => simd.second(stored),
                            _ => stored,
                        };
                    }
                    let input = if MODE == PAIRED { pair } else { 2 * pair + part };
                    for (r, sums) in sums.iter_mut().enumerate() {
                        let x = simd.splat(x[r * row_width + input]);
                        for (sum, w) in sums.iter_mut().zip(w) {
                            *sum = if MODE == PAIRED { simd.dot_pairs(w, x, *sum) } else { simd.mul_add(w, x, *sum) };
                        }
                    }
                }
            }
            ahead = ahead.wrapping_add(self.ahead_stride);
        }

        for r in 0..R {
            for c in 0..C {
                edge[r][c] = simd.store(sums[r][c]);
            }
        }
        for (edge, out) in edge.iter().zip(out) {
            for (c, edge) in edge.iter().enumerate() {
                copy_clipped(edge, out.get_mut(column + c * LANES..).unwrap_or_default());
            }
        }
    }
}

/// Lines that a tile's worth of one row of activations takes.
const fn row_lines(mode: u8) -> usize {
    if mode == PAIRED { 1 } else { 2 }
}

/// To the nearest bf16, ties to even. Unlike `half`'s conversion it has no branch, so it vectorises.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16
}

/// The first `N` values, followed by zeros if there are fewer.
#[inline(always)]
pub fn padded<const N: usize>(values: &[f32]) -> [f32; N] {
    if let Some(whole) = values.first_chunk() {
        return *whole;
    }
    let mut padded = [0.0; N];
    padded[..values.len()].copy_from_slice(values);
    padded
}

/// Copies as many of the values as `out` has room for.
#[inline(always)]
pub fn copy_clipped(values: &[f32; LANES], out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = *values,
        None => out.copy_from_slice(&values[..out.len()]),
    }
}
