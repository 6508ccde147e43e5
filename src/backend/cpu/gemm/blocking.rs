//! The division of a GEMM among the caches and the threads.

use std::cell::Cell;
use std::ops::Range;

use rayon::prelude::*;

use super::kernel::{GemmKernel, InitialSums, Operands};
use super::product::Gemm;
use crate::backend::WeightDtype;
use crate::backend::cpu::buffer::{SharedOutput, par_init};
use crate::backend::cpu::packed_weight::{TILE, lines_per_tile};
use crate::backend::cpu::simd::{CacheLine, LANES, Simd};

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
/// The activations that make a task of the packing worth its start.
const VALUES_PER_PACKING_TASK: usize = 12 << 10;
/// The most rows for which the microkernel unpacks int4 in its registers. More rows share an unpacked copy of a panel.
pub const MAX_ROWS_FOR_PACKED_INT4: usize = 4;

thread_local! {
    /// Where a thread builds the transposed or unpacked copies of a group of panels. It stays in that thread's cache.
    static PANEL_COPIES: Cell<Vec<CacheLine>> = const { Cell::new(Vec::new()) };
}

/// Returns the product, `[rows, width]`, for the activations `x`, `[rows, depth]`.
pub fn multiply<K: GemmKernel>(gemm: &Gemm, kernel: K, x: &[f32]) -> Vec<f32> {
    let rows = x.len() / gemm.depth();
    let blocking = Blocking { gemm, kernel, rows, num_tiles: gemm.depth().div_ceil(TILE) };
    let num_strips = rows.div_ceil(K::STRIP_ROWS);
    let num_panels = gemm.width().div_ceil(TILE);
    let activations = blocking.pack_strips(x);

    // A task takes one block of the strips and one block of the panels.
    let strip_bytes = K::strip_len(blocking.depth_block_tiles()) * size_of::<K::Packed>();
    let num_row_blocks = num_strips.div_ceil(ROW_BLOCK_BYTES / strip_bytes);
    let num_column_blocks = blocking.preferred_column_blocks().min(num_panels);

    let output = SharedOutput::new(rows, gemm.width());
    (0..num_row_blocks * num_column_blocks).into_par_iter().with_max_len(1).for_each(|task| {
        let strips = split_evenly(num_strips, num_row_blocks, task / num_column_blocks);
        let panels = split_evenly(num_panels, num_column_blocks, task % num_column_blocks);
        // SAFETY: the tasks divide the strips and the panels among them.
        unsafe { blocking.multiply_block(&activations, strips, panels, &output) };
    });
    // SAFETY: every strip was multiplied with every panel.
    unsafe { output.into_vec() }
}

/// A product of a known number of rows, with the microkernel that computes it.
struct Blocking<'a, K> {
    gemm: &'a Gemm<'a>,
    kernel: K,
    rows: usize,
    /// The number of tiles along the depth.
    num_tiles: usize,
}

