//! The microkernel for f32 and bf16 weights, whose sums are f32 throughout.
//!
//! The const parameters give the block of outputs that is accumulated in registers: `R` rows by `C` vectors. A panel
//! is two vectors wide, so `C` is 2 for a whole panel and 1 for a half.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::compute_mode::{BF16_NATIVE, BF16_UPCAST, ComputeMode, F32, lines_per_row, pack_activations, weight_dtype};
use super::kernel::{
    GemmKernel, InitialSums, MAX_STREAMING_ROWS, MIN_PREFETCHING_ROWS, Operands, for_row_blocks, prefetch_streaming,
};
use super::product::Gemm;
use crate::backend::cpu::packed_weight::{TILE, lines_per_tile};
use crate::backend::cpu::simd::{CacheLine, LANES, Simd, prefetch_l1, prefetch_l2};

/// How far ahead of their use a block of [`MIN_PREFETCHING_ROWS`] prefetches the activations.
const ACTIVATION_DISTANCE_TILES: usize = 2;

/// `R` rows by `C` vectors of sums, which are meant to stay in registers.
type Accumulators<S, const R: usize, const C: usize> = [[<S as Simd>::Vector; C]; R];

#[derive(Clone, Copy)]
pub struct FloatKernel<S, const MODE: ComputeMode>(pub S);

impl<S: Simd, const MODE: ComputeMode> GemmKernel for FloatKernel<S, MODE> {
    type Simd = S;
    type Packed = CacheLine;
    const STRIP_ROWS: usize = S::GEMM_ROWS;

    fn simd(self) -> S {
        self.0
    }

    fn strip_len(num_tiles: usize) -> usize {
        num_tiles * S::GEMM_ROWS * lines_per_row(MODE)
    }

    /// A strip is `[tile][row][lines_per_row]`, so that the innermost loop reads all its rows from one address.
    fn pack_strip(self, gemm: &Gemm, x: &[f32], rows: Range<usize>, strip: &mut [CacheLine]) {
        self.0.enable(
            #[inline(always)]
            || {
                for (row_in_strip, row) in rows.enumerate() {
                    let inputs = gemm.input_row(x, row);
                    for (tile, lines) in strip.chunks_exact_mut(Self::strip_len(1)).enumerate() {
                        let out = &mut lines[row_in_strip * lines_per_row(MODE)..][..lines_per_row(MODE)];
                        pack_activations::<MODE>(cast(inputs.tile(self.0, tile)), out);
                    }
                }
            },
        );
    }

    unsafe fn multiply(self, operands: &Operands<CacheLine>, num_rows: usize) {
        // SAFETY: as the caller promises.
        unsafe { for_row_blocks!(self.multiply_rows(operands), num_rows, S::GEMM_ROWS) }
    }
}

impl<S: Simd, const MODE: ComputeMode> FloatKernel<S, MODE> {
    /// Computes `R` rows of the strip from `row` on, and returns `R`.
    ///
    /// # Safety
    /// The conditions of [`GemmKernel::multiply`] must hold.
    #[inline(never)]
    unsafe fn multiply_rows<const R: usize>(self, operands: &Operands<CacheLine>, row: usize) -> usize {
        self.0.enable(
            #[inline(always)]
            // SAFETY: as the caller promises.
            || unsafe {
                let whole_panel_fits = S::WIDE_REGISTERS || R == 1 || (R == 2 && S::GEMM_ROWS >= 6);
                if whole_panel_fits {
                    self.multiply_block::<R, 2>(operands, row, 0);
                } else {
                    self.multiply_block::<R, 1>(operands, row, 0);
                    self.multiply_block::<R, 1>(operands, row, 1);
                }
            },
        );
        R
    }

