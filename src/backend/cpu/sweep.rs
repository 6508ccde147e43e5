//! The innermost loops of a product: a few rows of activations against the tiles of one panel.

use std::hint::black_box;

use bytemuck::{cast_slice, cast_slice_mut};

use super::fresh::{Canvas, padded};
use super::packed::{TILE, tile_lines};
use super::simd::{LANES, Line, Simd, prefetch};
use crate::backend::WeightDtype;
use crate::backend::matrix::quantise;

/// How a step of the sum is computed.
pub const F32: u8 = 0;
/// Weights are widened from bf16, and activations stay f32.
pub const WIDENED: u8 = 1;
/// Activations are rounded to bf16 too, for the processor's own dot product.
pub const PAIRED: u8 = 2;
/// Activations are rounded to bytes, with a scale for each tile, within which the sum is exact.
pub const BYTES: u8 = 3;

/// In a line of bytes, the lanes after them: their scale, and what cancels the offset of unsigned weights.
const SCALE_LANE: usize = TILE / 4;
const OFFSET_LANE: usize = SCALE_LANE + 1;

/// So few rows wait only for memory, which is fastest when it is asked for every line, in order and just in time.
const STREAMING_ROWS: usize = 2;

/// Lines that a tile's worth of one row of activations takes.
pub const fn row_lines(mode: u8) -> usize {
    if mode == PAIRED || mode == BYTES { 1 } else { 2 }
}

#[inline(always)]
pub fn pack_values<const MODE: u8>(values: [f32; TILE], lines: &mut [Line]) {
    match MODE {
        PAIRED => cast_slice_mut(lines).iter_mut().zip(values).for_each(|(out, value)| *out = round_to_bf16(value)),
        BYTES => {
            let mut bytes = [0; TILE];
            lines[0].0[SCALE_LANE] = quantise(&values, &mut bytes);
            lines[0].0[OFFSET_LANE] = bytemuck::cast(-128 * bytes.iter().map(|&byte| i32::from(byte)).sum::<i32>());
            cast_slice_mut(lines)[..TILE].copy_from_slice(&bytes);
        }
        _ => cast_slice_mut(lines).copy_from_slice(&values),
    }
}

/// To the nearest bf16, ties to even. Unlike `half`'s conversion it has no branch, so it vectorises.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16
}

/// One strip of activations against consecutive tiles of one panel.
pub struct Sweep<'a> {
    pub activations: &'a [Line],
    pub weights: &'a [Line],
    /// Of each output, if the weights are integers.
    pub scales: &'a [f32; TILE],
    pub ahead: *const Line,
    pub ahead_stride: usize,
    /// The row and the column of its first output.
    pub corner: [usize; 2],
    /// If so the sums begin at `start`, a matrix with its width, and otherwise at what the canvas has.
    pub is_first: bool,
    pub start: Option<(&'a [f32], usize)>,
    pub canvas: &'a Canvas,
}

/// `R` rows by `C` vectors of sums, which are meant to stay in registers.
type Sums<S, const R: usize, const C: usize> = [[<S as Simd>::Vector; C]; R];

impl Sweep<'_> {
    /// # Safety
    /// This thread must have the outputs to itself, and must have written them unless the sweep is the first.
    pub unsafe fn add<S: Simd, const MODE: u8>(&self, simd: S, rows: usize) {
        // Integer sums need registers of their own.
        let (most, mut row) = (if MODE == BYTES { S::ROWS / 2 } else { S::ROWS }, 0);
        while row < rows {
            // SAFETY: as the caller promises.
            row += unsafe {
                match rows - row {
                    12.. if most >= 12 => self.rows::<S, MODE, 12>(simd, row),
                    8.. if most >= 8 => self.rows::<S, MODE, 8>(simd, row),
                    6.. if most >= 6 => self.rows::<S, MODE, 6>(simd, row),
                    4.. if most >= 4 => self.rows::<S, MODE, 4>(simd, row),
                    3.. if most >= 3 => self.rows::<S, MODE, 3>(simd, row),
                    2.. if most >= 2 => self.rows::<S, MODE, 2>(simd, row),
                    _ => self.rows::<S, MODE, 1>(simd, row),
                }
            };
        }
    }

    /// Does `R` rows from `row` on, and returns `R`.
    ///
    /// # Safety
    /// As for [`Self::add`].
    #[inline(never)]
    unsafe fn rows<S: Simd, const MODE: u8, const R: usize>(&self, simd: S, row: usize) -> usize {
        simd.enable(
            #[inline(always)]
            // SAFETY: as the caller promises.
            || unsafe {
                if S::WIDE || R == 1 || (R == 2 && MODE != BYTES && S::ROWS >= 6) {
                    self.block::<S, MODE, R, 2>(simd, row, 0);
                } else {
                    self.block::<S, MODE, R, 1>(simd, row, 0);
                    self.block::<S, MODE, R, 1>(simd, row, 1);
                }
            },
        );
        R
    }

    /// # Safety
    /// As for [`Self::add`].
    #[inline(always)]
    unsafe fn block<S: Simd, const MODE: u8, const R: usize, const C: usize>(&self, simd: S, row: usize, half: usize) {
        let (first_row, first_column) = (self.corner[0] + row, self.corner[1] + half * LANES);
        // The edges pass through memory, so that their rare slow cases cost the loop no register.
        let mut edge = [[[0.0; LANES]; C]; R];
        if !self.is_first || self.start.is_some() {
            for (row, edge) in (first_row..).zip(&mut edge) {
                for (column, edge) in (first_column..).step_by(LANES).zip(edge) {
                    *edge = match self.start.filter(|_| self.is_first) {
                        Some((start, width)) => padded(start[row * width..][..width].get(column..).unwrap_or_default()),
                        // SAFETY: an earlier sweep of this thread wrote it.
                        None => unsafe { self.canvas.read(row, column) },
                    };
                }
            }
        }
        let edge = black_box(&mut edge);
        let mut sums = [[simd.splat(0.0); C]; R];
        for r in 0..if MODE == BYTES { 0 } else { R } {
            for c in 0..C {
                sums[r][c] = simd.load(&edge[r][c]);
            }
        }

        let lines =
            tile_lines([WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Bf16, WeightDtype::Int8][MODE as usize]);
        let tiles = self.activations.chunks_exact(S::ROWS * row_lines(MODE)).zip(self.weights.chunks_exact(lines));
        // Where the panel is swept in halves, each asks for its own part of the next.
        let mut ahead = self.ahead.wrapping_add(if MODE == BYTES { 0 } else { half * LANES });
        for (x, weights) in tiles {
            let x = cast_slice(&x[row * row_lines(MODE)..][..R * row_lines(MODE)]);
            let weights = &weights[usize::from(half > 0)..][..lines - 2 + C];
            match MODE {
                BYTES => add_bytes::<S, R, C>(simd, &mut sums, x, weights, ahead),
                _ => add_floats::<S, MODE, R, C>(simd, &mut sums, x, weights, ahead),
            }
            ahead = ahead.wrapping_add(self.ahead_stride);
        }

        for r in 0..R {
            for c in 0..C {
                let scales = simd.load(&self.scales.as_chunks().0[(half + c) % 2]);
                edge[r][c] = simd.store(if MODE == BYTES {
                    simd.mul_add(sums[r][c], scales, simd.load(&edge[r][c]))
                } else {
                    sums[r][c]
                });
            }
        }
        for (row, edge) in (first_row..).zip(black_box(edge)) {
            for (column, edge) in (first_column..).step_by(LANES).zip(edge) {
                // SAFETY: this thread has the outputs to itself.
                unsafe { self.canvas.write(row, column, *edge) };
            }
        }
    }
}

