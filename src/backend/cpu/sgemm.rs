//! Products of two row-major f32 matrices that are read in place, without packing. They serve LoRA's factors and the
//! gradients of weight matrices.
//!
//! As in `gemm`, each output is one sum taken in order, whatever the threads and the other rows.

use std::array::from_fn;
use std::borrow::Cow;
use std::ops::Range;
use std::slice::ChunksExact;

use rayon::prelude::*;

use super::buffer::{copy_truncated, zero_padded};
use super::simd::{LANES, Simd, prefetch_l2};

/// The rows of the output that one task computes.
const TASK_ROWS: usize = 48;
/// The columns of the output that one task computes.
const TASK_COLUMNS: usize = 192;
/// The terms of each sum that are added in one pass, so that their rows of `b` stay in the cache.
const DEPTH_BLOCK: usize = 96;
/// The vectors of one row that a short sum accumulates side by side.
const SHORT_SUM_VECTORS: usize = 4;

/// Whether a matrix enters a product transposed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transpose {
    No,
    Yes,
}

/// The product `a b`, or `aᵀ b`.
pub struct Sgemm<'a> {
    /// `[rows, depth]`, or `[depth, rows]` if it is transposed.
    pub a: &'a [f32],
    /// `[depth, width]`.
    pub b: &'a [f32],
    pub transpose_a: Transpose,
    pub depth: usize,
}

/// The row and the column of the output at which a block starts.
#[derive(Clone, Copy)]
struct Origin {
    row: usize,
    column: usize,
}

/// A block of the output that one thread computes.
struct Task<'a> {
    origin: Origin,
    /// The block's part of each of its rows.
    out: Vec<&'a mut [f32]>,
}

impl Sgemm<'_> {
    /// Adds the product to `out`, `[rows, width]`.
    pub fn add_to<S: Simd>(&self, simd: S, out: &mut [f32]) {
        let width = self.b.len() / self.depth;
        let padded_b = pad_rows_to_vectors(self.b, width);
        let padded = Sgemm { b: &padded_b, ..*self };
        if self.depth <= LANES && self.transpose_a == Transpose::No {
            let rows = out.par_chunks_mut(width).zip(self.a.par_chunks(self.depth)).with_min_len(TASK_ROWS / 4);
            rows.for_each(|(out_row, a_row)| {
                simd.enable(
                    #[inline(always)]
                    || padded.add_short_sums(simd, a_row, out_row),
                );
            });
            return;
        }
        split_into_tasks(out, width).into_par_iter().for_each(|task| padded.run_task(simd, task));
    }

    /// Adds `a_row b` to `out_row`. A short sum is bound by memory, which is read fastest one whole row after another.
    #[inline(always)]
    fn add_short_sums<S: Simd>(&self, simd: S, a_row: &[f32], out_row: &mut [f32]) {
        let (b_vectors, _) = self.b.as_chunks::<LANES>();
        let b_rows = b_vectors.chunks_exact(b_vectors.len() / self.depth);
        let (vectors, tail) = out_row.as_chunks_mut::<LANES>();
        let num_vectors = vectors.len();
        let (blocks, last_vectors) = vectors.as_chunks_mut::<SHORT_SUM_VECTORS>();
        for (index, block) in blocks.iter_mut().enumerate() {
            add_to_vectors::<S, SHORT_SUM_VECTORS>(simd, block, a_row, b_rows.clone(), index * SHORT_SUM_VECTORS);
        }
        for (index, vector) in (num_vectors - last_vectors.len()..).zip(last_vectors) {
            add_to_vectors::<S, 1>(simd, std::array::from_mut(vector), a_row, b_rows.clone(), index);
        }
        if !tail.is_empty() {
            let mut padded_tail = [zero_padded(tail)];
            add_to_vectors::<S, 1>(simd, &mut padded_tail, a_row, b_rows.clone(), num_vectors);
            copy_truncated(&padded_tail[0], tail);
        }
    }

    fn run_task<S: Simd>(&self, simd: S, mut task: Task) {
        let depth_block = if task.out[0].len() <= LANES { self.depth } else { DEPTH_BLOCK };
        for first_term in (0..self.depth).step_by(depth_block) {
            let terms = first_term..self.depth.min(first_term + depth_block);
            let mut rows_done = 0;
            while rows_done < task.out.len() {
                let origin = Origin { row: task.origin.row + rows_done, ..task.origin };
                let out = &mut task.out[rows_done..];
                rows_done += match out.len() {
                    8.. if S::WIDE_REGISTERS => self.run_rows::<S, 8>(simd, origin, &terms, out),
                    6 | 7 | 9.. if S::GEMM_ROWS >= 6 => self.run_rows::<S, 6>(simd, origin, &terms, out),
                    4.. if S::GEMM_ROWS >= 4 => self.run_rows::<S, 4>(simd, origin, &terms, out),
                    2.. => self.run_rows::<S, 2>(simd, origin, &terms, out),
                    _ => self.run_rows::<S, 1>(simd, origin, &terms, out),
                };
            }
        }
    }

    /// Adds some `terms` of the sums to the first `R` rows of `out`, which starts at `origin`. Returns `R`.
    #[inline(never)]
    fn run_rows<S: Simd, const R: usize>(
        &self,
        simd: S,
        origin: Origin,
        terms: &Range<usize>,
        out: &mut [&mut [f32]],
    ) -> usize {
        simd.enable(
            #[inline(always)]
            || {
                let width = out[0].len();
                let mut columns_done = 0;
                while columns_done < width {
                    columns_done += if S::WIDE_REGISTERS && width - columns_done > LANES {
                        self.run_block::<S, R, 2>(simd, origin, columns_done, terms, out)
                    } else {
                        self.run_block::<S, R, 1>(simd, origin, columns_done, terms, out)
                    };
                }
            },
        );
        R
    }

    /// Accumulates `R` rows by `C` vectors in registers, from column `offset` of `out`. Returns the number of columns.
    #[inline(always)]
    fn run_block<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        origin: Origin,
        offset: usize,
        terms: &Range<usize>,
        out: &mut [&mut [f32]],
    ) -> usize {
        let mut sums = [[simd.splat(0.0); C]; R];
        for (row_sums, out_row) in sums.iter_mut().zip(&out[..R]) {
            for (c, sum) in row_sums.iter_mut().enumerate() {
                *sum = simd.load(&zero_padded(&out_row[offset + c * LANES..]));
            }
        }

        let b_width = self.b.len() / self.depth;
        let b_rows = self.b[terms.start * b_width..terms.end * b_width].chunks_exact(b_width);
        let column = origin.column + offset;
        match self.transpose_a {
            Transpose::Yes => {
                let a_width = self.a.len() / self.depth;
                for (a_row, b_row) in self.a[terms.start * a_width..].chunks_exact(a_width).zip(b_rows) {
                    let a = &a_row[origin.row..][..R];
                    // The rows of `b` lie too far apart for the processor to foresee those of the next pass.
                    for c in 0..C {
                        prefetch_l2(b_row.as_ptr().wrapping_add(DEPTH_BLOCK * b_width + column + c * LANES).cast());
                    }
                    add_outer_product(simd, &mut sums, from_fn(|r| a[r]), &b_row[column..]);
                }
            }
            Transpose::No => {
                let a_rows: [&[f32]; R] =
                    from_fn(|r| &self.a[(origin.row + r) * self.depth + terms.start..][..terms.len()]);
                for (term, b_row) in (0..terms.len()).zip(b_rows) {
                    add_outer_product(simd, &mut sums, from_fn(|r| a_rows[r][term]), &b_row[column..]);
                }
            }
        }

        for r in 0..R {
            for c in 0..C {
                copy_truncated(&simd.store(sums[r][c]), &mut out[r][offset + c * LANES..]);
            }
        }
        C * LANES
    }
}