    /// Computes `R` rows by `C` vectors, from `row` of the strip and from `half` (0 or 1) of the panel.
    ///
    /// # Safety
    /// The conditions of [`GemmKernel::multiply`] must hold.
    #[inline(always)]
    unsafe fn multiply_block<const R: usize, const C: usize>(
        self,
        operands: &Operands<CacheLine>,
        row: usize,
        half: usize,
    ) {
        let simd = self.0;
        let first_row = operands.first_row + row;
        let first_column = operands.first_column + half * LANES;

        // The sums enter and leave through this buffer, which `black_box` keeps in memory. That way the rare slow
        // cases at the edges of the matrix cost the main loop no register.
        let mut staging = [[[0.0; LANES]; C]; R];
        if !matches!(operands.initial_sums, InitialSums::Zero) {
            for (row, vectors) in (first_row..).zip(&mut staging) {
                for (column, vector) in (first_column..).step_by(LANES).zip(vectors) {
                    // SAFETY: as the caller promises.
                    *vector = unsafe { operands.initial_sums(row, column) };
                }
            }
        }
        if R >= MIN_PREFETCHING_ROWS {
            operands.prefetch_output(first_row..first_row + R);
        }
        let staging = black_box(&mut staging);
        let mut sums = [[simd.splat(0.0); C]; R];
        for r in 0..R {
            for c in 0..C {
                sums[r][c] = simd.load(&staging[r][c]);
            }
        }

        let tile_lines = lines_per_tile(weight_dtype(MODE));
        let activation_tiles = operands.activations.chunks_exact(S::GEMM_ROWS * lines_per_row(MODE));
        // Where the panel is computed in halves, each half prefetches its own part of the next panel.
        let mut prefetch = operands.prefetch_start.wrapping_add(half * LANES);
        for (x, weights) in activation_tiles.zip(operands.weights.chunks_exact(tile_lines)) {
            if R >= MIN_PREFETCHING_ROWS {
                for line in 0..R * lines_per_row(MODE) {
                    prefetch_l1(x.as_ptr().wrapping_add(ACTIVATION_DISTANCE_TILES * x.len() + line));
                }
            }
            let x = cast_slice(&x[row * lines_per_row(MODE)..][..R * lines_per_row(MODE)]);
            // The lines of the two halves alternate, so the second half starts one line later.
            let weights = &weights[usize::from(half > 0)..][..tile_lines - 2 + C];
            accumulate_tile::<S, MODE, R, C>(simd, &mut sums, x, weights, prefetch);
            prefetch = prefetch.wrapping_add(operands.prefetch_stride);
        }

        for r in 0..R {
            for c in 0..C {
                staging[r][c] = simd.store(sums[r][c]);
            }
        }
        for (row, vectors) in (first_row..).zip(black_box(staging)) {
            for (column, vector) in (first_column..).step_by(LANES).zip(vectors) {
                // SAFETY: this thread has the outputs to itself.
                unsafe { operands.output.write(row, column, *vector) };
            }
        }
    }
}

/// Adds one tile's products to `sums`, in f32 or bf16, two inputs at a time.
///
/// `weights` has two lines for each word of inputs, of which the first `C` are used.
#[inline(always)]
fn accumulate_tile<S: Simd, const MODE: ComputeMode, const R: usize, const C: usize>(
    simd: S,
    sums: &mut Accumulators<S, R, C>,
    x: &[f32],
    weights: &[CacheLine],
    prefetch: *const CacheLine,
) {
    // Sixteen registers have none to spare for a pair of bf16 weights, so the pair is loaded once for each of its
    // values. The compiler must not see that the two loads are the same.
    let weights_reloaded =
        if MODE == BF16_UPCAST && !S::WIDE_REGISTERS { &black_box(weights)[..weights.len()] } else { weights };
    // The native bf16 instruction takes both inputs of a pair in one step.
    let steps_per_pair = if MODE == BF16_NATIVE { 1 } else { 2 };
    for pair in 0..TILE / 2 {
        if R <= MAX_STREAMING_ROWS {
            prefetch_streaming(weights, pair, if MODE == F32 { 4 } else { 2 });
        } else {
            prefetch_l2(prefetch.wrapping_add(pair));
        }
        for step in 0..steps_per_pair {
            let mut w = [simd.splat(0.0); C];
            for (c, w) in w.iter_mut().enumerate() {
                *w = match MODE {
                    F32 => simd.load(&weights[4 * pair + 2 * step + c].0),
                    BF16_UPCAST if step == 0 => simd.low_bf16(simd.load(&weights[2 * pair + c].0)),
                    BF16_UPCAST => simd.high_bf16(simd.load(&weights_reloaded[2 * pair + c].0)),
                    _ => simd.load(&weights[2 * pair + c].0),
                };
            }
            let lane = if MODE == BF16_NATIVE { pair } else { 2 * pair + step };
            for (r, row_sums) in sums.iter_mut().enumerate() {
                let x = simd.splat(x[r * lines_per_row(MODE) * LANES + lane]);
                for (sum, w) in row_sums.iter_mut().zip(w) {
                    *sum = if MODE == BF16_NATIVE { simd.dot_bf16(w, x, *sum) } else { simd.mul_add(w, x, *sum) };
                }
            }
        }
    }
}