/// Asks for the lines that follow those of a tile's `step` by a kilobyte.
#[inline(always)]
fn stream(weights: &[Line], step: usize, lines: usize) {
    for line in 0..lines {
        prefetch::<true>(weights.as_ptr().wrapping_add(16 + step * lines + line));
    }
}

/// One tile in floats. `weights` has two lines for each step, of which the first `C` are used.
#[inline(always)]
fn add_floats<S: Simd, const MODE: u8, const R: usize, const C: usize>(
    simd: S,
    sums: &mut Sums<S, R, C>,
    x: &[f32],
    weights: &[Line],
    ahead: *const Line,
) {
    // Sixteen registers have none to spare for a pair of weights, so the compiler must not see that it is read twice.
    let again = if MODE == WIDENED && !S::WIDE { &black_box(weights)[..weights.len()] } else { weights };
    for pair in 0..TILE / 2 {
        match R {
            ..=STREAMING_ROWS => stream(weights, pair, if MODE == F32 { 4 } else { 2 }),
            _ => prefetch::<false>(ahead.wrapping_add(pair)),
        }
        for part in 0..if MODE == PAIRED { 1 } else { 2 } {
            let mut w = [simd.splat(0.0); C];
            for (c, w) in w.iter_mut().enumerate() {
                *w = match (MODE, part) {
                    (F32, _) => simd.load(&weights[4 * pair + 2 * part + c].0),
                    (WIDENED, 0) => simd.first(simd.load(&weights[2 * pair + c].0)),
                    (WIDENED, _) => simd.second(simd.load(&again[2 * pair + c].0)),
                    _ => simd.load(&weights[2 * pair + c].0),
                };
            }
            let input = if MODE == PAIRED { pair } else { 2 * pair + part };
            for (r, sums) in sums.iter_mut().enumerate() {
                let x = simd.splat(x[r * row_lines(MODE) * LANES + input]);
                for (sum, w) in sums.iter_mut().zip(w) {
                    *sum = if MODE == PAIRED { simd.dot_pairs(w, x, *sum) } else { simd.mul_add(w, x, *sum) };
                }
            }
        }
    }
}

/// One tile in integers.
#[inline(always)]
fn add_bytes<S: Simd, const R: usize, const C: usize>(
    simd: S,
    sums: &mut Sums<S, R, C>,
    x: &[f32],
    weights: &[Line],
    ahead: *const Line,
) {
    let mut exact = [[simd.splat(0.0); C]; R];
    for (r, exact) in exact.iter_mut().enumerate().filter(|_| S::UNSIGNED_WEIGHTS) {
        *exact = [simd.splat(x[r * LANES + OFFSET_LANE]); C];
    }
    for quad in 0..TILE / 4 {
        if R <= STREAMING_ROWS {
            stream(weights, quad, 2);
        } else {
            prefetch::<false>(ahead.wrapping_add(2 * quad));
            prefetch::<false>(ahead.wrapping_add(2 * quad + 1));
        }
        for (r, exact) in exact.iter_mut().enumerate() {
            let x = simd.splat(x[r * LANES + quad]);
            for (c, exact) in exact.iter_mut().enumerate() {
                *exact = simd.dot_quads(simd.load(&weights[2 * quad + c].0), x, *exact);
            }
        }
    }
    for (r, (sums, exact)) in sums.iter_mut().zip(exact).enumerate() {
        let scale = simd.splat(x[r * LANES + SCALE_LANE]);
        for (sum, exact) in sums.iter_mut().zip(exact) {
            *sum = simd.mul_add(simd.to_float(exact), scale, *sum);
        }
    }
}
