//! New buffers that the threads which fill them touch first. Zeroing one beforehand would take a single thread
//! about as long as all of them take to compute it.

use std::mem::MaybeUninit;

use bytemuck::Pod;
use rayon::prelude::*;

use super::simd::LANES;

#[cfg(target_os = "linux")]
const LARGE_PAGE: usize = 2 << 20;

/// `len` values, of which `fill` is given each `share` with its number, as zeros.
pub fn in_shares<T: Pod + Send>(len: usize, share: usize, fill: impl Fn(usize, &mut [T]) + Sync) -> Vec<T> {
    fill_shares(Vec::with_capacity(len), len, share, fill)
}

pub fn zeros(len: usize) -> Vec<f32> {
    in_shares(len, 1 << 15, |_, _| {})
}

/// [`in_shares`] for weights. Where Linux has large pages, they are faulted in and read faster.
pub fn in_large_pages<T: Pod + Send>(len: usize, share: usize, fill: impl Fn(usize, &mut [T]) + Sync) -> Vec<T> {
    let values = Vec::<T>::with_capacity(len);
    #[cfg(target_os = "linux")]
    if len * size_of::<T>() >= LARGE_PAGE / 16 {
        let (start, before) = (values.as_ptr().cast::<u8>(), values.as_ptr().addr() % LARGE_PAGE);
        let bytes = (before + len * size_of::<T>()).next_multiple_of(LARGE_PAGE);
        // SAFETY: this advice changes no content, so it may cover neighbours, and addresses that are not mapped.
        unsafe { libc::madvise(start.wrapping_sub(before).cast_mut().cast(), bytes, libc::MADV_HUGEPAGE) };
    }
    fill_shares(values, len, share, fill)
}

fn fill_shares<T: Pod + Send>(
    mut values: Vec<T>,
    len: usize,
    share: usize,
    fill: impl Fn(usize, &mut [T]) + Sync,
) -> Vec<T> {
    let fill = |(index, part): (usize, &mut [MaybeUninit<T>])| {
        part.fill(MaybeUninit::zeroed());
        // SAFETY: the part was just zeroed, and zeros are a valid `Pod`.
        fill(index, unsafe { part.assume_init_mut() });
    };
    values.spare_capacity_mut()[..len].par_chunks_mut(share).enumerate().for_each(fill);
    // SAFETY: the parts cover the first `len` values.
    unsafe { values.set_len(len) };
    values
}

/// A matrix that threads write side by side, a vector at a time. A vector may reach beyond the end of its row.
pub struct Canvas {
    values: Vec<f32>,
    start: *mut f32,
    rows: usize,
    width: usize,
}

// SAFETY: the methods that touch the values are unsafe, and ask that no two threads share a cell.
unsafe impl Sync for Canvas {}

impl Canvas {
    pub fn new(rows: usize, width: usize) -> Self {
        let mut values = Vec::with_capacity(rows * width);
        Self { start: values.as_mut_ptr(), values, rows, width }
    }

    /// The cells of a vector that lie within the matrix: the first, and how many.
    #[inline(always)]
    fn cells(&self, row: usize, column: usize) -> (*mut f32, usize) {
        assert!(row < self.rows);
        (self.start.wrapping_add(row * self.width + column.min(self.width)), self.width.saturating_sub(column))
    }

    /// # Safety
    /// No other thread may be using these cells.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, values: [f32; LANES]) {
        // SAFETY: `cells` keeps within the allocation, and the caller has them to itself.
        unsafe {
            match self.cells(row, column) {
                (first, LANES..) => first.cast::<[f32; LANES]>().write(values),
                (first, count) => first.copy_from_nonoverlapping(values.as_ptr(), count),
            }
        }
    }

    /// # Safety
    /// This thread must have written these cells, and no other may be using them.
    #[inline(always)]
    pub unsafe fn read(&self, row: usize, column: usize) -> [f32; LANES] {
        let (first, count) = self.cells(row, column);
        // SAFETY: `cells` keeps within the allocation, and the caller has written them.
        padded(unsafe { std::slice::from_raw_parts(first, count.min(LANES)) })
    }

    /// # Safety
    /// Every cell must have been written.
    pub unsafe fn finish(mut self) -> Vec<f32> {
        // SAFETY: the caller has written that many values.
        unsafe { self.values.set_len(self.rows * self.width) };
        self.values
    }
}

/// The first `N` values, followed by zeros if there are fewer.
#[inline(always)]
pub fn padded<const N: usize>(values: &[f32]) -> [f32; N] {
    #[cold]
    #[inline(never)]
    fn short<const N: usize>(values: &[f32]) -> [f32; N] {
        let mut padded = [0.0; N];
        padded[..values.len()].copy_from_slice(values);
        padded
    }
    match values.first_chunk() {
        Some(whole) => *whole,
        None => short(values),
    }
}

/// Copies as many of the values as `out` has room for.
#[inline(always)]
pub fn copy_clipped(values: &[f32; LANES], out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = *values,
        None => out.copy_from_slice(&values[..out.len()]),
    }
}
