//! Products of activations with a packed matrix or its transpose: how the work is laid out and divided.
//!
//! Each output is one f32 sum, taken over the inputs in order. Threads and blocks only divide the outputs, so a row's
//! result has the same bits alone or in a batch, on any number of threads.

use std::ops::Range;

use rayon::prelude::*;

use super::fresh::{Canvas, in_shares, padded};
use super::packed::{Packed, TILE, tile_lines};
use super::simd::{LANES, Line, Simd};
use super::sweep::{BYTES, F32, PAIRED, Sweep, WIDENED, pack_values, row_lines};
use crate::backend::WeightDtype;

/// Tiles of a panel that are multiplied in one sweep, so that they stay in the second-level cache.
const SWEEP_TILES: usize = 48;
/// Bytes of activations that one sweep goes through, so that they stay in the third.
const BLOCK_BYTES: usize = 2 << 20;
/// Multiplications below which waking another thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 16;
/// Lines of activations that make a thread's share of the packing worth its start.
const PACKED_SHARE: usize = 2048;

/// `start + x Wᵀ`, or `start + x W` when transposed.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub weight: &'a Packed,
    pub transposed: bool,
    /// A factor for each column of `x`, or for each of its values.
    pub scale: Option<&'a [f32]>,
    pub start: Option<&'a [f32]>,
}

