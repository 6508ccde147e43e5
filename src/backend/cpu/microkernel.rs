//! The innermost loops of the GEMM: one strip of activations against consecutive tiles of one panel.
//!
//! The const parameters give the block of outputs that is accumulated in registers: `R` rows by `C` vectors. A panel
//! is two vectors wide, so `C` is 2 for a whole panel and 1 for a half.

use std::hint::black_box;

use bytemuck::cast_slice;

use super::buffer::{SharedOutput, zero_padded};
use super::compute_mode::{
    BF16_NATIVE, BF16_UPCAST, ComputeMode, F32, INT8, OFFSET_LANE, SCALE_LANE, lines_per_row, weight_dtype,
};
use super::packed_weight::{TILE, lines_per_tile};
use super::simd::{CacheLine, LANES, Simd, prefetch_l1, prefetch_l2};

/// A product of up to this many rows waits only for memory. That is fastest when every line is prefetched, in order
/// and just in time.
const MAX_STREAMING_ROWS: usize = 2;
/// How far ahead of their use such a product prefetches the weights: one kilobyte.
const STREAMING_DISTANCE_LINES: usize = 16;
/// A block of so many rows, which only AVX-512 has registers for, outruns the processor's own prefetching.
const MIN_PREFETCHING_ROWS: usize = 8;
/// How far ahead of their use such a block prefetches the activations.
const ACTIVATION_DISTANCE_TILES: usize = 2;

/// What the microkernel adds its products to.
#[derive(Clone, Copy)]
pub enum InitialSums<'a> {
    Zero,
    /// A row-major matrix of the output's shape.
    Addend {
        values: &'a [f32],
        width: usize,
    },
    /// What the earlier blocks of the depth have left in the output.
    Output,
}

/// The arguments of one call of the microkernel.
pub struct Microkernel<'a> {
    /// The strip, as `[tile][row][lines_per_row]`.
    pub activations: &'a [CacheLine],
    /// The same tiles of the panel, as `[tile][lines_per_tile]`.
    pub weights: &'a [CacheLine],
    /// The factor of each of the panel's outputs. Only int8 uses it.
    pub output_scales: &'a [f32; TILE],
    /// The weights that are prefetched while the first tile is multiplied. The address need not be valid.
    pub prefetch_start: *const CacheLine,
    /// The number of lines by which the prefetch advances with each tile.
    pub prefetch_stride: usize,
    /// The row of the output at which the strip starts.
    pub first_row: usize,
    /// The column of the output at which the panel starts.
    pub first_column: usize,
    pub initial_sums: InitialSums<'a>,
    pub output: &'a SharedOutput,
}

/// `R` rows by `C` vectors of sums, which are meant to stay in registers.
type Accumulators<S, const R: usize, const C: usize> = [[<S as Simd>::Vector; C]; R];

