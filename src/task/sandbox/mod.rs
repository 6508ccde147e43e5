//! Runs a program that nobody trusts. `docs/sandbox.md` says what is stopped, and what is not.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod broker;
mod family;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[path = "linux.rs"]
mod system;
#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[path = "unsupported.rs"]
mod system;

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use family::Family;
use system::Broker;
pub use system::check;

use crate::util::monitor::Monitor;

/// What stopped a program that passed no limit.
pub const ON_REQUEST: &str = "stopped on request";

const OUTPUT_BYTES: u64 = 1 << 20;
const SCRATCH_BYTES: u64 = 16 << 20;
/// What each file or folder counts for, however small it is.
const ENTRY_BYTES: u64 = 32 << 10;
const THREADS: usize = 256;
const TICK: Duration = Duration::from_millis(2);

#[derive(Debug, Clone)]
pub struct Sandbox {
    pub time: Duration,
    pub memory_bytes: u64,
    /// What may be read besides the system's libraries. With `None`, the program is watched but not confined.
    pub readable: Option<Vec<PathBuf>>,
}

pub struct Ending {
    /// The limit that the program passed, or [`ON_REQUEST`].
    pub stopped: Option<&'static str>,
    /// The start of its standard error.
    pub report: String,
}

impl Sandbox {
    /// Runs `command` in a new folder, which is removed afterwards. The caller sets its environment.
    pub fn run(&self, mut command: Command, input: &[u8], monitor: &dyn Monitor) -> io::Result<Ending> {
        let scratch = tempfile::Builder::new().prefix("temper-scratch-").tempdir()?;
        // Files, unlike pipes, never block either side.
        let (mut stdin, stdout, mut stderr) = (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
        stdin.write_all(input).and_then(|()| stdin.rewind())?;
        command.current_dir(scratch.path()).stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let (mut family, broker) = match &self.readable {
            Some(readable) => {
                let broker = system::confine(&mut command, self, readable, scratch.path())?;
                (Family::spawn_alone(&mut command)?, Some(broker))
            }
            None => (Family::spawn(&mut command)?, None),
        };
        let stopped = self.watch(&mut family.child, broker, [&stdout, &stderr], scratch.path(), monitor);
        drop(family);
        #[cfg(unix)]
        make_removable(scratch.path());
        let mut report = Vec::new();
        stderr.rewind().and_then(|()| stderr.take(4096).read_to_end(&mut report))?;
        Ok(Ending { stopped: stopped?, report: String::from_utf8_lossy(&report).into_owned() })
    }

    /// Returns when the program ends or passes a limit, or the work is asked to stop.
    fn watch(
        &self,
        child: &mut Child,
        mut broker: Option<Broker>,
        outputs: [&File; 2],
        scratch: &Path,
        monitor: &dyn Monitor,
    ) -> io::Result<Option<&'static str>> {
        let started = Instant::now();
        loop {
            let has_ended = child.try_wait()?.is_some();
            let threads = fs::read_dir(format!("/proc/{}/task", child.id())).map_or(0, Iterator::count);
            let limits = [
                (outputs[0].metadata()?.len() + outputs[1].metadata()?.len() > OUTPUT_BYTES, "it printed too much"),
                (room_left(scratch, SCRATCH_BYTES).is_none(), "it filled its scratch folder"),
                (!has_ended && threads > THREADS, "it started too many threads"),
                (!has_ended && started.elapsed() > self.time, "it ran out of time"),
                (monitor.should_stop(), ON_REQUEST),
            ];
            let passed = limits.into_iter().find(|(is_passed, _)| *is_passed);
            if has_ended || passed.is_some() {
                return Ok(passed.map(|(_, limit)| limit));
            }
            // One request is often followed by another at once.
            let has_served = broker.as_mut().is_some_and(|broker| broker.serve(child.id()));
            std::thread::sleep(if has_served { TICK / 10 } else { TICK });
        }
    }
}

/// Undoes what a program did to the modes of `folder` and the folders in it.
#[cfg(unix)]
fn make_removable(folder: &Path) {
    let _ = fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        // This does not follow a link.
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            make_removable(&entry.path());
        }
    }
}

/// What remains of `room` after all in `folder`, or `None` if nothing does or a part is hidden from view.
fn room_left(folder: &Path, room: u64) -> Option<u64> {
    let entries = match fs::read_dir(folder) {
        Err(cause) => return (cause.kind() == io::ErrorKind::NotFound).then_some(room),
        Ok(entries) => entries,
    };
    entries.flatten().try_fold(room, |room, entry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => room_left(&entry.path(), room.checked_sub(ENTRY_BYTES)?),
        metadata => room.checked_sub(metadata.map_or(0, |metadata| metadata.len()).max(ENTRY_BYTES)),
    })
}

/// With the shell as the program, so that no Python is needed. `tests/cli/code.rs` goes further with it.
#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn shell(script: &str, argument: &Path) -> Ending {
        let sandbox =
            Sandbox { time: Duration::from_secs(2), memory_bytes: 1 << 28, readable: Some(vec!["/bin/sh".into()]) };
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script, "sh"]).arg(argument).env_clear();
        sandbox.run(command, b"given\n", &()).unwrap()
    }

    #[test]
    fn only_the_scratch_folder_is_open() {
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("diary"), "private\n").unwrap();
        let script = r#"read a; echo $a > own; read b < own; read c < "$1/diary"; echo x > "$1/diary"; echo x > "$1/new"; echo "[$b$c]" >&2"#;
        let ending = shell(script, outside.path());
        assert!(ending.stopped.is_none() && ending.report.ends_with("[given]\n"), "{}", ending.report);
        assert_eq!(fs::read_to_string(outside.path().join("diary")).unwrap(), "private\n");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
        assert!(!shell("(echo forked >&2)", outside.path()).report.contains("forked"));
    }

    #[test]
    fn each_limit_stops_a_program() {
        for (script, limit) in [
            ("while :; do :; done", "it ran out of time"),
            ("while :; do printf %9999s; done", "it printed too much"),
            ("while :; do i=$((i+1)); printf %999999s > $i; done", "it filled its scratch folder"),
        ] {
            assert_eq!(shell(script, Path::new("")).stopped, Some(limit));
        }
    }
}
