//! Matrix multiplication (GEMM) of activations with a packed weight or its transpose: packing, cache blocking and
//! the division among threads. The innermost loops are in `microkernel`.
//!
//! The activations `[rows, depth]` are packed into *strips* of `Simd::GEMM_ROWS` rows. The output `[rows, width]` is
//! cut into *panels* of [`TILE`] columns, as the weight is. One call of the microkernel multiplies a strip with a
//! panel, over a block of the depth.
//!
//! Each output is one f32 sum, taken over the inputs in order. Threads and blocks only divide the outputs, so a row's
//! result has the same bits alone or in a batch, on any number of threads.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{SharedOutput, par_init, zero_padded};
use super::compute_mode::{BF16_NATIVE, BF16_UPCAST, ComputeMode, F32, INT8, lines_per_row, pack_activations};
use super::microkernel::{InitialSums, Microkernel};
use super::packed_weight::{PackedWeight, TILE, lines_per_tile};
use super::simd::{CacheLine, LANES, Simd};
use crate::backend::WeightDtype;

/// The tiles of a panel that one call of the microkernel goes through. They stay in the second-level cache.
const DEPTH_BLOCK_TILES: usize = 48;
/// The bytes of packed activations that a task multiplies with those tiles. They stay in the third-level cache.
const ROW_BLOCK_BYTES: usize = 2 << 20;
/// The bytes of the panels that each strip is multiplied with in turn. They stay in the second-level cache too.
const PANEL_GROUP_BYTES: usize = 384 << 10;
/// The fewest rows for which panels are taken in such groups.
const MIN_GROUPED_ROWS: usize = 48;
/// The number of multiplications below which waking another thread costs more than it saves.
const MIN_PARALLEL_MULTIPLICATIONS: usize = 1 << 16;
/// The lines of packed activations that make a task of the packing worth its start.
const LINES_PER_PACKING_TASK: usize = 2048;

/// The product `addend + (x ⊙ input_scale) Wᵀ`, or with `W` in place of `Wᵀ` if `transposed`.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub weight: &'a PackedWeight,
    /// Whether the sum runs over the weight's outputs, as it does in the backward pass.
    pub transposed: bool,
    /// A factor for each column of `x`, `[depth]`, or for each of its values, `[rows, depth]`.
    pub input_scale: Option<&'a [f32]>,
    /// `[rows, width]`.
    pub addend: Option<&'a [f32]>,
}

