//! Runs one program and its tests under `harness.py`, and reads the outcome from what the harness reports.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::task::formats::code::TestHarness;
use crate::task::sandbox::{Sandbox, SandboxResult, StopReason};
use crate::util::monitor::Monitor;

const HARNESS_SOURCE: &str = include_str!("harness.py");
const STDLIB_SHIMS_SOURCE: &str = include_str!("stdlib_shims.py");
const COMPARISON_GUARD_SOURCE: &str = include_str!("comparison_guard.py");
/// The line that the harness writes to standard error just before it runs the generated program.
const STARTED_LINE: &str = "started\n";
/// The most characters of an error message that a grade keeps.
const MAX_MESSAGE_CHARS: usize = 300;

/// A Python executable, and a sandbox that lets it read its own libraries.
pub struct Interpreter {
    pub executable: PathBuf,
    pub sandbox: Sandbox,
}

pub enum TestOutcome {
    Passed,
    /// The program is wrong, for the reason given.
    Failed(String),
    /// The tests could not be run, for the reason given. That says nothing about the program.
    GraderFailed(String),
    /// The monitor asked to stop while the program ran.
    Interrupted,
}

impl Interpreter {
    /// Runs `code` and then its tests in a new sandboxed process.
    pub fn run_tests(&self, harness: &TestHarness, code: &str, monitor: &dyn Monitor) -> TestOutcome {
        // The harness reports this token once the tests have passed. An exit status would prove nothing, since the
        // program can exit before its tests run.
        let success_token = blake3::hash(format!("{code}{}", harness.tests).as_bytes()).to_string();
        let job = json!({
            "stub": harness.stub,
            "code": code,
            "tests": harness.tests,
            "proof": success_token,
            "stdlib_shims": STDLIB_SHIMS_SOURCE,
            "comparison_guard": COMPARISON_GUARD_SOURCE,
        });
        match self.sandbox.run(self.command(), job.to_string().as_bytes(), monitor) {
            Ok(result) => read_outcome(&result, &success_token),
            Err(error) => TestOutcome::GraderFailed(format!("the program could not be started: {error}")),
        }
    }

    /// Returns the command that starts the harness. The harness clears these environment variables once it runs.
    fn command(&self) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(["-s", "-B", "-X", "utf8", "-c", HARNESS_SOURCE]).env_clear();
        // A fixed hash seed makes the order of sets, and so the grade, repeatable.
        command.env("PYTHONHASHSEED", "0");
        // Without this limit, the C library reserves 64 MiB of the program's memory for each thread.
        command.env("MALLOC_ARENA_MAX", "1");
        command
    }
}

fn read_outcome(result: &SandboxResult, success_token: &str) -> TestOutcome {
    if result.stop_reason == Some(StopReason::Interrupted) {
        return TestOutcome::Interrupted;
    }
    let Some(report) = result.stderr.strip_prefix(STARTED_LINE) else {
        let reason = match result.stop_reason {
            Some(stop_reason) => stop_reason.to_string(),
            None => truncate(&result.stderr),
        };
        return TestOutcome::GraderFailed(format!("the tests could not be started: {reason}"));
    };
    if let Some(stop_reason) = result.stop_reason {
        TestOutcome::Failed(stop_reason.to_string())
    } else if report == success_token {
        TestOutcome::Passed
    } else if report.is_empty() {
        TestOutcome::Failed("it ended before its tests did".into())
    } else {
        TestOutcome::Failed(truncate(report))
    }
}

fn truncate(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_CHARS).collect()
}
