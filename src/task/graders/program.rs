//! A user's own reward, from a program that answers each line of JSON with one. It is trusted, and not confined.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Grade;
use crate::config::{Config, TaskSettings};
use crate::task::Example;
use crate::task::sandbox::Family;
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::{Monitor, check_stop};

const LONGEST_LINE: u64 = 1 << 20;
const TICK: Duration = Duration::from_millis(20);
const REMEDY: &str =
    "have it answer each line with one such as {\"reward\": 1} or {\"error\": \"why\"}, and flush its output";

pub struct Program {
    words: Vec<String>,
    directory: PathBuf,
    timeout: Duration,
    place: String,
    running: Mutex<Option<Running>>,
}

/// The pipes belong to a thread of their own, so that a program that neither reads nor writes can be timed out.
struct Running {
    family: Family,
    requests: Option<Sender<String>>,
    answers: Receiver<String>,
}

impl Program {
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Result<Self> {
        let words = settings.command.clone().filter(|words| !words.is_empty()).ok_or_else(|| {
            config.error(
                "task.command",
                "the task has no grader",
                "list a program and its arguments, such as [\"python3\", \"grade.py\"]",
            )
        })?;
        Ok(Self {
            words,
            directory: settings.directory.clone().unwrap_or_else(|| ".".into()),
            timeout: Duration::from_secs_f64(*settings.timeout.get_or_insert(60.0)),
            place: config.location("task.command"),
            running: Mutex::default(),
        })
    }

    pub fn ready(&self) -> Result<()> {
        self.with_running(|_| Ok(()))
    }

    fn with_running<T>(&self, work: impl FnOnce(&Running) -> Result<T>) -> Result<T> {
        let mut slot = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let running = slot.take().map_or_else(|| self.start(), Ok)?;
        // After an error the program is dropped, since its next line might answer an earlier request.
        work(&running).inspect(|_| *slot = Some(running))
    }

    fn start(&self) -> Result<Running> {
        let name = Path::new(&self.words[0]);
        let mut command =
            Command::new(if name.components().count() > 1 { self.directory.join(name) } else { name.to_owned() });
        command.args(&self.words[1..]).current_dir(&self.directory).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut family = Family::spawn(&mut command).map_err(|cause| {
            let remedy = format!(
                "name a program on the PATH, or an executable file such as ./grade in {}",
                self.directory.display()
            );
            Error::input(&self.place, format!("{} cannot be started: {cause}", excerpt(&self.words[0])), remedy)
        })?;
        let (mut input, output) = family.child.stdin.take().zip(family.child.stdout.take()).expect("both were piped");
        let ((requests, asked), (answered, answers)) = (channel::<String>(), channel());
        std::thread::spawn(move || {
            let mut output = BufReader::new(output);
            asked.into_iter().try_for_each(|request| {
                let mut line = Vec::new();
                input.write_all(request.as_bytes()).ok()?;
                (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).ok().filter(|&length| length > 0)?;
                answered.send(String::from_utf8_lossy(&line).into_owned()).ok()
            })
        });
        Ok(Running { family, requests: Some(requests), answers })
    }

    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Grade> {
        let broken = |problem: &str, remedy: &str| {
            Error::failure(
                &self.place,
                format!("the grader {problem}, on the reply to {}", example.row.location),
                remedy,
            )
        };
        let request =
            json!({ "input": example.input, "target": example.target, "reply": reply, "row": example.row.fields() });
        self.with_running(|running| {
            // A program that has ended shows itself by the lack of an answer.
            let _ = running.requests.as_ref().map(|requests| requests.send(format!("{request}\n")));
            let asked = Instant::now();
            let line = loop {
                let received = running.answers.recv_timeout(TICK);
                // A launcher may signal the grader along with Temper. Its end is then no failure.
                if received.is_err() {
                    check_stop(monitor)?;
                }
                match received {
                    Ok(line) => break line,
                    Err(RecvTimeoutError::Disconnected) => return Err(broken("ended without an answer", REMEDY)),
                    Err(RecvTimeoutError::Timeout) if asked.elapsed() > self.timeout => {
                        return Err(broken(
                            "gave no answer in time",
                            "have it flush its output after each line, or raise `task.timeout`",
                        ));
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
            };
            verdict(&line).ok_or_else(|| broken(&format!("answered {}", excerpt(line.trim_end())), REMEDY))
        })
    }
}

fn verdict(line: &str) -> Option<Grade> {
    let answer: Value = serde_json::from_str(line).ok()?;
    match (&answer["error"], answer.get("reward").unwrap_or(&answer)) {
        (Value::Null, Value::Number(reward)) => Some(Grade::of_reward(reward.as_f64().ok_or_else(String::new))),
        (Value::Null, Value::Bool(right)) => Some(Grade::of_reward(Ok(f64::from(*right)))),
        (Value::Null, Value::Null) => Some(Grade::of_reward(Err("the reward is null".into()))),
        (Value::Null, _) => None,
        (error, _) => Some(Grade::of_reward(Err(error.as_str().map_or_else(|| error.to_string(), str::to_owned)))),
    }
}

impl Drop for Running {
    /// Closes the program's input, and gives it a second to end by itself before its family is killed.
    fn drop(&mut self) {
        self.requests = None;
        let closed = Instant::now();
        while matches!(self.family.child.try_wait(), Ok(None)) && closed.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(TICK / 10);
        }
    }
}