impl Gemm<'_> {
    /// Returns the length of each sum, which is the number of columns of `x`.
    pub fn depth(&self) -> usize {
        if self.transposed { self.weight.out_features } else { self.weight.in_features }
    }

    /// Returns the number of columns of the output.
    pub fn width(&self) -> usize {
        if self.transposed { self.weight.in_features } else { self.weight.out_features }
    }

    /// Returns the product, `[rows, width]`, for the activations `x`, `[rows, depth]`.
    pub fn run<S: Simd>(&self, simd: S, x: &[f32]) -> Vec<f32> {
        match self.weight.dtype {
            WeightDtype::F32 => self.run_in_mode::<S, F32>(simd, x),
            WeightDtype::Bf16 if S::NATIVE_BF16 => self.run_in_mode::<S, BF16_NATIVE>(simd, x),
            WeightDtype::Bf16 => self.run_in_mode::<S, BF16_UPCAST>(simd, x),
            WeightDtype::Int8 => self.run_in_mode::<S, INT8>(simd, x),
        }
    }

    fn run_in_mode<S: Simd, const MODE: ComputeMode>(&self, simd: S, x: &[f32]) -> Vec<f32> {
        let rows = x.len() / self.depth();
        let num_strips = rows.div_ceil(S::GEMM_ROWS);
        let num_panels = self.width().div_ceil(TILE);
        let activations = self.pack_strips::<S, MODE>(simd, x);

        // A task takes one block of the strips and one block of the panels.
        let depth_block_tiles = self.depth().div_ceil(TILE).min(DEPTH_BLOCK_TILES);
        let strip_bytes = depth_block_tiles * S::GEMM_ROWS * lines_per_row(MODE) * size_of::<CacheLine>();
        let num_row_blocks = num_strips.div_ceil(ROW_BLOCK_BYTES / strip_bytes);
        let num_column_blocks = self.preferred_column_blocks::<S>(rows).min(num_panels);

        let output = SharedOutput::new(rows, self.width());
        (0..num_row_blocks * num_column_blocks).into_par_iter().with_max_len(1).for_each(|task| {
            let strips = split_evenly(num_strips, num_row_blocks, task / num_column_blocks);
            let panels = split_evenly(num_panels, num_column_blocks, task % num_column_blocks);
            // SAFETY: the tasks divide the strips and the panels among them.
            unsafe { self.multiply_block::<S, MODE>(simd, &activations, rows, strips, panels, &output) };
        });
        // SAFETY: every strip was multiplied with every panel.
        unsafe { output.into_vec() }
    }

    /// Returns the number of blocks into which the output's columns are best divided for the threads.
    fn preferred_column_blocks<S: Simd>(&self, rows: usize) -> usize {
        if rows * self.depth() * self.width() < MIN_PARALLEL_MULTIPLICATIONS {
            return 1;
        }
        let num_threads = rayon::current_num_threads();
        let group_len = self.panels_per_group::<S>(rows);
        // A product with few rows is bound by reading the weights, which is fastest in long contiguous ranges.
        let mut blocks_per_thread = if rows > 4 { 9 } else { 1 };
        if group_len > 1 {
            // A block should have a whole group.
            blocks_per_thread = (self.width() / (TILE * group_len * num_threads)).clamp(2, blocks_per_thread);
        }
        num_threads * blocks_per_thread
    }

    /// Returns how many panels a strip is multiplied with before the next strip is taken.
    ///
    /// AVX-512 would otherwise wait for the strips, which come from the third-level cache. A few strips stay nearer.
    fn panels_per_group<S: Simd>(&self, rows: usize) -> usize {
        if !S::WIDE_REGISTERS || rows < MIN_GROUPED_ROWS {
            return 1;
        }
        let panel_lines = self.depth().div_ceil(TILE).min(DEPTH_BLOCK_TILES) * lines_per_tile(self.weight.dtype);
        PANEL_GROUP_BYTES / (panel_lines * size_of::<CacheLine>())
    }

    /// Packs all rows of `x` as `[strip][tile][row within the strip][lines_per_row]`.
    fn pack_strips<S: Simd, const MODE: ComputeMode>(&self, simd: S, x: &[f32]) -> Vec<CacheLine> {
        let rows = x.len() / self.depth();
        let num_strips = rows.div_ceil(S::GEMM_ROWS);
        let lines_per_strip = self.depth().div_ceil(TILE) * S::GEMM_ROWS * lines_per_row(MODE);
        let strips_per_task = LINES_PER_PACKING_TASK.div_ceil(lines_per_strip);
        par_init(num_strips * lines_per_strip, strips_per_task * lines_per_strip, |task, task_lines| {
            for (strip, strip_lines) in (task * strips_per_task..).zip(task_lines.chunks_mut(lines_per_strip)) {
                let strip_rows = strip * S::GEMM_ROWS..rows.min((strip + 1) * S::GEMM_ROWS);
                simd.enable(
                    #[inline(always)]
                    || self.pack_strip::<S, MODE>(x, strip_rows, strip_lines),
                );
            }
        })
    }

    /// Packs up to `S::GEMM_ROWS` rows tile by tile, so that the innermost loop reads them all from one address.
    #[inline(always)]
    fn pack_strip<S: Simd, const MODE: ComputeMode>(&self, x: &[f32], rows: Range<usize>, strip: &mut [CacheLine]) {
        let depth = self.depth();
        // An int8 weight has a scale for each of its rows. In the transposed product those are the inputs.
        let weight_scale = if MODE == INT8 && self.transposed { Some(&self.weight.scales[..]) } else { None };
        for (row_in_strip, row) in rows.enumerate() {
            let row_values = &x[row * depth..][..depth];
            // The remainder makes a single row of scales serve every row of `x`.
            let input_scale = self.input_scale.map(|scale| &scale[row * depth % scale.len()..][..depth]);
            for tile in 0..depth.div_ceil(TILE) {
                let mut values: [f32; TILE] = zero_padded(&row_values[tile * TILE..]);
                if let Some(scale) = input_scale {
                    scale_tile(&mut values, &scale[tile * TILE..]);
                }
                if let Some(scale) = weight_scale {
                    scale_tile(&mut values, &scale[tile * TILE..]);
                }
                let first_line = (tile * S::GEMM_ROWS + row_in_strip) * lines_per_row(MODE);
                pack_activations::<MODE>(values, &mut strip[first_line..][..lines_per_row(MODE)]);
            }
        }
    }

    /// Computes the block of `output` that lies in these strips and panels.
    ///
    /// # Safety
    /// No other thread may be using that block.
    unsafe fn multiply_block<S: Simd, const MODE: ComputeMode>(
        &self,
        simd: S,
        activations: &[CacheLine],
        rows: usize,
        strips: Range<usize>,
        panels: Range<usize>,
        output: &SharedOutput,
    ) {
        let num_tiles = self.depth().div_ceil(TILE);
        let weight_tile_lines = lines_per_tile(self.weight.dtype);
        let activation_tile_lines = S::GEMM_ROWS * lines_per_row(MODE);
        let panel_lines = num_tiles.min(DEPTH_BLOCK_TILES) * weight_tile_lines;
        let group_len = self.panels_per_group::<S>(rows).min(panels.len());
        // A transposed product builds the tiles of each panel of a group here.
        let scratch_lines = if self.transposed { panel_lines } else { 0 };
        let mut scratch = vec![CacheLine::ZERO; group_len * scratch_lines];

        for first_tile in (0..num_tiles).step_by(DEPTH_BLOCK_TILES) {
            let tiles = first_tile..num_tiles.min(first_tile + DEPTH_BLOCK_TILES);
            let initial_sums = match self.addend {
                _ if first_tile > 0 => InitialSums::Output,
                Some(values) => InitialSums::Addend { values, width: self.width() },
                None => InitialSums::Zero,
            };
            for first_panel in panels.clone().step_by(group_len) {
                let group = first_panel..panels.end.min(first_panel + group_len);
                if self.transposed {
                    for (panel, out) in group.clone().zip(scratch.chunks_mut(scratch_lines)) {
                        self.transpose_panel(simd, panel, tiles.clone(), out);
                    }
                }
                for (strip_in_block, strip) in strips.clone().enumerate() {
                    let first_line = (strip * num_tiles + first_tile) * activation_tile_lines;
                    let num_rows = S::GEMM_ROWS.min(rows - strip * S::GEMM_ROWS);
                    for panel in group.clone() {
                        let transposed = &scratch[(panel - first_panel) * scratch_lines..];
                        let panel_tiles = self.panel_tiles(panel, group_len, tiles.clone(), transposed);
                        // The strips take turns to prefetch the next group, a part of each tile at a time.
                        let prefetch_line = panel_tiles.next_panel_start + strip_in_block * LANES % weight_tile_lines;
                        let microkernel = Microkernel {
                            activations: &activations[first_line..][..tiles.len() * activation_tile_lines],
                            weights: panel_tiles.lines,
                            output_scales: &panel_tiles.output_scales,
                            prefetch_start: self.weight.lines.as_ptr().wrapping_add(prefetch_line),
                            prefetch_stride: panel_tiles.next_panel_stride,
                            first_row: strip * S::GEMM_ROWS,
                            first_column: panel * TILE,
                            initial_sums,
                            output,
                        };
                        // SAFETY: the caller has the block to itself, and the first block of the depth has written it
                        // before any later one reads it.
                        unsafe { microkernel.run::<S, MODE>(simd, num_rows) };
                    }
                }
            }
        }
    }

    /// Writes some `tiles` of a panel of the transposed matrix to `out`. There, panels and tiles change roles.
    fn transpose_panel<S: Simd>(&self, simd: S, panel: usize, tiles: Range<usize>, out: &mut [CacheLine]) {
        simd.enable(
            #[inline(always)]
            || {
                for (tile, out) in tiles.zip(out.chunks_mut(lines_per_tile(self.weight.dtype))) {
                    self.weight.transpose_tile(simd, tile, panel, out);
                }
            },
        );
    }

    /// Returns the weights of some `tiles` of a panel of the output. In a transposed product, `transposed` begins with them.
    #[inline(always)]
    fn panel_tiles<'s>(
        &'s self,
        panel: usize,
        group_len: usize,
        tiles: Range<usize>,
        transposed: &'s [CacheLine],
    ) -> PanelTiles<'s> {
        let weight = self.weight;
        let tile_lines = lines_per_tile(weight.dtype);
        let num_lines = tiles.len() * tile_lines;
        if !self.transposed {
            let is_scaled = weight.dtype == WeightDtype::Int8;
            return PanelTiles {
                output_scales: if is_scaled { zero_padded(&weight.scales[panel * TILE..]) } else { [1.0; TILE] },
                lines: &weight.lines[weight.tile_start(panel, tiles.start)..][..num_lines],
                next_panel_start: weight.tile_start(panel + group_len, tiles.start),
                next_panel_stride: tile_lines,
            };
        }
        PanelTiles {
            lines: &transposed[..num_lines],
            output_scales: [1.0; TILE],
            next_panel_start: weight.tile_start(tiles.start, panel + group_len),
            next_panel_stride: weight.lines_per_panel(),
        }
    }
}

/// Consecutive tiles of one panel, and where the same tiles of its successor in the next group can be prefetched.
struct PanelTiles<'a> {
    lines: &'a [CacheLine],
    /// The factor of each of the panel's outputs, which is 1 but in int8.
    output_scales: [f32; TILE],
    /// The index of the next panel's first tile among the lines of the packed weight. It may lie beyond their end.
    next_panel_start: usize,
    /// The number of lines from one tile of the next panel to the following one.
    next_panel_stride: usize,
}

/// Multiplies a tile's worth of activations by the first values of `scale`.
#[inline(always)]
fn scale_tile(values: &mut [f32; TILE], scale: &[f32]) {
    let scale: [f32; TILE] = zero_padded(scale);
    for (value, scale) in values.iter_mut().zip(scale) {
        *value *= scale;
    }
}

/// Returns block `index` of `0..len`, when that is cut into `num_blocks` blocks of nearly equal length.
fn split_evenly(len: usize, num_blocks: usize, index: usize) -> Range<usize> {
    index * len / num_blocks..(index + 1) * len / num_blocks
}
