//! Finds a working Python interpreter, and grades replies with it.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use super::extract::extract_code;
use super::interpreter::{Interpreter, TestOutcome};
use crate::config::{Config, TaskSettings};
use crate::task::example::Example;
use crate::task::formats::code::TestHarness;
use crate::task::graders::grade::Grade;
use crate::task::sandbox::{self, Sandbox, StopReason};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, check_stop};

const DEFAULT_TIMEOUT_SECONDS: f64 = 20.0;
const DEFAULT_MEMORY_MB: u64 = 1024;
const DEFAULT_PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
/// What Python reads under each of its prefixes.
const PYTHON_LIBRARY_PATHS: [&str; 4] = ["lib", "lib64", "share/zoneinfo", "pyvenv.cfg"];

/// Scores a reply 1 if the program in it passes the example's tests, and otherwise 0.
pub struct CodeGrader {
    /// The command in `task.python`.
    python: PathBuf,
    /// The limits of each program. Python's own libraries are not readable in it yet.
    sandbox: Sandbox,
    /// Where `task.python` is set, for error messages.
    python_location: String,
    /// Where `task.sandbox` is set, for error messages.
    sandbox_location: String,
    /// The real interpreter behind `python`, which is looked for on first use.
    interpreter: OnceLock<Result<Interpreter>>,
}

impl CodeGrader {
    /// Reads the grader's settings, and writes their defaults into them. No program is started yet.
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Self {
        let is_confined = *settings.sandbox.get_or_insert(true);
        let sandbox = Sandbox {
            timeout: Duration::from_secs_f64(*settings.timeout.get_or_insert(DEFAULT_TIMEOUT_SECONDS)),
            memory_bytes: settings.memory_mb.get_or_insert(DEFAULT_MEMORY_MB).saturating_mul(1 << 20),
            readable_paths: if is_confined { Some(Vec::new()) } else { None },
        };
        Self {
            python: settings.python.get_or_insert_with(|| DEFAULT_PYTHON.into()).clone(),
            sandbox,
            python_location: config.location("task.python"),
            sandbox_location: config.location("task.sandbox"),
            interpreter: OnceLock::new(),
        }
    }

    /// Finds the interpreter, and makes sure that a correct program passes with it.
    pub fn start(&self) -> Result<()> {
        self.interpreter()?;
        Ok(())
    }

    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Grade> {
        let interpreter = self.interpreter()?;
        let code = extract_code(reply);
        let outcome =
            interpreter.run_tests(&TestHarness::from_row(&example.row.unpack(), &example.input)?, &code, monitor);
        // A program that was cut short gets no grade. A launcher may have signalled it along with Temper.
        check_stop(monitor)?;
        let answer = Some(code);
        match outcome {
            TestOutcome::Passed => Ok(Grade::new(answer, Some(1.0), None)),
            TestOutcome::Failed(reason) => Ok(Grade::new(answer, Some(0.0), Some(reason))),
            TestOutcome::GraderFailed(reason) => Ok(Grade::new(answer, None, Some(reason))),
            TestOutcome::Interrupted => Err(Error::interrupted(StopReason::Interrupted.to_string())),
        }
    }

    fn interpreter(&self) -> Result<&Interpreter> {
        self.interpreter.get_or_init(|| self.find_interpreter()).as_ref().map_err(Error::clone)
    }

    fn find_interpreter(&self) -> Result<Interpreter> {
        if self.sandbox.readable_paths.is_some()
            && let Err(error) = sandbox::check_supported()
        {
            let problem = format!("generated code cannot be confined here: {error}");
            let help = "grade code on Linux 5.13 or later with Landlock on; or, on a machine with nothing to lose, set this key to false";
            return Err(Error::input(&self.sandbox_location, problem, help));
        }
        let interpreter = self.resolve_python()?;
        let trivial_test = TestHarness { stub: String::new(), tests: "assert right".into() };
        match interpreter.run_tests(&trivial_test, "right = True", &()) {
            TestOutcome::Passed => Ok(interpreter),
            TestOutcome::Failed(reason) | TestOutcome::GraderFailed(reason) => Err(self.unusable_python_error(&reason)),
            TestOutcome::Interrupted => Err(self.unusable_python_error(&StopReason::Interrupted)),
        }
    }

    /// Asks `task.python` where its executable and its libraries are.
    ///
    /// The command may be a version manager's script, which would not work inside the sandbox.
    fn resolve_python(&self) -> Result<Interpreter> {
        let script = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix]))";
        let output = Command::new(&self.python)
            .args(["-I", "-c", script])
            .output()
            .map_err(|error| self.unusable_python_error(&error))?;
        let [executable, prefix, base_prefix]: [PathBuf; 3] = serde_json::from_slice(&output.stdout)
            .map_err(|_| self.unusable_python_error(&"it does not answer as Python does"))?;

        let mut sandbox = self.sandbox.clone();
        if let Some(readable_paths) = &mut sandbox.readable_paths {
            for root in [prefix, base_prefix] {
                readable_paths.extend(PYTHON_LIBRARY_PATHS.map(|path| root.join(path)));
            }
            readable_paths.push(executable.clone());
        }
        Ok(Interpreter { executable, sandbox })
    }

    fn unusable_python_error(&self, reason: &dyn Display) -> Error {
        let help = "install Python 3.8 or later and name it with this key; it also needs enough `task.timeout` and `task.memory_mb`";
        Error::input(&self.python_location, format!("{} cannot run tests: {reason}", self.python.display()), help)
    }
}
