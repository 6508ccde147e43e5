//! The memory of packed weights, in transparent huge pages.
//!
//! Huge pages are faulted in and read faster, but most matrices of a small model are less than one such page. So
//! weights are cut from shared blocks that Temper owns whole, and can give advice on without touching anyone else's
//! memory.

use std::ops::{Deref, DerefMut};
use std::sync::{LazyLock, Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use bytes::{Buf, BytesMut};

use super::allocator::{HUGE_PAGE_BYTES, advise_huge_pages};
use super::simd::CacheLine;

/// The size of a shared block. It is freed when the last of its weights is, and what is never written takes no memory.
const BLOCK_BYTES: usize = 32 * HUGE_PAGE_BYTES;
/// Smaller weights gain nothing from huge pages, and larger ones fill enough of their own.
const SHARED_SIZES: std::ops::Range<usize> = HUGE_PAGE_BYTES / 16..4 * HUGE_PAGE_BYTES;

/// What is left of the newest shared block.
static FREE: LazyLock<Mutex<BytesMut>> = LazyLock::new(Mutex::default);

/// Cache lines that start as zeros.
pub struct WeightMemory {
    bytes: BytesMut,
}

impl WeightMemory {
    pub fn zeroed(num_lines: usize) -> Self {
        let len = num_lines * size_of::<CacheLine>();
        if !SHARED_SIZES.contains(&len) {
            return Self { bytes: allocate(len, align_of::<CacheLine>()) };
        }
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        if free.len() < len {
            *free = allocate(BLOCK_BYTES, HUGE_PAGE_BYTES);
        }
        Self { bytes: free.split_to(len) }
    }
}

/// Returns `len` zero bytes that start at a multiple of `alignment`.
fn allocate(len: usize, alignment: usize) -> BytesMut {
    let mut bytes = BytesMut::zeroed(len + alignment);
    let address = bytes.as_ptr().addr();
    bytes.advance(address.next_multiple_of(alignment) - address);
    bytes.truncate(len);
    advise_huge_pages(&mut bytes);
    bytes
}

impl Deref for WeightMemory {
    type Target = [CacheLine];

    #[inline(always)]
    fn deref(&self) -> &[CacheLine] {
        cast_slice(&self.bytes)
    }
}

impl DerefMut for WeightMemory {
    fn deref_mut(&mut self) -> &mut [CacheLine] {
        cast_slice_mut(&mut self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_of_any_size_start_as_zeros_and_do_not_overlap() {
        let sizes = [64, SHARED_SIZES.start, SHARED_SIZES.start + 64, SHARED_SIZES.end - 64, SHARED_SIZES.end];
        let mut weights = sizes.map(|bytes| WeightMemory::zeroed(bytes / size_of::<CacheLine>()));
        for ((mark, weight), size) in (1..).zip(&mut weights).zip(sizes) {
            assert!(cast_slice::<_, u8>(weight) == vec![0; size]);
            cast_slice_mut::<_, u8>(weight).fill(mark);
        }
        for ((mark, weight), size) in (1..).zip(&weights).zip(sizes) {
            assert!(cast_slice::<_, u8>(weight) == vec![mark; size]);
        }
    }
}
