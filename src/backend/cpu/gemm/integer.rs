//! The microkernel for int8 and int4 weights, which multiplies bytes and sums them in i32.
//!
//! A quantized weight is `W = diag(scales) Q H`, with integers `Q` and the Hadamard rotation `H` (see
//! `backend::quantization`). So the two directions apply the rotation and the scales on opposite sides of `Q`:
//!
//! - `x Wᵀ = quantize(x H) Qᵀ diag(scales)` in the forward pass;
//! - `x W = quantize(x diag(scales)) Q H` in the transposed product.
//!
//! As in `float`, the const parameters give the block of outputs in the registers: `R` rows by `C` vectors.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{cast, zeroed_vec};

use super::blocking::MAX_ROWS_FOR_PACKED_INT4;
use super::kernel::{
    GemmKernel, InitialSums, MAX_STREAMING_ROWS, MIN_PREFETCHING_ROWS, Operands, for_row_blocks, prefetch_streaming,
};
use super::product::{Gemm, TileRow, load_tile, multiply_tiles};
use super::quantized_activations::{QuantizedGroup, STEPS_PER_TILE, TILES_PER_GROUP, rotate_tile};
use crate::backend::WeightDtype;
use crate::backend::cpu::int4::{self, Int4Tile};
use crate::backend::cpu::packed_weight::{TILE, lines_per_tile};
use crate::backend::cpu::simd::{CacheLine, IntegerSimd, LANES, Simd, Vector, prefetch_l2};

/// The place of one call of `dot_bytes` within a group.
#[derive(Clone, Copy)]
struct Step {
    tile: usize,
    index: usize,
}

/// The weights of the next panel that are prefetched while one group is multiplied.
#[derive(Clone, Copy)]
struct Prefetch {
    start: *const CacheLine,
    /// The number of lines from one tile to the next.
    tile_stride: usize,
}

/// The f32 sums of `R` rows of a panel, as `[row][half]`.
type PanelSums<const R: usize> = [[CacheLine; 2]; R];

#[derive(Clone, Copy)]
pub struct IntegerKernel<I>(pub I);

impl<I: IntegerSimd> GemmKernel for IntegerKernel<I> {
    type Simd = I::Base;
    type Packed = QuantizedGroup;
    const STRIP_ROWS: usize = I::GEMM_ROWS;

    fn simd(self) -> I::Base {
        self.0.base()
    }

    fn strip_len(num_tiles: usize) -> usize {
        num_tiles.div_ceil(TILES_PER_GROUP) * I::GEMM_ROWS
    }

    /// A strip is `[group][row]`.
    fn pack_strip(self, gemm: &Gemm, x: &[f32], rows: Range<usize>, strip: &mut [QuantizedGroup]) {
        let simd = self.simd();
        let depth = gemm.depth();
        let num_tiles = depth.div_ceil(TILE);
        let transposed = gemm.transposed;
        let weight_scales = &gemm.weight.scales[..];
        // One row before it is quantized, with zeros up to a whole number of groups.
        let mut tiles: Vec<TileRow<I::Base>> = zeroed_vec(num_tiles.next_multiple_of(TILES_PER_GROUP));
        self.0.enable(
            #[inline(always)]
            || {
                for (row_in_strip, row) in rows.enumerate() {
                    let inputs = gemm.input_row(x, row);
                    for (tile, out) in tiles[..num_tiles].iter_mut().enumerate() {
                        let values = inputs.tile(simd, tile);
                        *out = if transposed {
                            multiply_tiles(simd, values, load_tile(simd, &weight_scales[tile * TILE..]))
                        } else if (tile + 1) * TILE <= depth {
                            rotate_tile(simd, values)
                        } else {
                            values
                        };
                    }
                    for (group, group_rows) in tiles.as_chunks().0.iter().zip(strip.chunks_exact_mut(I::GEMM_ROWS)) {
                        group_rows[row_in_strip] = QuantizedGroup::new(simd, group);
                    }
                }
            },
        );
    }

    unsafe fn multiply(self, operands: &Operands<QuantizedGroup>, num_rows: usize) {
        // SAFETY: as the caller promises.
        unsafe { for_row_blocks!(self.multiply_rows(operands), num_rows, I::GEMM_ROWS) }
    }
}

