//! Python programs, graded by running their tests in the sandbox.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use regex::Regex;
use serde_json::json;

use super::Grade;
use super::number::regex;
use crate::config::{Config, TaskSettings};
use crate::task::Example;
use crate::task::layout::{Scaffold, scaffold};
use crate::task::sandbox::{self, Sandbox};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, check_stop};

const HARNESS: &str = include_str!("harness.py");
const STAND_INS: &str = include_str!("stand_ins.py");
const COMPARISONS: &str = include_str!("comparisons.py");
const FENCE: &str = "```";

pub struct Tester {
    python: PathBuf,
    sandbox: Sandbox,
    /// Where `task.python` and `task.sandbox` are set.
    places: [String; 2],
    /// The real interpreter behind `python`, and the sandbox that lets it read its libraries.
    found: OnceLock<Result<(PathBuf, Sandbox)>>,
}

impl Tester {
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Self {
        let sandbox = Sandbox {
            time: Duration::from_secs_f64(*settings.timeout.get_or_insert(20.0)),
            memory_bytes: settings.memory_mb.get_or_insert(1024).saturating_mul(1 << 20),
            readable: settings.sandbox.get_or_insert(true).then(Vec::new),
        };
        let python =
            settings.python.get_or_insert_with(|| if cfg!(windows) { "python" } else { "python3" }.into()).clone();
        Self {
            python,
            sandbox,
            places: ["task.python", "task.sandbox"].map(|key| config.location(key)),
            found: OnceLock::new(),
        }
    }

    /// Finds the interpreter, and makes sure that a right program passes.
    pub fn ready(&self) -> Result<&(PathBuf, Sandbox)> {
        self.found.get_or_init(|| self.find()).as_ref().map_err(Error::clone)
    }

    fn find(&self) -> Result<(PathBuf, Sandbox)> {
        let [python_place, sandbox_place] = &self.places;
        if let (Some(_), Err(cause)) = (&self.sandbox.readable, sandbox::check()) {
            let remedy = "grade code on Linux 5.13 or later with Landlock on; or, on a machine with nothing to lose, set this key to false";
            return Err(Error::input(
                sandbox_place,
                format!("generated code cannot be confined here: {cause}"),
                remedy,
            ));
        }
        let unusable = |cause: &dyn std::fmt::Display| {
            let remedy = "install Python 3.8 or later and name it with this key; it also needs enough `task.timeout` and `task.memory_mb`";
            Error::input(python_place, format!("{} cannot run tests: {cause}", self.python.display()), remedy)
        };
        // The name may be a version manager's script, which would not work inside the sandbox.
        let question = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix]))";
        let output =
            Command::new(&self.python).args(["-I", "-c", question]).output().map_err(|cause| unusable(&cause))?;
        let [executable, prefix, base]: [PathBuf; 3] =
            serde_json::from_slice(&output.stdout).map_err(|_| unusable(&"it does not answer as Python does"))?;
        let mut sandbox = self.sandbox.clone();
        if let Some(readable) = &mut sandbox.readable {
            readable.extend(
                [&prefix, &base]
                    .into_iter()
                    .flat_map(|prefix| ["lib", "lib64", "share/zoneinfo", "pyvenv.cfg"].map(|part| prefix.join(part))),
            );
            readable.push(executable.clone());
        }
        let trial = Scaffold { stub: String::new(), tests: "assert right".into() };
        match run(&executable, &sandbox, &trial, "right = True", &()) {
            Ok(None) => Ok((executable, sandbox)),
            Ok(Some(cause)) | Err(cause) => Err(unusable(&cause)),
        }
    }

    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Grade> {
        let (python, sandbox) = self.ready()?;
        let code = extract(reply);
        let outcome = run(python, sandbox, &scaffold(&example.row, &example.input)?, &code, monitor);
        // A program that was cut short has no verdict. A launcher may have signalled it along with Temper.
        check_stop(monitor)?;
        if outcome.as_ref().is_err_and(|cause| cause == sandbox::ON_REQUEST) {
            return Err(Error::interrupted(sandbox::ON_REQUEST));
        }
        let (score, remark) = match outcome {
            Ok(fault) => (Some(f64::from(fault.is_none())), fault),
            Err(cause) => (None, Some(cause)),
        };
        Ok(Grade { answer: Some(code), score, remark })
    }
}

