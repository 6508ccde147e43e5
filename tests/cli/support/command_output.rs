//! What a finished command printed, and assertions on it.

use std::process::Command;

use serde_json::Value;

use super::json::json_lines;

/// The exit status of `temper` when its input is wrong.
const BAD_INPUT_STATUS: i32 = 2;

#[derive(Debug)]
pub struct CommandOutput {
    /// The exit status, which is `None` if a signal ended the command.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Runs `command` to its end.
    pub fn capture(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Asserts that the command succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    /// Asserts this exit `status`, no result, and exactly one error with a help, which contains each of `parts`.
    #[track_caller]
    pub fn assert_fails(&self, status: i32, parts: &[&str]) {
        let Some((_, error)) = self.stderr.split_once("error: ") else { panic!("no error in {self:#?}") };
        assert_eq!(self.status, Some(status), "{self:#?}");
        assert!(self.stdout.is_empty(), "{self:#?}");
        assert_eq!(error.matches("\n  help: ").count(), 1, "{self:#?}");
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
        for part in parts {
            assert!(error.contains(part), "{part:?} is not in: {error}");
        }
    }

    /// Asserts that the command refused its input, with an error that contains each of `parts`.
    #[track_caller]
    pub fn assert_refused(&self, parts: &[&str]) {
        self.assert_fails(BAD_INPUT_STATUS, parts);
    }

    /// Asserts that some warning contains `part`.
    #[track_caller]
    pub fn assert_warns(&self, part: &str) {
        let mut warnings = self.stderr.lines().filter(|line| line.starts_with("warning: "));
        assert!(warnings.any(|warning| warning.contains(part)), "{}", self.stderr);
    }

    /// Parses the standard output as JSON lines.
    pub fn rows(&self) -> Vec<Value> {
        json_lines(&self.stdout)
    }

    /// Parses the standard output as one JSON value.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
