//! Runs readers on mutated files, under a watchdog, and checks the errors that they return.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use super::mutation::mutated;
use crate::util::error::{Error, ErrorKind, Result};

/// The number of mutations of each file, unless `TEMPER_FUZZ_SECONDS` asks for more.
const MIN_ROUNDS: u64 = 150;
/// A read takes milliseconds. This bound is far beyond what a busy machine adds, so that only a hang reaches it.
const HANG_LIMIT: Duration = Duration::from_secs(120);

/// A function that reads the file at a path, and discards the result.
pub type Reader<'a> = &'a dyn Fn(&Path) -> Result<()>;

/// A file to mutate, with its good content and the reader to try on it.
pub struct Target<'a> {
    path: PathBuf,
    original: Vec<u8>,
    read: Reader<'a>,
}

/// A temporary folder of inputs. It is kept if the test fails, with the input that made it fail.
pub struct Corpus {
    folder: PathBuf,
}

impl Corpus {
    pub fn new() -> Self {
        Self { folder: tempfile::Builder::new().prefix("temper-fuzz").tempdir().unwrap().keep() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Copies a file or a folder of the repository into the corpus.
    pub fn copy(&self, from: &str, to: &str) {
        copy_recursively(&repo_path(from), &self.path(to));
    }

    /// Returns a target for a file that is already in the corpus.
    pub fn existing_file<'a>(&self, name: &str, read: Reader<'a>) -> Target<'a> {
        self.new_file(name, fs::read(self.path(name)).unwrap(), read)
    }

    /// Returns a target for a file with this `content`.
    pub fn new_file<'a>(&self, name: &str, content: impl Into<Vec<u8>>, read: Reader<'a>) -> Target<'a> {
        Target { path: self.path(name), original: content.into(), read }
    }
}

impl Drop for Corpus {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the inputs are kept in {}", self.folder.display());
        } else {
            fs::remove_dir_all(&self.folder).unwrap();
        }
    }
}

pub fn repo_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn copy_recursively(from: &Path, to: &Path) {
    if from.is_file() {
        // `fs::copy` would keep a read-only file read-only.
        return fs::write(to, fs::read(from).unwrap()).unwrap();
    }
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap() {
        let entry = entry.unwrap();
        copy_recursively(&entry.path(), &to.join(entry.file_name()));
    }
}

/// Checks that each target's reader accepts its good content, and survives every mutation of it.
pub fn fuzz(targets: &[Target]) {
    let min_seconds = env::var("TEMPER_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(min_seconds);
    for target in targets {
        fs::write(&target.path, &target.original).unwrap();
        (target.read)(&target.path).unwrap();
    }

    let mut num_accepted = 0;
    let mut num_refused = 0;
    let mut round = 0;
    while round < MIN_ROUNDS || Instant::now() < deadline {
        for Target { path, original, read } in targets {
            let input = format!("{} in round {round}", path.display());
            fs::write(path, mutated(original, round)).unwrap();
            match with_watchdog(HANG_LIMIT, || exit_after_hang(&input), || read(path)) {
                Ok(()) => num_accepted += 1,
                Err(error) => {
                    assert_eq!(defect_of(&error), None, "{input} gave: {error}");
                    num_refused += 1;
                }
            }
            // Other targets may read this file too.
            fs::write(path, original).unwrap();
        }
        round += 1;
    }
    println!("{num_refused} inputs were refused, and {num_accepted} accepted");
    assert!(num_refused > 0 && num_accepted > 0, "the mutations are too mild or too harsh");
}

/// Returns the result of `call`. If it is still running after `limit`, another thread runs `on_hang`.
fn with_watchdog<T>(limit: Duration, on_hang: impl FnOnce() + Send, call: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        // Nothing is ever sent. The watchdog wakes when the sender is dropped, whether `call` returns or panics.
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                on_hang();
            }
        });
        call()
    })
}

/// Fails the whole test binary, since a thread that hangs cannot be stopped.
fn exit_after_hang(input: &str) {
    // The test harness captures `eprintln!`, and would never show it.
    writeln!(io::stderr(), "reading {input} has not returned after {HANG_LIMIT:?}").unwrap();
    process::exit(101);
}

/// Says what keeps `error` from being a good refusal of bad input, if anything does.
fn defect_of(error: &Error) -> Option<&'static str> {
    let message = error.to_string();
    let parts: Vec<&str> = message.split("\n  help: ").collect();
    let [complaint, help] = parts[..] else { return Some("it does not have exactly one help") };
    let (location, problem) = complaint.split_once(": ").unwrap_or_default();
    if error.kind() != ErrorKind::Input {
        Some("it does not blame the input")
    } else if location.trim().is_empty() || problem.trim().is_empty() {
        Some("it lacks the location or the problem")
    } else if help.trim().is_empty() || help.ends_with(' ') {
        Some("its help is empty, or ends in an empty list")
    } else if help == problem {
        Some("its help only repeats the problem")
    } else {
        None
    }
}

#[test]
fn the_watchdog_fires_while_a_call_hangs_and_not_after_it_returns() {
    // This call hangs until the watchdog releases it.
    let (release, released) = mpsc::channel();
    let outcome = with_watchdog(Duration::ZERO, || release.send(()).unwrap(), || released.recv_timeout(HANG_LIMIT));
    assert_eq!(outcome, Ok(()));

    assert_eq!(with_watchdog(HANG_LIMIT, || panic!("nothing hangs"), || 7), 7);
}

#[test]
fn errors_without_a_usable_help_are_told_from_good_ones() {
    let good = Error::input("a.csv", "it is empty", "add rows");
    assert_eq!(defect_of(&good), None);
    for bad in [
        Error::input("a.csv", "it is empty", ""),
        Error::input("a.csv", "it is empty", "it is empty"),
        Error::input("a.csv", "there is no such column", "use one of "),
        Error::input("", "it is empty", "add rows"),
        Error::input("a.csv", &good, "add rows"),
        Error::failure("a.csv", "it is empty", "add rows"),
    ] {
        assert!(defect_of(&bad).is_some(), "{bad}");
    }
}
