//! Catching the panics with which some dependencies answer bad input or a missing device, so that they become errors.
//!
//! The panic hook belongs to the program, so the library leaves it alone, and Rust's default hook still prints a panic
//! that is caught here. A program that wants silence installs a hook that consults [`is_catching_panic`].

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

thread_local! {
    /// Whether this thread is inside [`catch_panic`].
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The number of calls of [`catch_panic_with_threads`] that are running, on any thread.
static CALLS_WITH_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Runs `work`, and returns `None` if it panics.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let was_catching = IS_CATCHING.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    result.ok()
}

/// Runs `work`, which may also panic on threads of its own as a GPU runtime does, and returns the message if it panics.
///
/// While it runs, [`is_catching_panic`] is true on every thread.
pub(crate) fn catch_panic_with_threads<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    CALLS_WITH_THREADS.fetch_add(1, Ordering::SeqCst);
    let result = catch_unwind(AssertUnwindSafe(work));
    CALLS_WITH_THREADS.fetch_sub(1, Ordering::SeqCst);
    result.map_err(|payload| match payload.downcast::<String>() {
        Ok(formatted) => *formatted,
        Err(payload) => payload.downcast_ref::<&str>().copied().unwrap_or("it gave no reason").to_owned(),
    })
}

/// Returns whether a panic on this thread is expected, and will be reported as an error. A panic hook may then keep
/// quiet.
pub fn is_catching_panic() -> bool {
    IS_CATCHING.get() || CALLS_WITH_THREADS.load(Ordering::SeqCst) > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caught_panic_gives_none_and_restores_the_outer_state() {
        let still_catching = catch_panic(|| {
            assert_eq!(catch_panic(|| panic!("bad input")), None::<()>);
            IS_CATCHING.get()
        });
        assert_eq!(still_catching, Some(true));
        assert!(!IS_CATCHING.get());
    }

    #[test]
    fn other_threads_see_a_call_that_covers_them() {
        let seen = catch_panic_with_threads(|| std::thread::spawn(is_catching_panic).join().unwrap());
        assert_eq!(seen, Ok(true));
    }

    #[test]
    fn the_message_of_a_panic_is_kept() {
        assert_eq!(catch_panic_with_threads(|| panic!("no adapter")), Err::<(), _>("no adapter".to_owned()));
        let index = std::hint::black_box(3);
        assert_eq!(catch_panic_with_threads(|| panic!("no device {index}")), Err::<(), _>("no device 3".to_owned()));
    }
}