impl<K: GemmKernel> Blocking<'_, K> {
    fn depth_block_tiles(&self) -> usize {
        self.num_tiles.min(DEPTH_BLOCK_TILES)
    }

    /// Returns whether the microkernel reads copies of the panels, which are transposed or unpacked from int4.
    fn copies_panels(&self) -> bool {
        self.gemm.transposed || (self.gemm.weight.dtype == WeightDtype::Int4 && self.rows > MAX_ROWS_FOR_PACKED_INT4)
    }

    /// Returns the dtype of the tiles that the microkernel reads.
    fn tile_dtype(&self) -> WeightDtype {
        if self.copies_panels() { self.gemm.weight.unpacked_dtype() } else { self.gemm.weight.dtype }
    }

    /// Returns the number of blocks into which the output's columns are best divided for the threads.
    fn preferred_column_blocks(&self) -> usize {
        if self.rows * self.gemm.depth() * self.gemm.width() < MIN_PARALLEL_MULTIPLICATIONS {
            return 1;
        }
        let num_threads = rayon::current_num_threads();
        let group_len = self.panels_per_group();
        // A product with few rows is bound by reading the weights, which is fastest in long contiguous ranges.
        let mut blocks_per_thread = if self.rows > 4 { 9 } else { 1 };
        if group_len > 1 {
            // A block should have a whole group.
            blocks_per_thread = (self.gemm.width() / (TILE * group_len * num_threads)).clamp(2, blocks_per_thread);
        }
        num_threads * blocks_per_thread
    }

    /// Returns how many panels a strip is multiplied with before the next strip is taken.
    ///
    /// AVX-512 would otherwise wait for the strips, which come from the third-level cache. A few strips stay nearer.
    fn panels_per_group(&self) -> usize {
        if !K::Simd::WIDE_REGISTERS || self.rows < MIN_GROUPED_ROWS {
            return 1;
        }
        let panel_lines = self.depth_block_tiles() * lines_per_tile(self.tile_dtype());
        PANEL_GROUP_BYTES / (panel_lines * size_of::<CacheLine>())
    }

    /// Packs all rows of `x`, one strip after the other.
    fn pack_strips(&self, x: &[f32]) -> Vec<K::Packed> {
        let num_strips = self.rows.div_ceil(K::STRIP_ROWS);
        let strip_len = K::strip_len(self.num_tiles);
        let strips_per_task = VALUES_PER_PACKING_TASK.div_ceil(K::STRIP_ROWS * self.gemm.depth());
        par_init(num_strips * strip_len, strips_per_task * strip_len, |task, task_strips| {
            for (strip, out) in (task * strips_per_task..).zip(task_strips.chunks_mut(strip_len)) {
                let strip_rows = strip * K::STRIP_ROWS..self.rows.min((strip + 1) * K::STRIP_ROWS);
                self.kernel.pack_strip(self.gemm, x, strip_rows, out);
            }
        })
    }

    /// Computes the block of `output` that lies in these strips and panels.
    ///
    /// # Safety
    /// No other thread may be using that block.
    unsafe fn multiply_block(
        &self,
        activations: &[K::Packed],
        strips: Range<usize>,
        panels: Range<usize>,
        output: &SharedOutput,
    ) {
        let weight_lines = &self.gemm.weight.lines[..];
        let weight_dtype = self.tile_dtype();
        let tile_lines = lines_per_tile(weight_dtype);
        let tile_stride = self.tile_start(0, 1);
        let panel_stride = self.tile_start(1, 0);
        let group_len = self.panels_per_group().min(panels.len());
        let mut copies = PANEL_COPIES.take();

        for first_tile in (0..self.num_tiles).step_by(DEPTH_BLOCK_TILES) {
            let tiles = first_tile..self.num_tiles.min(first_tile + DEPTH_BLOCK_TILES);
            let panel_lines = tiles.len() * tile_lines;
            let initial_sums = match self.gemm.addend {
                _ if first_tile > 0 => InitialSums::Output,
                Some(values) => InitialSums::Addend(values),
                None => InitialSums::Zero,
            };
            for first_panel in panels.clone().step_by(group_len) {
                let group = first_panel..panels.end.min(first_panel + group_len);
                let group_start = self.tile_start(first_panel, first_tile);
                let (group_lines, group_stride) = if self.copies_panels() {
                    self.copy_panels(group.clone(), tiles.clone(), &mut copies);
                    (&copies[..], panel_lines)
                } else {
                    (&weight_lines[group_start..], panel_stride)
                };
                for (strip_in_block, strip) in strips.clone().enumerate() {
                    let strip_activations = &activations[strip * K::strip_len(self.num_tiles)..];
                    let num_rows = K::STRIP_ROWS.min(self.rows - strip * K::STRIP_ROWS);
                    // The strips take turns to prefetch the next group, a part of each tile at a time.
                    let next_group = group_start + group_len * panel_stride + strip_in_block * LANES % tile_lines;
                    for (panel_in_group, panel) in group.clone().enumerate() {
                        let operands = Operands {
                            gemm: self.gemm,
                            activations: &strip_activations[K::strip_len(tiles.start)..K::strip_len(tiles.end)],
                            weights: &group_lines[panel_in_group * group_stride..][..panel_lines],
                            weight_dtype,
                            prefetch_start: weight_lines
                                .as_ptr()
                                .wrapping_add(next_group + panel_in_group * panel_stride),
                            prefetch_stride: tile_stride,
                            first_row: strip * K::STRIP_ROWS,
                            first_column: panel * TILE,
                            initial_sums,
                            output,
                        };
                        // SAFETY: the caller has the block to itself, and the first block of the depth has written it
                        // before any later one reads it.
                        unsafe { self.kernel.multiply(&operands, num_rows) };
                    }
                }
            }
        }
        PANEL_COPIES.set(copies);
    }

    /// Returns the index among the weight's lines of a `tile` of a `panel` of the output. In a transposed product,
    /// panels and tiles change roles. The index may lie beyond the weight's end.
    fn tile_start(&self, panel: usize, tile: usize) -> usize {
        let weight = self.gemm.weight;
        if self.gemm.transposed { weight.tile_start(tile, panel) } else { weight.tile_start(panel, tile) }
    }

    /// Writes some `tiles` of each of `panels` to the start of `out`, transposed or unpacked as the microkernel needs them.
    fn copy_panels(&self, panels: Range<usize>, tiles: Range<usize>, out: &mut Vec<CacheLine>) {
        let simd = self.kernel.simd();
        let weight = self.gemm.weight;
        let tile_lines = lines_per_tile(weight.unpacked_dtype());
        out.resize(out.len().max(panels.len() * tiles.len() * tile_lines), CacheLine::ZERO);
        simd.enable(
            #[inline(always)]
            || {
                for (panel, panel_out) in panels.zip(out.chunks_mut(tiles.len() * tile_lines)) {
                    for (tile, out) in tiles.clone().zip(panel_out.chunks_mut(tile_lines)) {
                        if self.gemm.transposed {
                            weight.transpose_tile(simd, tile, panel, out);
                        } else {
                            weight.unpack_int4_tile(panel, tile, out);
                        }
                    }
                }
            },
        );
    }
}

/// Returns block `index` of `0..len`, when that is cut into `num_blocks` blocks of nearly equal length.
fn split_evenly(len: usize, num_blocks: usize, index: usize) -> Range<usize> {
    index * len / num_blocks..(index + 1) * len / num_blocks
}
