//! Starts a program in the sandbox, and watches it until it exits or exceeds a limit.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use super::limits::{MAX_OUTPUT_BYTES, MAX_THREADS, StopReason};
use super::platform::{self, Broker};
use super::process_tree::ProcessTree;
use super::scratch;
use crate::util::monitor::Monitor;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How much of a program's standard error is returned.
const KEPT_STDERR_BYTES: u64 = 4096;

/// The limits under which a program runs.
#[derive(Debug, Clone)]
pub struct Sandbox {
    /// The limit on wall-clock time.
    pub timeout: Duration,
    /// The limit on address space, which holds only for a confined program.
    pub memory_bytes: u64,
    /// What the program may read besides the system's libraries. With `None`, it is watched but not confined.
    pub readable_paths: Option<Vec<PathBuf>>,
}

/// How a sandboxed program ended.
pub struct SandboxResult {
    /// Why the program was stopped, or `None` if it exited by itself within all limits.
    pub stop_reason: Option<StopReason>,
    /// The start of its standard error.
    pub stderr: String,
}

/// The temporary files that take a program's output. Files, unlike pipes, never block either side.
struct OutputFiles {
    stdout: File,
    stderr: File,
}

impl OutputFiles {
    fn total_bytes(&self) -> io::Result<u64> {
        Ok(self.stdout.metadata()?.len() + self.stderr.metadata()?.len())
    }

    fn into_stderr_text(mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.stderr.rewind()?;
        self.stderr.take(KEPT_STDERR_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Sandbox {
    /// Runs `command` on `input` in a new scratch folder, which is removed afterwards.
    ///
    /// The caller sets the command's environment.
    pub fn run(&self, mut command: Command, input: &[u8], monitor: &dyn Monitor) -> io::Result<SandboxResult> {
        let scratch_dir = tempfile::Builder::new().prefix("temper-scratch-").tempdir()?;
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input)?;
        stdin.rewind()?;
        let output = OutputFiles { stdout: tempfile::tempfile()?, stderr: tempfile::tempfile()? };
        command.current_dir(scratch_dir.path());
        command.stdin(stdin).stdout(output.stdout.try_clone()?).stderr(output.stderr.try_clone()?);

        let broker = match &self.readable_paths {
            Some(paths) => Some(platform::confine(&mut command, self.memory_bytes, paths, scratch_dir.path())?),
            None => None,
        };
        let is_confined = broker.is_some();
        let mut process = if is_confined {
            ProcessTree::spawn_without_watchdog(&mut command)?
        } else {
            ProcessTree::spawn(&mut command)?
        };
        let stop_reason = self.watch(&mut process.child, broker, &output, scratch_dir.path(), monitor);

        // The program is killed and its folder is made removable even if watching it failed.
        drop(process);
        #[cfg(unix)]
        scratch::make_removable(scratch_dir.path());
        let stderr = output.into_stderr_text()?;
        Ok(SandboxResult { stop_reason: stop_reason?, stderr })
    }

    /// Serves the program's requests until it exits or exceeds a limit, or until the monitor asks to stop.
    fn watch(
        &self,
        child: &mut Child,
        mut broker: Option<Broker>,
        output: &OutputFiles,
        scratch_dir: &Path,
        monitor: &dyn Monitor,
    ) -> io::Result<Option<StopReason>> {
        let started_at = Instant::now();
        loop {
            // What a program wrote is measured once more after it has exited.
            let is_running = child.try_wait()?.is_none();
            if output.total_bytes()? > MAX_OUTPUT_BYTES {
                return Ok(Some(StopReason::OutputLimit));
            }
            if scratch::exceeds_quota(scratch_dir) {
                return Ok(Some(StopReason::ScratchLimit));
            }
            if is_running && count_threads(child) > MAX_THREADS {
                return Ok(Some(StopReason::ThreadLimit));
            }
            if is_running && started_at.elapsed() > self.timeout {
                return Ok(Some(StopReason::Timeout));
            }
            if monitor.should_stop() {
                return Ok(Some(StopReason::Interrupted));
            }
            if !is_running {
                return Ok(None);
            }
            // One request is often followed by another at once, so the next wait is shorter.
            let has_served = broker.as_mut().is_some_and(|broker| broker.serve(child.id()));
            std::thread::sleep(if has_served { POLL_INTERVAL / 10 } else { POLL_INTERVAL });
        }
    }
}

/// Returns the number of the child's threads, or 0 on a system without `/proc`.
fn count_threads(child: &Child) -> usize {
    fs::read_dir(format!("/proc/{}/task", child.id())).map_or(0, Iterator::count)
}

/// These tests run the shell, so that they need no Python. `tests/cli/code.rs` goes further with Python.
#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn run_shell(script: &str, argument: &Path) -> SandboxResult {
        let readable_paths = Some(vec!["/bin/sh".into()]);
        let sandbox = Sandbox { timeout: Duration::from_secs(2), memory_bytes: 1 << 28, readable_paths };
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script, "sh"]).arg(argument).env_clear();
        sandbox.run(command, b"given\n", &()).unwrap()
    }

    #[test]
    fn only_the_scratch_folder_is_accessible() {
        let outside = tempfile::tempdir().unwrap();
        fs::write(outside.path().join("diary"), "private\n").unwrap();
        let script = r#"read a; echo $a > own; read b < own; read c < "$1/diary"; echo x > "$1/diary"; echo x > "$1/new"; echo "[$b$c]" >&2"#;
        let result = run_shell(script, outside.path());
        assert!(result.stop_reason.is_none() && result.stderr.ends_with("[given]\n"), "{}", result.stderr);
        assert_eq!(fs::read_to_string(outside.path().join("diary")).unwrap(), "private\n");
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
        assert!(!run_shell("(echo forked >&2)", outside.path()).stderr.contains("forked"));
    }

    #[test]
    fn each_limit_stops_a_program() {
        for (script, message) in [
            ("while :; do :; done", "it ran out of time"),
            ("while :; do printf %9999s; done", "it printed too much"),
            ("while :; do i=$((i+1)); printf %999999s > $i; done", "it filled its scratch folder"),
        ] {
            assert_eq!(run_shell(script, Path::new("")).stop_reason.unwrap().to_string(), message);
        }
    }
}