/// Adds to `out` the `C` vectors of each of `b_rows` from `first_vector` on, weighted by `a_row`.
#[inline(always)]
fn add_to_vectors<S: Simd, const C: usize>(
    simd: S,
    out: &mut [[f32; LANES]; C],
    a_row: &[f32],
    b_rows: ChunksExact<[f32; LANES]>,
    first_vector: usize,
) {
    let mut sums = [[simd.splat(0.0); C]];
    for (sum, vector) in sums[0].iter_mut().zip(&*out) {
        *sum = simd.load(vector);
    }
    for (&a, b_row) in a_row.iter().zip(b_rows) {
        add_outer_product(simd, &mut sums, [a], b_row[first_vector..].as_flattened());
    }
    for (vector, sum) in out.iter_mut().zip(sums[0]) {
        *vector = simd.store(sum);
    }
}

/// Pads each row of a matrix with zeros to a whole number of vectors. It copies only if that is needed.
fn pad_rows_to_vectors(matrix: &[f32], width: usize) -> Cow<'_, [f32]> {
    if width.is_multiple_of(LANES) {
        return Cow::Borrowed(matrix);
    }
    let padding = &[0.0; LANES][width % LANES..];
    let mut padded = Vec::with_capacity(matrix.len() / width * (width + padding.len()));
    for row in matrix.chunks(width) {
        padded.extend_from_slice(row);
        padded.extend_from_slice(padding);
    }
    Cow::Owned(padded)
}

/// Cuts `out`, `[rows, width]`, into blocks of up to [`TASK_ROWS`] by [`TASK_COLUMNS`].
fn split_into_tasks(out: &mut [f32], width: usize) -> Vec<Task<'_>> {
    let mut tasks = Vec::new();
    for (row_block, rows) in out.chunks_mut(TASK_ROWS * width).enumerate() {
        let first_task = tasks.len();
        for column in (0..width).step_by(TASK_COLUMNS) {
            tasks.push(Task { origin: Origin { row: row_block * TASK_ROWS, column }, out: Vec::new() });
        }
        for row in rows.chunks_mut(width) {
            for (task, columns) in tasks[first_task..].iter_mut().zip(row.chunks_mut(TASK_COLUMNS)) {
                task.out.push(columns);
            }
        }
    }
    tasks
}

/// Adds the outer product of `a` and the first `C` vectors of `b` to `sums`.
#[inline(always)]
fn add_outer_product<S: Simd, const R: usize, const C: usize>(
    simd: S,
    sums: &mut [[S::Vector; C]; R],
    a: [f32; R],
    b: &[f32],
) {
    let (b_vectors, _) = b.as_chunks::<LANES>();
    let b_vectors = &b_vectors[..C];
    for (row_sums, a) in sums.iter_mut().zip(a) {
        for (sum, b) in row_sums.iter_mut().zip(b_vectors) {
            *sum = simd.mul_add(simd.load(b), simd.splat(a), *sum);
        }
    }
}
