//! The signals that ask a process to end: Ctrl-C, the SIGTERM of Slurm and Docker, and the SIGHUP of a closed terminal.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::distributed::is_main_process;

/// The number of Ctrl-C's signal.
const INTERRUPT: i32 = 2;
/// Requests this close together are one: `timeout`, systemd and a closing terminal each send two signals at once.
const ECHO: Duration = Duration::from_secs(1);
/// How long the other ranks leave it to rank 0 to end the job. Slurm and Kubernetes kill after 30 s.
const WAIT_FOR_WRITER: Duration = Duration::from_secs(20);

static IS_LISTENING: AtomicBool = AtomicBool::new(false);
static IS_CATCHING: AtomicBool = AtomicBool::new(false);
/// When the work was asked to stop.
static STOP: OnceLock<Instant> = OnceLock::new();

/// Linux lets no signal end process 1 of a container unless it has a handler for it.
pub fn listen_if_first_process() -> io::Result<()> {
    if std::process::id() == 1 { listen() } else { Ok(()) }
}

/// From now on a signal asks the work to stop, and a second one ends the process.
pub fn catch() -> io::Result<()> {
    IS_CATCHING.store(true, Ordering::Relaxed);
    listen()
}

pub fn should_stop() -> bool {
    STOP.get().is_some()
}

fn hear(signal: i32) {
    if !IS_CATCHING.load(Ordering::Relaxed) {
        // As a shell reports a process that this signal has ended.
        std::process::exit(128 + signal);
    }
    // A launcher signals all ranks. One that ended first would take rank 0 with it, in the middle of its tidying up.
    if !is_main_process() {
        std::thread::sleep(WAIT_FOR_WRITER);
        std::process::exit(1);
    }
    let is_first = STOP.set(Instant::now()).is_ok();
    let is_echo = signal != INTERRUPT && STOP.get().is_some_and(|first| first.elapsed() < ECHO);
    if !is_first && !is_echo {
        std::process::exit(1);
    }
}

fn listen() -> io::Result<()> {
    if IS_LISTENING.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    #[cfg(unix)]
    listen_for_termination()?;
    ctrlc::set_handler(|| hear(INTERRUPT)).map_err(io::Error::other)
}

/// `ctrlc` can catch these too, but cannot tell them apart or leave one out.
#[cfg(unix)]
fn listen_for_termination() -> io::Result<()> {
    use signal_hook::consts::{SIGHUP, SIGTERM};

    let mut wanted = vec![SIGTERM];
    // `nohup` has SIGHUP ignored, and a handler would undo that.
    if is_ignored(SIGHUP) == Some(false) {
        wanted.push(SIGHUP);
    }
    let mut signals = signal_hook::iterator::Signals::new(wanted)?;
    std::thread::Builder::new().name("signals".into()).spawn(move || signals.forever().for_each(hear))?;
    Ok(())
}

/// `None` on systems other than Linux, which do not tell.
#[cfg(unix)]
fn is_ignored(signal: i32) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    let mask = u128::from_str_radix(mask.trim(), 16).ok()?;
    Some(mask & (1 << (signal - 1)) != 0)
}
