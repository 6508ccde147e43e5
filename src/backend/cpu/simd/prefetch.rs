//! Software prefetching. Any address may be given, valid or not. Only x86-64 acts on it.

use super::vector::CacheLine;

/// Hints that `line` will be read next, so that it is fetched into the first-level cache.
#[inline(always)]
pub fn prefetch_l1(line: *const CacheLine) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every x86-64 processor has the instruction, and it never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) }
        }
        _ => { let _ = line; }
    }
}

/// Hints that `line` will be read soon, so that it is fetched into the second-level cache.
#[inline(always)]
pub fn prefetch_l2(line: *const CacheLine) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: every x86-64 processor has the instruction, and it never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
        }
        _ => { let _ = line; }
    }
}
