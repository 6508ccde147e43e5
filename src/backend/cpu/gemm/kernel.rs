//! What the blocking of a GEMM needs of a microkernel, and what the microkernels share.

use std::ops::Range;

use bytemuck::Pod;

use super::product::Gemm;
use crate::backend::WeightDtype;
use crate::backend::cpu::buffer::{SharedOutput, zero_padded};
use crate::backend::cpu::simd::{CacheLine, LANES, Simd, prefetch_l2};

/// A product of up to this many rows waits only for memory. That is fastest when every line is prefetched, in order
/// and just in time.
pub const MAX_STREAMING_ROWS: usize = 2;
/// How far ahead of their use such a product prefetches the weights: two kilobytes.
const STREAMING_DISTANCE_LINES: usize = 32;
/// A block of so many rows, which only AVX-512 has registers for, outruns the processor's own prefetching.
pub const MIN_PREFETCHING_ROWS: usize = 8;

/// A microkernel for one instruction set and one number format, with its way of packing activations.
pub trait GemmKernel: Copy + Sync {
    type Simd: Simd;
    /// The unit in which activations are packed.
    type Packed: Pod + Send + Sync;

    /// The number of rows of a strip (`MR` in BLIS).
    const STRIP_ROWS: usize;

    fn simd(self) -> Self::Simd;

    /// Returns the length of the part of a strip that holds its first `num_tiles` tiles.
    fn strip_len(num_tiles: usize) -> usize;

    /// Packs up to [`Self::STRIP_ROWS`] rows of `x` into a `strip` of zeros.
    fn pack_strip(self, gemm: &Gemm, x: &[f32], rows: Range<usize>, strip: &mut [Self::Packed]);

    /// Computes the first `num_rows` rows of the strip.
    ///
    /// # Safety
    /// This thread must have these outputs to itself. With [`InitialSums::Output`] it must have written them before.
    unsafe fn multiply(self, operands: &Operands<Self::Packed>, num_rows: usize);
}

/// What a microkernel adds its products to.
#[derive(Clone, Copy)]
pub enum InitialSums<'a> {
    Zero,
    /// A row-major matrix of the output's shape.
    Addend(&'a [f32]),
    /// What the earlier blocks of the depth have left in the output.
    Output,
}

/// The arguments of one call of a microkernel.
pub struct Operands<'a, Packed> {
    pub gemm: &'a Gemm<'a>,
    /// Some tiles of the strip.
    pub activations: &'a [Packed],
    /// The same tiles of the panel, as `[tile][lines_per_tile]`.
    pub weights: &'a [CacheLine],
    /// The dtype of `weights`, which is int8 if they were unpacked from int4.
    pub weight_dtype: WeightDtype,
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

impl<Packed> Operands<'_, Packed> {
    /// Returns the initial sums of the vector that starts at `row` and `column` of the output.
    ///
    /// # Safety
    /// The conditions of [`GemmKernel::multiply`] must hold.
    #[inline(always)]
    pub unsafe fn initial_sums(&self, row: usize, column: usize) -> [f32; LANES] {
        match self.initial_sums {
            InitialSums::Zero => [0.0; LANES],
            InitialSums::Addend(values) => {
                let width = self.gemm.width();
                zero_padded(values[row * width..][..width].get(column..).unwrap_or_default())
            }
            // SAFETY: an earlier call on this thread wrote it.
            InitialSums::Output => unsafe { self.output.read(row, column) },
        }
    }

    /// Prefetches the panel's part of some `rows` of the output. They lie far apart, and each would miss the cache when
    /// it is written.
    #[inline(always)]
    pub fn prefetch_output(&self, rows: Range<usize>) {
        for row in rows {
            // Two vectors touch three cache lines, unless they are aligned.
            for line in 0..3 {
                self.output.prefetch(row, self.first_column + line * LANES);
            }
        }
    }
}

/// Prefetches the weights that lie [`STREAMING_DISTANCE_LINES`] beyond those of one `step` through a tile.
#[inline(always)]
pub fn prefetch_streaming(weights: &[CacheLine], step: usize, lines_per_step: usize) {
    for line in 0..lines_per_step {
        prefetch_l2(weights.as_ptr().wrapping_add(STREAMING_DISTANCE_LINES + step * lines_per_step + line));
    }
}

/// Calls `$kernel.$method::<R>($operands, row)` for blocks of rows that cover `$num_rows`, the largest first. No `R`
/// exceeds `$max_rows`, and the method must return its `R`.
macro_rules! for_row_blocks {
    ($kernel:ident.$method:ident($operands:ident), $num_rows:expr, $max_rows:expr) => {{
        let mut row = 0;
        while row < $num_rows {
            row += match $num_rows - row {
                12.. if $max_rows >= 12 => $kernel.$method::<12>($operands, row),
                8.. if $max_rows >= 8 => $kernel.$method::<8>($operands, row),
                6.. if $max_rows >= 6 => $kernel.$method::<6>($operands, row),
                4.. if $max_rows >= 4 => $kernel.$method::<4>($operands, row),
                3.. if $max_rows >= 3 => $kernel.$method::<3>($operands, row),
                2.. if $max_rows >= 2 => $kernel.$method::<2>($operands, row),
                _ => $kernel.$method::<1>($operands, row),
            };
        }
    }};
}
pub(super) use for_row_blocks;
