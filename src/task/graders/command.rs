//! The grader of `task.command`: a user's program that answers each line of JSON with a line of JSON.
//!
//! The program is trusted, and does not run in the sandbox.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::grade::Grade;
use crate::config::{Config, TaskSettings};
use crate::task::example::Example;
use crate::task::sandbox::ProcessTree;
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::{Monitor, check_stop};

const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;
const MAX_RESPONSE_BYTES: u64 = 1 << 20;
/// How often the monitor is asked whether to stop while a response is awaited.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the program has to exit by itself once its input is closed.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(1);
const PROTOCOL_HELP: &str =
    "have it answer each line with one such as {\"reward\": 1} or {\"error\": \"why\"}, and flush its output";

pub struct CommandGrader {
    program: String,
    args: Vec<String>,
    working_dir: PathBuf,
    /// How long the program may take over one reply.
    timeout: Duration,
    /// Where `task.command` is set, for error messages.
    location: String,
    /// The running program. It is started on first use, and again after an error.
    process: Mutex<Option<GraderProcess>>,
}

/// The running program.
///
/// Its pipes belong to a thread of their own, so that a program that neither reads nor writes can be timed out.
struct GraderProcess {
    tree: ProcessTree,
    /// Dropping this sender ends that thread, which closes the program's input.
    requests: Option<Sender<String>>,
    responses: Receiver<String>,
}

impl CommandGrader {
    /// Reads the grader's settings, and writes the default of `task.timeout` into them. No program is started yet.
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Result<Self> {
        let Some([program, args @ ..]) = settings.command.as_deref() else {
            let help = "list a program and its arguments, such as [\"python3\", \"grade.py\"]";
            return Err(config.error("task.command", "the task has no grader", help));
        };
        Ok(Self {
            program: program.clone(),
            args: args.to_vec(),
            working_dir: settings.directory.clone().unwrap_or_else(|| ".".into()),
            timeout: Duration::from_secs_f64(*settings.timeout.get_or_insert(DEFAULT_TIMEOUT_SECONDS)),
            location: config.location("task.command"),
            process: Mutex::default(),
        })
    }

    /// Starts the program, unless it is running already.
    pub fn start(&self) -> Result<()> {
        self.with_process(|_| Ok(()))
    }

    /// Sends one reply to the program and returns its grade.
    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Grade> {
        let request = json!({ "input": example.input, "target": example.target, "reply": reply, "row": example.row.unpack().fields() });
        self.with_process(|process| {
            if let Some(requests) = &process.requests {
                // If the program has exited, the missing response reports it.
                let _ = requests.send(format!("{request}\n"));
            }
            let response = self.await_response(process, example, monitor)?;
            parse_response(&response).ok_or_else(|| {
                self.protocol_error(example, &format!("answered {}", excerpt(response.trim_end())), PROTOCOL_HELP)
            })
        })
    }

    /// Runs `exchange` with exclusive use of the program, which is started if necessary.
    fn with_process<T>(&self, exchange: impl FnOnce(&GraderProcess) -> Result<T>) -> Result<T> {
        let mut idle_process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        let process = match idle_process.take() {
            Some(process) => process,
            None => self.spawn()?,
        };
        // After an error the program is dropped, since its next line might answer an earlier request.
        let result = exchange(&process)?;
        *idle_process = Some(process);
        Ok(result)
    }

