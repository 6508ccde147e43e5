//! Runs a program that nobody trusts. `docs/sandbox.md` says what is stopped, and what is not.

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

pub use system::check;

const OUTPUT_BYTES: u64 = 1 << 20;
const SCRATCH_BYTES: u64 = 16 << 20;
/// What each file or folder counts for, however small it is.
const ENTRY_BYTES: u64 = 32 << 10;
const THREADS: usize = 256;

#[derive(Debug, Clone)]
pub struct Sandbox {
    pub time: Duration,
    pub memory_bytes: u64,
    /// What may be read besides the system's libraries. With `None`, the program is watched but not confined.
    pub readable: Option<Vec<PathBuf>>,
}

pub struct Ending {
    /// The limit that the program passed, if any.
    pub stopped: Option<&'static str>,
    /// The start of its standard error.
    pub report: String,
}

impl Sandbox {
    /// Runs `command` in a new folder, which is removed afterwards. The caller sets its environment.
    pub fn run(&self, mut command: Command, input: &[u8]) -> io::Result<Ending> {
        let scratch = tempfile::Builder::new().prefix("temper-scratch-").tempdir()?;
        // Files, unlike pipes, never block either side.
        let (mut stdin, stdout, mut stderr) = (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
        stdin.write_all(input).and_then(|()| stdin.rewind())?;
        command.current_dir(scratch.path()).stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        if let Some(readable) = &self.readable {
            system::confine(&mut command, self, readable, scratch.path())?;
        }

        let mut child = command.spawn()?;
        let stopped = self.watch(&mut child, [&stdout, &stderr], scratch.path());
        child.kill().and_then(|()| child.wait())?;
        let mut report = Vec::new();
        stderr.rewind().and_then(|()| stderr.take(4096).read_to_end(&mut report))?;
        Ok(Ending { stopped: stopped?, report: String::from_utf8_lossy(&report).into_owned() })
    }

    /// Returns when the program ends or passes a limit.
    fn watch(&self, child: &mut Child, outputs: [&File; 2], scratch: &Path) -> io::Result<Option<&'static str>> {
        let started = Instant::now();
        loop {
            let has_ended = child.try_wait()?.is_some();
            let threads = fs::read_dir(format!("/proc/{}/task", child.id())).map_or(0, Iterator::count);
            let limits = [
                (outputs[0].metadata()?.len() + outputs[1].metadata()?.len() > OUTPUT_BYTES, "it printed too much"),
                (room_left(scratch, SCRATCH_BYTES).is_none(), "it filled its scratch folder"),
                (!has_ended && threads > THREADS, "it started too many threads"),
                (!has_ended && started.elapsed() > self.time, "it ran out of time"),
            ];
            match limits.into_iter().find(|(is_passed, _)| *is_passed) {
                None if !has_ended => std::thread::sleep(Duration::from_millis(2)),
                passed => return Ok(passed.map(|(_, limit)| limit)),
            }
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
        sandbox.run(command, b"given\n").unwrap()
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