impl Product<'_> {
    pub fn depth(&self) -> usize {
        if self.transposed { self.weight.outputs } else { self.weight.inputs }
    }

    pub fn width(&self) -> usize {
        if self.transposed { self.weight.inputs } else { self.weight.outputs }
    }

    pub fn of<S: Simd>(&self, simd: S, x: &[f32]) -> Vec<f32> {
        match self.weight.storage {
            WeightDtype::F32 => self.run::<S, F32>(simd, x),
            WeightDtype::Bf16 if S::NATIVE_BF16 => self.run::<S, PAIRED>(simd, x),
            WeightDtype::Bf16 => self.run::<S, WIDENED>(simd, x),
            WeightDtype::Int8 => self.run::<S, BYTES>(simd, x),
        }
    }

    fn run<S: Simd, const MODE: u8>(&self, simd: S, x: &[f32]) -> Vec<f32> {
        let (rows, tiles, panels) = (x.len() / self.depth(), self.depth().div_ceil(TILE), self.width().div_ceil(TILE));
        let (strips, strip_lines) = (rows.div_ceil(S::ROWS), tiles * S::ROWS * row_lines(MODE));
        let share = PACKED_SHARE.div_ceil(strip_lines);
        let activations = in_shares(strips * strip_lines, share * strip_lines, |index, lines| {
            for (strip, lines) in (index * share..).zip(lines.chunks_mut(strip_lines)) {
                simd.enable(
                    #[inline(always)]
                    || self.pack_strip::<S, MODE>(x, strip * S::ROWS..rows.min((strip + 1) * S::ROWS), lines),
                );
            }
        });

        let swept_bytes = tiles.min(SWEEP_TILES) * S::ROWS * row_lines(MODE) * size_of::<Line>();
        let blocks = strips.div_ceil(BLOCK_BYTES / swept_bytes);
        let is_worth_sharing = x.len() * self.width() >= PARALLEL_WORK;
        // A few rows are bound by reading the weights, which goes best in long stretches.
        let groups = if is_worth_sharing { rayon::current_num_threads() * if rows > 4 { 9 } else { 1 } } else { 1 };
        let (groups, canvas) = (groups.min(panels), Canvas::new(rows, self.width()));
        let part = |whole: usize, parts: usize, index: usize| index * whole / parts..(index + 1) * whole / parts;
        (0..blocks * groups).into_par_iter().with_max_len(1).for_each(|task| {
            let (strips, panels) = (part(strips, blocks, task / groups), part(panels, groups, task % groups));
            // SAFETY: the tasks divide the strips and the panels among them.
            unsafe { self.compute::<S, MODE>(simd, &activations, rows, strips, panels, &canvas) };
        });
        // SAFETY: every strip was multiplied with every panel.
        unsafe { canvas.finish() }
    }

    /// Lays out up to `S::ROWS` rows tile by tile, so that the innermost loop reads them from one address.
    #[inline(always)]
    fn pack_strip<S: Simd, const MODE: u8>(&self, x: &[f32], rows: Range<usize>, strip: &mut [Line]) {
        let depth = self.depth();
        // The scale of an integer matrix's row is, in the transpose, that of an input.
        let of_weight = (MODE == BYTES && self.transposed).then_some(&self.weight.scales[..]);
        for (index, row) in rows.enumerate() {
            let (values, scale) =
                (&x[row * depth..][..depth], self.scale.map(|scale| &scale[row * depth % scale.len()..][..depth]));
            for tile in 0..depth.div_ceil(TILE) {
                let mut values: [f32; TILE] = padded(&values[tile * TILE..]);
                for scale in [scale, of_weight] {
                    let Some(scale) = scale else { continue };
                    let scale: [f32; TILE] = padded(&scale[tile * TILE..]);
                    values.iter_mut().zip(scale).for_each(|(value, scale)| *value *= scale);
                }
                pack_values::<MODE>(
                    values,
                    &mut strip[(tile * S::ROWS + index) * row_lines(MODE)..][..row_lines(MODE)],
                );
            }
        }
    }

    /// Writes the block of `canvas` that lies in these strips and panels.
    ///
    /// # Safety
    /// No other thread may be using that block.
    unsafe fn compute<S: Simd, const MODE: u8>(
        &self,
        simd: S,
        activations: &[Line],
        rows: usize,
        strips: Range<usize>,
        panels: Range<usize>,
        canvas: &Canvas,
    ) {
        let weight = self.weight;
        let (tiles, lines) = (self.depth().div_ceil(TILE), tile_lines(weight.storage));
        let strip_tile_lines = S::ROWS * row_lines(MODE);
        let mut turned = vec![Line::ZERO; if self.transposed { tiles.min(SWEEP_TILES) * lines } else { 0 }];
        for first in (0..tiles).step_by(SWEEP_TILES) {
            let count = SWEEP_TILES.min(tiles - first);
            for panel in panels.clone() {
                let (weights, next, next_stride) = if self.transposed {
                    simd.enable(
                        #[inline(always)]
                        || {
                            for (tile, out) in turned.chunks_mut(lines).take(count).enumerate() {
                                weight.transpose_tile(simd, first + tile, panel, out);
                            }
                        },
                    );
                    (&turned[..], weight.tile_start(first, panel + 1), weight.panel_lines())
                } else {
                    (&weight.lines[weight.tile_start(panel, first)..], weight.tile_start(panel + 1, first), lines)
                };
                let has_scales = MODE == BYTES && !self.transposed;
                let scales = if has_scales { padded(&weight.scales[panel * TILE..]) } else { [1.0; TILE] };
                for (index, strip) in strips.clone().enumerate() {
                    let sweep = Sweep {
                        activations: &activations[(strip * tiles + first) * strip_tile_lines..]
                            [..count * strip_tile_lines],
                        weights: &weights[..count * lines],
                        scales: &scales,
                        // Strips take turns to fetch the next panel, a part of each tile at a time.
                        ahead: weight.lines.as_ptr().wrapping_add(next + index * LANES % lines),
                        ahead_stride: next_stride,
                        corner: [strip * S::ROWS, panel * TILE],
                        is_first: first == 0,
                        start: self.start.map(|start| (start, self.width())),
                        canvas,
                    };
                    // SAFETY: the caller has the block to itself, and its first sweep came before any other.
                    unsafe { sweep.add::<S, MODE>(simd, S::ROWS.min(rows - strip * S::ROWS)) };
                }
            }
        }
    }
}