    fn spawn(&self) -> Result<GraderProcess> {
        // A bare name is looked up on the PATH, and a path is relative to the working directory.
        let program = Path::new(&self.program);
        let is_path = program.components().count() > 1;
        let mut command = Command::new(if is_path { self.working_dir.join(program) } else { program.to_owned() });
        command.args(&self.args).current_dir(&self.working_dir).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut tree = ProcessTree::spawn(&mut command).map_err(|error| {
            let help = format!(
                "name a program on the PATH, or an executable file such as ./grade in {}",
                self.working_dir.display()
            );
            Error::input(&self.location, format!("{} cannot be started: {error}", excerpt(&self.program)), help)
        })?;

        let stdin = tree.child.stdin.take().expect("the input is piped");
        let stdout = tree.child.stdout.take().expect("the output is piped");
        let (request_sender, request_receiver) = channel();
        let (response_sender, response_receiver) = channel();
        std::thread::spawn(move || relay_lines(stdin, stdout, request_receiver, response_sender));
        Ok(GraderProcess { tree, requests: Some(request_sender), responses: response_receiver })
    }

    /// Waits for the program's next line, until the timeout passes or the monitor asks to stop.
    fn await_response(&self, process: &GraderProcess, example: &Example, monitor: &dyn Monitor) -> Result<String> {
        let sent_at = Instant::now();
        loop {
            let error = match process.responses.recv_timeout(POLL_INTERVAL) {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            // A launcher may signal the grader along with Temper. The grader's exit is then no failure.
            check_stop(monitor)?;
            if error == RecvTimeoutError::Disconnected {
                return Err(self.protocol_error(example, "ended without an answer", PROTOCOL_HELP));
            }
            if sent_at.elapsed() > self.timeout {
                let help = "have it flush its output after each line, or raise `task.timeout`";
                return Err(self.protocol_error(example, "gave no answer in time", help));
            }
        }
    }

    fn protocol_error(&self, example: &Example, problem: &str, help: &str) -> Error {
        let problem = format!("the grader {problem}, on the reply to {}", example.row.location);
        Error::failure(&self.location, problem, help)
    }
}

/// Writes each request to the program and passes on the line that it answers with, until either side hangs up.
fn relay_lines(mut stdin: ChildStdin, stdout: ChildStdout, requests: Receiver<String>, responses: Sender<String>) {
    let mut stdout = BufReader::new(stdout);
    for request in requests {
        if stdin.write_all(request.as_bytes()).is_err() {
            return;
        }
        let mut line = Vec::new();
        let bytes_read = (&mut stdout).take(MAX_RESPONSE_BYTES).read_until(b'\n', &mut line).unwrap_or(0);
        if bytes_read == 0 || responses.send(String::from_utf8_lossy(&line).into_owned()).is_err() {
            return;
        }
    }
}

/// Parses `{"reward": ...}`, `{"error": ...}` or a bare reward. Returns `None` for anything else.
///
/// The other fields of an object become the grade's details.
fn parse_response(line: &str) -> Option<Grade> {
    let response: Value = serde_json::from_str(line).ok()?;
    let mut grade = parse_reward(&response)?;
    if let Value::Object(fields) = response {
        grade.details = fields.into_iter().filter(|(name, _)| name != "reward" && name != "error").collect();
    }
    Some(grade)
}

fn parse_reward(response: &Value) -> Option<Grade> {
    match &response["error"] {
        Value::Null => {}
        Value::String(error) => return Some(Grade::grader_failure(error.clone())),
        error => return Some(Grade::grader_failure(error.to_string())),
    }
    match response.get("reward").unwrap_or(response) {
        Value::Number(reward) => Some(match reward.as_f64() {
            Some(reward) => Grade::from_reward(reward),
            None => Grade::grader_failure(String::new()),
        }),
        Value::Bool(is_correct) => Some(Grade::from_reward(f64::from(*is_correct))),
        Value::Null => Some(Grade::grader_failure("the reward is null".into())),
        _ => None,
    }
}

impl Drop for GraderProcess {
    /// Closes the program's input, and gives it a moment to exit by itself before its process tree is killed.
    fn drop(&mut self) {
        self.requests = None;
        let closed_at = Instant::now();
        while matches!(self.tree.child.try_wait(), Ok(None)) && closed_at.elapsed() < EXIT_GRACE_PERIOD {
            std::thread::sleep(POLL_INTERVAL / 10);
        }
    }
}
