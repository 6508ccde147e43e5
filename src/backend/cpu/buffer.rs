//! Output buffers that are first touched by the threads that fill them.
//!
//! Zeroing a buffer beforehand would take a single thread about as long as all of them take to compute it.

use std::mem::MaybeUninit;

use bytemuck::Pod;
use rayon::prelude::*;

use super::allocator::advise_huge_pages;
use super::simd::{LANES, prefetch_l2};

/// Returns an empty buffer with room for `len` values. A product strides through it, which is faster in huge pages.
fn allocate<T>(len: usize) -> Vec<T> {
    let mut values = Vec::with_capacity(len);
    advise_huge_pages(values.spare_capacity_mut());
    values
}

/// Allocates `len` values and initialises them in parallel.
///
/// `fill(chunk_index, chunk)` is called for every chunk of `chunk_len` values, which it receives zeroed.
pub fn par_init<T: Pod + Send>(len: usize, chunk_len: usize, fill: impl Fn(usize, &mut [T]) + Sync) -> Vec<T> {
    let mut values = allocate(len);
    values.spare_capacity_mut()[..len].par_chunks_mut(chunk_len).enumerate().for_each(|(chunk_index, chunk)| {
        chunk.fill(MaybeUninit::zeroed());
        // SAFETY: the chunk was just zeroed, and zeros are a valid `Pod`.
        fill(chunk_index, unsafe { chunk.assume_init_mut() });
    });
    // SAFETY: the chunks cover the first `len` values.
    unsafe { values.set_len(len) };
    values
}

/// Returns `len` zeros, written in parallel.
pub fn par_zeros(len: usize) -> Vec<f32> {
    par_init(len, 1 << 15, |_, _| {})
}

/// An uninitialised `[rows, width]` matrix of which several threads write disjoint blocks, a SIMD vector at a time.
///
/// A vector may reach beyond the end of its row. The lanes that do are dropped on writing, and are zero on reading.
pub struct SharedOutput {
    values: Vec<f32>,
    /// The start of `values`, through which the threads write.
    base: *mut f32,
    rows: usize,
    width: usize,
}

// SAFETY: the methods that touch the values are unsafe, and require that no two threads share an element.
unsafe impl Sync for SharedOutput {}

impl SharedOutput {
    pub fn new(rows: usize, width: usize) -> Self {
        let mut values = allocate(rows * width);
        Self { base: values.as_mut_ptr(), values, rows, width }
    }

    /// Returns the address of an element, or that of the row's end if `column` lies beyond it.
    #[inline(always)]
    fn element_ptr(&self, row: usize, column: usize) -> *mut f32 {
        assert!(row < self.rows);
        self.base.wrapping_add(row * self.width + column.min(self.width))
    }

    /// Prefetches the cache line of an element.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize) {
        prefetch_l2(self.element_ptr(row, column).cast());
    }

    /// Writes the vector that starts at `row` and `column`.
    ///
    /// # Safety
    /// No other thread may be using these elements.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, values: [f32; LANES]) {
        let first = self.element_ptr(row, column);
        let remaining = self.width.saturating_sub(column);
        // SAFETY: no more is written than remains of the row, and the caller has those elements to itself.
        unsafe {
            if remaining >= LANES {
                first.cast::<[f32; LANES]>().write(values);
            } else {
                // This copy of the values is what keeps the usual case from going through the stack.
                let last_values = std::hint::black_box(values);
                first.copy_from_nonoverlapping(last_values.as_ptr(), remaining);
            }
        }
    }

    /// Reads the vector that starts at `row` and `column`.
    ///
    /// # Safety
    /// This thread must have written these elements, and no other may be using them.
    #[inline(always)]
    pub unsafe fn read(&self, row: usize, column: usize) -> [f32; LANES] {
        let first = self.element_ptr(row, column);
        let remaining = self.width.saturating_sub(column);
        // SAFETY: no more is read than remains of the row, and the caller has written those elements.
        zero_padded(unsafe { std::slice::from_raw_parts(first, remaining.min(LANES)) })
    }

    /// Returns the matrix in row-major order.
    ///
    /// # Safety
    /// Every element must have been written.
    pub unsafe fn into_vec(mut self) -> Vec<f32> {
        // SAFETY: the caller has written that many values.
        unsafe { self.values.set_len(self.rows * self.width) };
        self.values
    }
}

/// Returns the first `N` values, followed by zeros if there are fewer.
#[inline(always)]
pub fn zero_padded<const N: usize>(values: &[f32]) -> [f32; N] {
    #[cold]
    #[inline(never)]
    fn pad<const N: usize>(values: &[f32]) -> [f32; N] {
        let mut padded = [0.0; N];
        padded[..values.len()].copy_from_slice(values);
        padded
    }
    // Choosing a reference and not a value spares the usual case a copy through the stack.
    let padded;
    let source = match values.first_chunk() {
        Some(whole) => whole,
        None => {
            padded = pad(values);
            &padded
        }
    };
    *source
}

/// Copies as many lanes of a vector as `out` has room for.
#[inline(always)]
pub fn copy_truncated(values: &[f32; LANES], out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = *values,
        // As in `SharedOutput::write`, the copy keeps the usual case from going through the stack.
        None => out.copy_from_slice(&std::hint::black_box(*values)[..out.len()]),
    }
}