impl Microkernel<'_> {
    /// Computes the first `num_rows` rows of the strip, as many at a time as the registers hold.
    ///
    /// # Safety
    /// This thread must have these outputs to itself. With [`InitialSums::Output`] it must have written them before.
    pub unsafe fn run<S: Simd, const MODE: ComputeMode>(&self, simd: S, num_rows: usize) {
        // In int8 the integer sums need registers of their own.
        let max_rows = if MODE == INT8 { S::GEMM_ROWS / 2 } else { S::GEMM_ROWS };
        let mut row = 0;
        while row < num_rows {
            // SAFETY: as the caller promises.
            row += unsafe {
                match num_rows - row {
                    12.. if max_rows >= 12 => self.run_rows::<S, MODE, 12>(simd, row),
                    8.. if max_rows >= 8 => self.run_rows::<S, MODE, 8>(simd, row),
                    6.. if max_rows >= 6 => self.run_rows::<S, MODE, 6>(simd, row),
                    4.. if max_rows >= 4 => self.run_rows::<S, MODE, 4>(simd, row),
                    3.. if max_rows >= 3 => self.run_rows::<S, MODE, 3>(simd, row),
                    2.. if max_rows >= 2 => self.run_rows::<S, MODE, 2>(simd, row),
                    _ => self.run_rows::<S, MODE, 1>(simd, row),
                }
            };
        }
    }

    /// Computes `R` rows of the strip from `row` on, and returns `R`.
    ///
    /// # Safety
    /// The conditions of [`Self::run`] must hold.
    #[inline(never)]
    unsafe fn run_rows<S: Simd, const MODE: ComputeMode, const R: usize>(&self, simd: S, row: usize) -> usize {
        simd.enable(
            #[inline(always)]
            // SAFETY: as the caller promises.
            || unsafe {
                let whole_panel_fits = S::WIDE_REGISTERS || R == 1 || (R == 2 && MODE != INT8 && S::GEMM_ROWS >= 6);
                if whole_panel_fits {
                    self.run_block::<S, MODE, R, 2>(simd, row, 0);
                } else {
                    self.run_block::<S, MODE, R, 1>(simd, row, 0);
                    self.run_block::<S, MODE, R, 1>(simd, row, 1);
                }
            },
        );
        R
    }

    /// Computes `R` rows by `C` vectors, from `row` of the strip and from `half` (0 or 1) of the panel.
    ///
    /// # Safety
    /// The conditions of [`Self::run`] must hold.
    #[inline(always)]
    unsafe fn run_block<S: Simd, const MODE: ComputeMode, const R: usize, const C: usize>(
        &self,
        simd: S,
        row: usize,
        half: usize,
    ) {
        let first_row = self.first_row + row;
        let first_column = self.first_column + half * LANES;

        // The sums enter and leave through this buffer, which `black_box` keeps in memory. That way the rare slow
        // cases at the edges of the matrix cost the main loop no register.
        let mut staging = [[[0.0; LANES]; C]; R];
        if !matches!(self.initial_sums, InitialSums::Zero) {
            for (row, vectors) in (first_row..).zip(&mut staging) {
                for (column, vector) in (first_column..).step_by(LANES).zip(vectors) {
                    *vector = if let InitialSums::Addend { values, width } = self.initial_sums {
                        zero_padded(values[row * width..][..width].get(column..).unwrap_or_default())
                    } else {
                        // SAFETY: an earlier call on this thread wrote it.
                        unsafe { self.output.read(row, column) }
                    };
                }
            }
        }
        if R >= MIN_PREFETCHING_ROWS {
            // The rows of the output lie far apart, and each would miss the cache when it is written.
            for row in first_row..first_row + R {
                for line in 0..=C {
                    self.output.prefetch(row, first_column + line * LANES);
                }
            }
        }
        let staging = black_box(&mut staging);
        let mut sums = [[simd.splat(0.0); C]; R];
        // In int8 the initial sums are added at the end, since the weights' scales must not apply to them.
        if MODE != INT8 {
            for r in 0..R {
                for c in 0..C {
                    sums[r][c] = simd.load(&staging[r][c]);
                }
            }
        }

        let tile_lines = lines_per_tile(weight_dtype(MODE));
        let activation_tiles = self.activations.chunks_exact(S::GEMM_ROWS * lines_per_row(MODE));
        // Where the panel is computed in halves, each half prefetches its own part of the next panel.
        let mut prefetch = self.prefetch_start.wrapping_add(if MODE == INT8 { 0 } else { half * LANES });
        for (x, weights) in activation_tiles.zip(self.weights.chunks_exact(tile_lines)) {
            if R >= MIN_PREFETCHING_ROWS {
                for line in 0..R * lines_per_row(MODE) {
                    prefetch_l1(x.as_ptr().wrapping_add(ACTIVATION_DISTANCE_TILES * x.len() + line));
                }
            }
            let x = cast_slice(&x[row * lines_per_row(MODE)..][..R * lines_per_row(MODE)]);
            // The lines of the two halves alternate, so the second half starts one line later.
            let weights = &weights[usize::from(half > 0)..][..tile_lines - 2 + C];
            if MODE == INT8 {
                accumulate_int8_tile::<S, R, C>(simd, &mut sums, x, weights, prefetch);
            } else {
                accumulate_float_tile::<S, MODE, R, C>(simd, &mut sums, x, weights, prefetch);
            }
            prefetch = prefetch.wrapping_add(self.prefetch_stride);
        }

        let (output_scales, _) = self.output_scales.as_chunks();
        for r in 0..R {
            for c in 0..C {
                let scales = simd.load(&output_scales[(half + c) % 2]);
                staging[r][c] = simd.store(if MODE == INT8 {
                    simd.mul_add(sums[r][c], scales, simd.load(&staging[r][c]))
                } else {
                    sums[r][c]
                });
            }
        }
        for (row, vectors) in (first_row..).zip(black_box(staging)) {
            for (column, vector) in (first_column..).step_by(LANES).zip(vectors) {
                // SAFETY: this thread has the outputs to itself.
                unsafe { self.output.write(row, column, *vector) };
            }
        }
    }
}

/// Prefetches the weights that lie [`STREAMING_DISTANCE_LINES`] beyond those of one `step` through a tile.
#[inline(always)]
fn prefetch_streaming(weights: &[CacheLine], step: usize, lines_per_step: usize) {
    for line in 0..lines_per_step {
        prefetch_l1(weights.as_ptr().wrapping_add(STREAMING_DISTANCE_LINES + step * lines_per_step + line));
    }
}

/// Adds one tile's products to `sums`, in f32 or bf16, two inputs at a time.
///
/// `weights` has two lines for each word of inputs, of which the first `C` are used.
#[inline(always)]
fn accumulate_float_tile<S: Simd, const MODE: ComputeMode, const R: usize, const C: usize>(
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

/// Adds one tile's products to `sums`, in int8, four inputs at a time.
///
/// The tile is summed exactly in i32, and then scaled by the quantization scale of each row of activations.
#[inline(always)]
fn accumulate_int8_tile<S: Simd, const R: usize, const C: usize>(
    simd: S,
    sums: &mut Accumulators<S, R, C>,
    x: &[f32],
    weights: &[CacheLine],
    prefetch: *const CacheLine,
) {
    let mut integer_sums = [[simd.splat(0.0); C]; R];
    if S::UNSIGNED_WEIGHTS {
        for (r, row_sums) in integer_sums.iter_mut().enumerate() {
            *row_sums = [simd.splat(x[r * LANES + OFFSET_LANE]); C];
        }
    }
    for quad in 0..TILE / 4 {
        if R <= MAX_STREAMING_ROWS {
            prefetch_streaming(weights, quad, 2);
        } else {
            prefetch_l2(prefetch.wrapping_add(2 * quad));
            prefetch_l2(prefetch.wrapping_add(2 * quad + 1));
        }
        for (r, row_sums) in integer_sums.iter_mut().enumerate() {
            let x = simd.splat(x[r * LANES + quad]);
            for (c, sum) in row_sums.iter_mut().enumerate() {
                *sum = simd.dot_i8(simd.load(&weights[2 * quad + c].0), x, *sum);
            }
        }
    }
    for (r, (row_sums, row_integer_sums)) in sums.iter_mut().zip(integer_sums).enumerate() {
        let scale = simd.splat(x[r * LANES + SCALE_LANE]);
        for (sum, integer_sum) in row_sums.iter_mut().zip(row_integer_sums) {
            *sum = simd.mul_add(simd.i32_to_f32(integer_sum), scale, *sum);
        }
    }
}
