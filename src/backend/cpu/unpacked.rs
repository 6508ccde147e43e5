//! Products of two row-major f32 matrices, read where they lie: low-rank factors, and the gradients of matrices.
//!
//! As in `product`, each output is one sum taken in order, whatever the threads and the other rows.

use std::array::from_fn;
use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use super::fresh::{copy_clipped, padded};
use super::simd::{LANES, Simd};

/// The outputs of one task.
const TASK_ROWS: usize = 48;
const TASK_COLUMNS: usize = 192;
/// Terms that are added in one sweep, so that their rows of `b` stay in the cache.
const SWEEP: usize = 96;

/// `a b`, or `aᵀ b` when transposed.
pub struct Unpacked<'a> {
    pub a: &'a [f32],
    pub b: &'a [f32],
    pub transposed: bool,
    /// The rows of `b`.
    pub depth: usize,
}

/// A block of the outputs.
struct Task<'a> {
    row: usize,
    column: usize,
    out: Vec<&'a mut [f32]>,
}

impl Unpacked<'_> {
    pub fn add_to<S: Simd>(&self, simd: S, out: &mut [f32]) {
        let width = self.b.len() / self.depth;
        let b = if width.is_multiple_of(LANES) {
            Cow::from(self.b)
        } else {
            let zeros = &[0.0; LANES][width % LANES..];
            self.b.chunks(width).flat_map(|row| [row, zeros]).collect::<Vec<_>>().concat().into()
        };
        let whole_vectors = Unpacked { b: &b, ..*self };

        // A short sum is bound by memory, which is read fastest in whole rows.
        let columns = if self.depth <= LANES { width } else { TASK_COLUMNS };
        let mut tasks = Vec::new();
        for (row, block) in (0..).step_by(TASK_ROWS).zip(out.chunks_mut(TASK_ROWS * width)) {
            let first = tasks.len();
            tasks.extend((0..width).step_by(columns).map(|column| Task { row, column, out: Vec::new() }));
            for row in block.chunks_mut(width) {
                tasks[first..].iter_mut().zip(row.chunks_mut(columns)).for_each(|(task, part)| task.out.push(part));
            }
        }
        tasks.into_par_iter().for_each(|task| whole_vectors.compute(simd, task));
    }

    fn compute<S: Simd>(&self, simd: S, Task { row, column, mut out }: Task) {
        let sweep = if out[0].len() <= LANES { self.depth } else { SWEEP };
        for first in (0..self.depth).step_by(sweep) {
            let (terms, mut done) = (first..self.depth.min(first + sweep), 0);
            while done < out.len() {
                let (corner, out) = ([row + done, column], &mut out[done..]);
                done += match out.len() {
                    8.. if S::WIDE => self.rows::<S, 8>(simd, corner, &terms, out),
                    6 | 7 | 9.. if S::ROWS >= 6 => self.rows::<S, 6>(simd, corner, &terms, out),
                    4.. if S::ROWS >= 4 => self.rows::<S, 4>(simd, corner, &terms, out),
                    2.. => self.rows::<S, 2>(simd, corner, &terms, out),
                    _ => self.rows::<S, 1>(simd, corner, &terms, out),
                };
            }
        }
    }

    /// Does the first `R` rows of `out`, which begins at `corner`, and returns `R`.
    #[inline(never)]
    fn rows<S: Simd, const R: usize>(
        &self,
        simd: S,
        corner: [usize; 2],
        terms: &Range<usize>,
        out: &mut [&mut [f32]],
    ) -> usize {
        simd.enable(
            #[inline(always)]
            || {
                let (width, mut done) = (out[0].len(), 0);
                while done < width {
                    done += if S::WIDE && width - done > LANES {
                        self.accumulate::<S, R, 2>(simd, corner, done, terms, out)
                    } else {
                        self.accumulate::<S, R, 1>(simd, corner, done, terms, out)
                    };
                }
            },
        );
        R
    }

    /// The innermost loop: `R` rows by `C` vectors of sums from column `offset` of `out`. Returns their width.
    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        [row, column]: [usize; 2],
        offset: usize,
        terms: &Range<usize>,
        out: &mut [&mut [f32]],
    ) -> usize {
        let mut sums = [[simd.splat(0.0); C]; R];
        for (sums, out) in sums.iter_mut().zip(&out[..R]) {
            for (c, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(&padded(&out[offset + c * LANES..]));
            }
        }
        let width = self.b.len() / self.depth;
        let b = self.b[terms.start * width..terms.end * width].chunks_exact(width);
        if self.transposed {
            let height = self.a.len() / self.depth;
            for (a, b) in self.a[terms.start * height..].chunks_exact(height).zip(b) {
                let a = &a[row..][..R];
                add_term(simd, &mut sums, from_fn(|r| a[r]), &b[column + offset..]);
            }
        } else {
            let a: [&[f32]; R] = from_fn(|r| &self.a[(row + r) * self.depth + terms.start..][..terms.len()]);
            for (term, b) in (0..terms.len()).zip(b) {
                add_term(simd, &mut sums, from_fn(|r| a[r][term]), &b[column + offset..]);
            }
        }
        for (sums, out) in sums.into_iter().zip(&mut out[..R]) {
            for (c, sum) in sums.into_iter().enumerate() {
                copy_clipped(&simd.store(sum), &mut out[offset + c * LANES..]);
            }
        }
        C * LANES
    }
}

#[inline(always)]
fn add_term<S: Simd, const R: usize, const C: usize>(simd: S, sums: &mut [[S::Vector; C]; R], a: [f32; R], b: &[f32]) {
    let b = &b.as_chunks::<LANES>().0[..C];
    for (sums, a) in sums.iter_mut().zip(a) {
        for (sum, b) in sums.iter_mut().zip(b) {
            *sum = simd.mul_add(simd.load(b), simd.splat(a), *sum);
        }
    }
}