impl<I: IntegerSimd> IntegerKernel<I> {
    /// Computes `R` rows of the strip from `row` on, and returns `R`.
    ///
    /// # Safety
    /// The conditions of [`GemmKernel::multiply`] must hold.
    #[inline(never)]
    unsafe fn multiply_rows<const R: usize>(self, operands: &Operands<QuantizedGroup>, row: usize) -> usize {
        self.0.enable(
            #[inline(always)]
            || {
                let first_row = operands.first_row + row;
                if R >= MIN_PREFETCHING_ROWS {
                    operands.prefetch_output(first_row..first_row + R);
                }
                // The integer sums fill the registers, so `black_box` keeps these in memory.
                let mut sums = [[CacheLine::ZERO; 2]; R];
                let sums = black_box(&mut sums);
                if R <= MAX_ROWS_FOR_PACKED_INT4 && operands.weight_dtype == WeightDtype::Int4 {
                    self.accumulate_panel::<R, true>(operands, row, sums);
                } else {
                    self.accumulate_panel::<R, false>(operands, row, sums);
                }
                // SAFETY: as the caller promises.
                unsafe { self.write_outputs(operands, first_row, black_box(sums)) };
            },
        );
        R
    }

    #[inline(always)]
    fn accumulate_panel<const R: usize, const INT4: bool>(
        self,
        operands: &Operands<QuantizedGroup>,
        row: usize,
        sums: &mut PanelSums<R>,
    ) {
        let whole_panel_fits = I::Base::WIDE_REGISTERS || R == 1;
        if whole_panel_fits {
            self.accumulate_block::<R, 2, INT4>(operands, row, 0, sums);
        } else {
            self.accumulate_block::<R, 1, INT4>(operands, row, 0, sums);
            self.accumulate_block::<R, 1, INT4>(operands, row, 1, sums);
        }
    }

    /// Adds to `R` rows by `C` vectors of `sums`, from `row` of the strip and from `half` (0 or 1) of the panel.
    #[inline(always)]
    fn accumulate_block<const R: usize, const C: usize, const INT4: bool>(
        self,
        operands: &Operands<QuantizedGroup>,
        row: usize,
        half: usize,
        sums: &mut PanelSums<R>,
    ) {
        let simd = self.simd();
        let tile_lines = lines_per_tile(if INT4 { WeightDtype::Int4 } else { WeightDtype::Int8 });
        // Where the panel is computed in halves, each half prefetches its own part of the next panel.
        let start = operands.prefetch_start.wrapping_add(half * tile_lines / 2);
        let mut prefetch = Prefetch { start, tile_stride: operands.prefetch_stride };
        let weight_groups = operands.weights.chunks(TILES_PER_GROUP * tile_lines);
        for (group_rows, weights) in operands.activations.chunks_exact(I::GEMM_ROWS).zip(weight_groups) {
            // Knowing that the loop over the tiles runs, the compiler keeps no second copy of the initial sums.
            assert!(weights.len() >= tile_lines);
            let x = &group_rows[row..][..R];
            let mut integer_sums = [[simd.splat(0.0); C]; R];
            if !I::SIGNED_WEIGHTS {
                for r in 0..R {
                    integer_sums[r] = [simd.splat(cast(x[r].zero_point_offset)); C];
                }
            }
            if INT4 {
                self.accumulate_int4_group(&mut integer_sums, x, weights, half);
            } else {
                self.accumulate_int8_group(&mut integer_sums, x, weights, half, prefetch);
            }
            prefetch.start = prefetch.start.wrapping_add(TILES_PER_GROUP * prefetch.tile_stride);
            for r in 0..R {
                let scale = simd.splat(x[r].scale);
                for c in 0..C {
                    let CacheLine(sum) = &mut sums[r][half + c];
                    *sum = simd.store(simd.mul_add(simd.i32_to_f32(integer_sums[r][c]), scale, simd.load(sum)));
                }
            }
        }
    }

