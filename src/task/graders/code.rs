//! Python programs, graded by running their tests in the sandbox.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use serde_json::json;

use super::Verdict;
use crate::config::{Config, TaskSettings};
use crate::error::{Error, Result, excerpt};
use crate::task::Example;
use crate::task::layout::{Scaffold, scaffold};
use crate::task::sandbox::{self, Sandbox};

const HARNESS: &str = include_str!("harness.py");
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
            places: ["task.python", "task.sandbox"].map(|key| config.place(key)),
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
                    .flat_map(|prefix| ["lib", "lib64", "pyvenv.cfg"].map(|part| prefix.join(part))),
            );
            readable.push(executable.clone());
        }
        match run(&executable, &sandbox, "right = True", "assert right") {
            Ok(None) => Ok((executable, sandbox)),
            Ok(Some(cause)) | Err(cause) => Err(unusable(&cause)),
        }
    }

    pub fn grade(&self, example: &Example, reply: &str) -> Result<Verdict> {
        let ((python, sandbox), Scaffold { stub, tests }) = (self.ready()?, scaffold(&example.row, &example.input)?);
        let code = extract(reply);
        let (score, remark) = match run(python, sandbox, &(stub + code), &tests) {
            Ok(fault) => (Some(f64::from(fault.is_none())), fault),
            Err(cause) => (None, Some(cause)),
        };
        Ok(Verdict { answer: Some(code.to_owned()), score, remark })
    }
}

/// What is wrong with the program, if anything. An error is the grader's own failure.
fn run(python: &Path, sandbox: &Sandbox, program: &str, tests: &str) -> std::result::Result<Option<String>, String> {
    let job = json!({ "program": program, "tests": tests });
    let proof = blake3::hash(job.to_string().as_bytes()).to_string();
    let mut command = Command::new(python);
    // The harness clears this too. It makes the order of sets, and so the verdict, repeatable.
    command.args(["-s", "-B", "-X", "utf8", "-c", HARNESS]).env_clear().env("PYTHONHASHSEED", "0");
    let input = json!({ "program": program, "tests": tests, "proof": proof }).to_string();
    let ending =
        sandbox.run(command, input.as_bytes()).map_err(|cause| format!("the program could not be started: {cause}"))?;
    match (ending.report.strip_prefix("started\n"), ending.stopped) {
        (None, stopped) => {
            Err(format!("Python did not start: {}", stopped.map_or_else(|| excerpt(&ending.report), str::to_owned)))
        }
        (_, Some(limit)) => Ok(Some(limit.to_owned())),
        (Some(outcome), None) if outcome == proof => Ok(None),
        (Some(""), None) => Ok(Some("it ended before its tests did".into())),
        (Some(outcome), None) => Ok(Some(outcome.chars().take(300).collect())),
    }
}

/// The first fenced block; or all up to a fence that closes a block which a prefill opened.
fn extract(reply: &str) -> &str {
    let Some((before, after)) = reply.split_once(FENCE) else { return reply };
    let (language, block) = after.split_once('\n').unwrap_or((after, ""));
    let is_code =
        |line: &str| ["def ", "class ", "import ", "from ", "    ", "\t"].iter().any(|start| line.starts_with(start));
    if language.trim().is_empty() && before.lines().any(is_code) {
        before
    } else {
        block.split(FENCE).next().unwrap_or(block)
    }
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
        ] {
            assert_eq!(super::extract(reply), code);
        }
    }
}