/// What is wrong with the program, if anything. An error is the grader's own failure.
fn run(
    python: &Path,
    sandbox: &Sandbox,
    Scaffold { stub, tests }: &Scaffold,
    code: &str,
    monitor: &dyn Monitor,
) -> std::result::Result<Option<String>, String> {
    let proof = blake3::hash(format!("{code}{tests}").as_bytes()).to_string();
    let mut command = Command::new(python);
    // The harness clears this too. It makes the order of sets, and so the verdict, repeatable.
    command.args(["-s", "-B", "-X", "utf8", "-c", HARNESS]).env_clear().env("PYTHONHASHSEED", "0");
    // Otherwise the C library reserves 64 MiB of the program's memory for each thread.
    command.env("MALLOC_ARENA_MAX", "1");
    let job = json!({
        "stub": stub,
        "code": code,
        "tests": tests,
        "proof": proof,
        "stand_ins": STAND_INS,
        "comparisons": COMPARISONS,
    });
    let ending = sandbox
        .run(command, job.to_string().as_bytes(), monitor)
        .map_err(|cause| format!("the program could not be started: {cause}"))?;
    match (ending.report.strip_prefix("started\n"), ending.stopped) {
        (_, Some(sandbox::ON_REQUEST)) => Err(sandbox::ON_REQUEST.into()),
        (None, stopped) => Err(format!(
            "the tests could not be started: {}",
            stopped.map_or_else(|| ending.report.chars().take(300).collect(), str::to_owned)
        )),
        (_, Some(limit)) => Ok(Some(limit.to_owned())),
        (Some(outcome), None) if outcome == proof => Ok(None),
        (Some(""), None) => Ok(Some("it ended before its tests did".into())),
        (Some(outcome), None) => Ok(Some(outcome.chars().take(300).collect())),
    }
}

/// The first fenced block; or all up to a fence that closes a block which a prefill opened.
fn extract(reply: &str) -> String {
    static CODE: LazyLock<Regex> =
        LazyLock::new(|| regex(r"\A\n*[ \t]+\S|(?m)^(?:def \w+\(|class \w+[(:]|import \w|from \S+ import |\w+ = )"));
    let Some((before, after)) = reply.split_once(FENCE) else { return reply.to_owned() };
    let (language, block) = after.split_once('\n').unwrap_or((after, ""));
    if language.trim().is_empty() && CODE.is_match(before) && !before.trim_end().ends_with(':') {
        return before.to_owned();
    }
    // A block within a list is indented like its fence.
    let indent = before.rsplit('\n').next().filter(|indent| indent.trim().is_empty()).unwrap_or_default();
    let lines = block.split(FENCE).next().unwrap_or(block).split_inclusive('\n');
    lines.map(|line| line.strip_prefix(indent).unwrap_or(line)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn code_is_found_with_and_without_fences() {
        for (reply, code) in [
            ("    return 1\n", "    return 1\n"),
            ("def f(): pass\n```\nUse it so:\n```python\nf()\n```", "def f(): pass\n"),
            ("Here it is:\n```python\ndef f(): pass\n```\nDone.", "def f(): pass\n"),
            ("Here it is:\n```\ndef f(): pass", "def f(): pass"),
            ("Steps:\n- take them\n    - add\nfrom the list\n```\ndef f(): pass\n```", "def f(): pass\n"),
            ("1. Write:\n   ```python\n   def f():\n       pass\n   ```", "def f():\n    pass\n"),
        ] {
            assert_eq!(super::extract(reply), code);
        }
    }
}