    #[inline(always)]
    fn accumulate_int8_group<const R: usize, const C: usize>(
        self,
        sums: &mut [[Vector<I>; C]; R],
        x: &[QuantizedGroup],
        weights: &[CacheLine],
        half: usize,
        prefetch: Prefetch,
    ) {
        let simd = self.simd();
        let (tiles, _) = weights.as_chunks::<{ lines_per_tile(WeightDtype::Int8) }>();
        for (tile, lines) in (0..TILES_PER_GROUP).zip(tiles) {
            let next_panel = prefetch.start.wrapping_add(tile * prefetch.tile_stride);
            for index in 0..STEPS_PER_TILE {
                if R <= MAX_STREAMING_ROWS {
                    prefetch_streaming(lines, index, 4);
                } else {
                    for line in 0..2 * C {
                        prefetch_l2(next_panel.wrapping_add(index * 2 * C + line));
                    }
                }
                let mut w = [[simd.splat(0.0); 2]; C];
                for (c, w) in w.iter_mut().enumerate() {
                    let line = 4 * index + half + c;
                    *w = [simd.load(&lines[line].0), simd.load(&lines[line + 2].0)];
                }
                self.accumulate_step(sums, x, Step { tile, index }, w);
            }
        }
    }

    #[inline(always)]
    fn accumulate_int4_group<const R: usize, const C: usize>(
        self,
        sums: &mut [[Vector<I>; C]; R],
        x: &[QuantizedGroup],
        weights: &[CacheLine],
        half: usize,
    ) {
        let simd = self.simd();
        for (tile, lines) in (0..TILES_PER_GROUP).zip(weights.chunks_exact(int4::LINES_PER_TILE)) {
            prefetch_streaming(lines, 0, lines.len());
            let packed = Int4Tile::new(lines);
            let grids = [packed.grids(half), packed.grids(half + C - 1)];
            for index in 0..STEPS_PER_TILE {
                let step = Step { tile, index };
                let mut w = [[simd.splat(0.0); 2]; C];
                for (c, w) in w.iter_mut().enumerate() {
                    *w = cast(packed.unpack_word(index, half + c, &grids[c]));
                }
                self.accumulate_step(sums, x, step, w);
            }
        }
    }

    /// Adds the products of eight inputs of each row with their `weights`.
    #[inline(always)]
    fn accumulate_step<const R: usize, const C: usize>(
        self,
        sums: &mut [[Vector<I>; C]; R],
        x: &[QuantizedGroup],
        step: Step,
        weights: [[Vector<I>; 2]; C],
    ) {
        let simd = self.simd();
        for r in 0..R {
            let [first, second] = &x[r].words[step.tile][step.index];
            let inputs = [simd.splat(cast(*first)), simd.splat(cast(*second))];
            for c in 0..C {
                sums[r][c] = self.0.dot_bytes(weights[c], inputs, sums[r][c]);
            }
        }
    }

    /// Applies the weight's scales or its rotation to `sums`, adds the initial sums, and writes the rows of the output
    /// from `first_row` on.
    ///
    /// # Safety
    /// The conditions of [`GemmKernel::multiply`] must hold.
    #[inline(always)]
    unsafe fn write_outputs(self, operands: &Operands<QuantizedGroup>, first_row: usize, sums: &[[CacheLine; 2]]) {
        let simd = self.simd();
        let Operands { gemm, first_column, initial_sums, output, .. } = *operands;
        let scales = (!gemm.transposed).then(|| &gemm.weight.scales[first_column..]);
        let is_whole_panel = first_column + TILE <= gemm.width();
        for (row, &row_sums) in (first_row..).zip(sums) {
            let mut values: TileRow<I::Base> = cast(row_sums);
            if let Some(scales) = scales {
                values = multiply_tiles(simd, values, load_tile(simd, scales));
            } else if is_whole_panel {
                values = rotate_tile(simd, values);
            }
            for (half, mut vector) in values.into_iter().enumerate() {
                let column = first_column + half * LANES;
                if !matches!(initial_sums, InitialSums::Zero) {
                    // SAFETY: as the caller promises.
                    vector = simd.add(vector, simd.load(&unsafe { operands.initial_sums(row, column) }));
                }
                // SAFETY: this thread has the outputs to itself.
                unsafe { output.write(row, column, simd.store(vector)) };
            }
        }
    }
}
