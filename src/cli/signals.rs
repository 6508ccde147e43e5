//! The signals that ask a process to end: Ctrl-C, the SIGTERM of Slurm and Docker, and the SIGHUP of a closed terminal.
//!
//! Only the command line installs handlers. The library learns of a signal through `Monitor::should_stop`.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::distributed::is_main_process;

/// The number of Ctrl-C's signal.
const SIGINT: i32 = 2;
/// Signals this close together count as one: `timeout`, systemd and a closing terminal each send two at once.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);
/// How long the other ranks leave it to rank 0 to end the job. Slurm and Kubernetes kill after 30 s.
const WAIT_FOR_MAIN_PROCESS: Duration = Duration::from_secs(20);

static HANDLERS_INSTALLED: AtomicBool = AtomicBool::new(false);
/// Whether a signal asks the work to stop. Otherwise it ends the process.
static STOPS_GRACEFULLY: AtomicBool = AtomicBool::new(false);
static STOP_REQUEST: Mutex<Option<StopRequest>> = Mutex::new(None);

/// The first signal that asked the work to stop.
#[derive(Clone, Copy)]
struct StopRequest {
    signal: i32,
    received_at: Instant,
}

/// Installs the handlers in process 1 of a container, since Linux lets no signal end that process unless it has a
/// handler.
pub fn listen_if_first_process() -> io::Result<()> {
    if std::process::id() == 1 { install_handlers() } else { Ok(()) }
}

/// From now on a signal asks the work to stop, and a second one ends the process.
pub fn stop_gracefully() -> io::Result<()> {
    STOPS_GRACEFULLY.store(true, Ordering::Relaxed);
    install_handlers()
}

/// Returns whether a signal has asked the work to stop.
pub fn should_stop() -> bool {
    stop_request().is_some()
}

/// Runs `work`, during which a signal asks it to stop. Before and after, a signal ends the process.
pub fn while_stopping_gracefully<T>(work: impl FnOnce() -> T) -> T {
    // Without handlers a signal ends the process, which is the next best thing.
    let _ = stop_gracefully();
    let result = work();
    STOPS_GRACEFULLY.store(false, Ordering::Relaxed);
    result
}

/// Returns whether it was Ctrl-C that asked the work to stop. If so, the request is forgotten and work can go on.
pub fn take_ctrl_c() -> bool {
    stop_request().take_if(|request| request.signal == SIGINT).is_some()
}

fn stop_request() -> MutexGuard<'static, Option<StopRequest>> {
    STOP_REQUEST.lock().unwrap_or_else(PoisonError::into_inner)
}

fn on_signal(signal: i32) {
    if !STOPS_GRACEFULLY.load(Ordering::Relaxed) {
        // This is the status that a shell reports for a process which this signal has ended.
        std::process::exit(128 + signal);
    }
    // A launcher signals all ranks. One that ended first would take rank 0 with it, in the middle of its tidying up.
    if !is_main_process() {
        std::thread::sleep(WAIT_FOR_MAIN_PROCESS);
        std::process::exit(1);
    }
    let mut request = stop_request();
    let Some(first) = *request else {
        *request = Some(StopRequest { signal, received_at: Instant::now() });
        return;
    };
    let is_duplicate = signal != SIGINT && first.received_at.elapsed() < DUPLICATE_WINDOW;
    if !is_duplicate {
        std::process::exit(1);
    }
}

fn install_handlers() -> io::Result<()> {
    if HANDLERS_INSTALLED.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    #[cfg(unix)]
    install_termination_handlers()?;
    ctrlc::set_handler(|| on_signal(SIGINT)).map_err(io::Error::other)
}

/// Handles SIGTERM and SIGHUP. `ctrlc` can catch these too, but cannot tell them apart or leave one out.
#[cfg(unix)]
fn install_termination_handlers() -> io::Result<()> {
    use signal_hook::consts::{SIGHUP, SIGTERM};

    let mut handled = vec![SIGTERM];
    // `nohup` has SIGHUP ignored, and a handler would undo that.
    if is_ignored(SIGHUP) == Some(false) {
        handled.push(SIGHUP);
    }
    let mut signals = signal_hook::iterator::Signals::new(handled)?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in signals.forever() {
            on_signal(signal);
        }
    })?;
    Ok(())
}

/// Returns whether the process ignores `signal`, or `None` on systems other than Linux, which do not tell.
#[cfg(unix)]
fn is_ignored(signal: i32) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    let mask = u128::from_str_radix(mask.trim(), 16).ok()?;
    Some(mask & (1 << (signal - 1)) != 0)
}
