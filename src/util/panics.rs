//! Dependencies that answer bad input or a missing device with a panic, run so that it becomes an error.

use std::cell::Cell;
use std::panic;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many calls of [`contained_everywhere`] are under way.
static SILENCED: AtomicUsize = AtomicUsize::new(0);

/// [`contained`] for work that may also panic on threads of its own.
pub(crate) fn catch_panic_with_threads<T>(work: impl FnOnce() -> T) -> Option<T> {
    SILENCED.fetch_add(1, Ordering::SeqCst);
    let result = catch_panic(work);
    SILENCED.fetch_sub(1, Ordering::SeqCst);
    result
}

/// Runs a dependency that answers some bad input with a panic. `None` if it did, and then nothing was printed.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_CONTAINED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CONTAINED.get() && SILENCED.load(Ordering::SeqCst) == 0 {
                report(info);
            }
        }));
    });
    let outer = IS_CONTAINED.replace(true);
    let result = panic::catch_unwind(panic::AssertUnwindSafe(work));
    IS_CONTAINED.set(outer);
    result.ok()
}
