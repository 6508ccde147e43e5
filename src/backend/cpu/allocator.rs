//! Hints to the allocator and to the operating system. They change speed, and never a result.

/// The size of a transparent huge page on Linux.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Tells glibc to keep freed activations for reuse. By default it returns them to the operating system, and they are
/// faulted in again at the next layer.
///
/// The setting holds for the whole process, so only a program calls this, never the library.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock and only changes its thresholds.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
}

/// Asks Linux to back `memory` with transparent huge pages, which are faulted in and read faster.
///
/// The advice covers only the huge pages that lie wholly inside `memory`, since what surrounds it belongs to others.
#[cfg(target_os = "linux")]
pub fn advise_huge_pages<T>(memory: &mut [T]) {
    let start = memory.as_mut_ptr().cast::<u8>();
    let pages = whole_huge_pages(start.addr()..start.addr() + size_of_val(memory));
    if !pages.is_empty() {
        // SAFETY: the pages lie inside `memory`, and this advice does not change their content.
        unsafe { libc::madvise(start.with_addr(pages.start).cast(), pages.len(), libc::MADV_HUGEPAGE) };
    }
}

/// Does nothing, since only Linux has transparent huge pages.
#[cfg(not(target_os = "linux"))]
pub fn advise_huge_pages<T>(_memory: &mut [T]) {}

/// Rounds a range of addresses inward to whole huge pages. The result may be empty.
#[cfg(target_os = "linux")]
fn whole_huge_pages(addresses: std::ops::Range<usize>) -> std::ops::Range<usize> {
    addresses.start.next_multiple_of(HUGE_PAGE_BYTES)..addresses.end / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::{HUGE_PAGE_BYTES as PAGE, whole_huge_pages};

    #[test]
    fn huge_page_advice_stays_inside_the_allocation() {
        assert_eq!(whole_huge_pages(PAGE..3 * PAGE), PAGE..3 * PAGE);
        assert_eq!(whole_huge_pages(PAGE + 64..4 * PAGE - 64), 2 * PAGE..3 * PAGE);
        assert!(whole_huge_pages(PAGE + 64..2 * PAGE + 64).is_empty());
        assert!(whole_huge_pages(PAGE + 64..PAGE + 128).is_empty());
    }
}
