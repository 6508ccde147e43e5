//! The one error type. Its constructors ask for a place, a problem and a remedy, so no message can lack one.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

/// The result of anything in Temper that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, where, and what to do about it.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The broad cause of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A call, config or file is wrong, and the same call will fail again.
    Input,
    /// The machine or the network let the work down.
    Failure,
    /// A loss, a gradient or the logits have stopped being finite. In training, a lower learning rate often helps.
    Diverged,
    /// [`Monitor::should_stop`](crate::Monitor::should_stop) asked to stop.
    Interrupted,
}

impl Error {
    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    fn new(kind: ErrorKind, place: impl Display, problem: impl Display, remedy: impl Display) -> Self {
        Self { kind, message: format!("{place}: {problem}\n  help: {remedy}") }
    }

    pub(crate) fn input(place: impl Display, problem: impl Display, remedy: impl Display) -> Self {
        Self::new(ErrorKind::Input, place, problem, remedy)
    }

    pub(crate) fn failure(place: impl Display, problem: impl Display, remedy: impl Display) -> Self {
        Self::new(ErrorKind::Failure, place, problem, remedy)
    }

    pub(crate) fn diverged(place: impl Display, problem: impl Display, remedy: impl Display) -> Self {
        Self::new(ErrorKind::Diverged, place, problem, remedy)
    }

    pub(crate) fn interrupted(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Interrupted, message: message.into() }
    }

    pub(crate) fn reading(path: &Path, cause: &io::Error) -> Self {
        let place = path.display();
        match cause.kind() {
            io::ErrorKind::NotFound => Self::input(place, "there is no such file", "check the path"),
            _ => Self::input(place, format!("cannot be read: {cause}"), "check that it is a file which you may read"),
        }
    }

    pub(crate) fn writing(path: &Path, cause: &io::Error) -> Self {
        Self::failure(
            path.display(),
            format!("cannot be written: {cause}"),
            "check that you may write to its folder and that the disk has room",
        )
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Refuses the first setting that is not valid. Each comes with its name, of which `place` makes a place, and with the values
/// that it may have.
pub(crate) fn check_ranges<'a>(
    ranges: impl IntoIterator<Item = (&'a str, bool, &'a str)>,
    place: impl Fn(&str) -> String,
) -> Result<()> {
    match ranges.into_iter().find(|(_, is_valid, _)| !is_valid) {
        Some((name, _, range)) => {
            Err(Error::input(place(name), "the value is out of range", format!("make it {range}")))
        }
        None => Ok(()),
    }
}

/// A remedy for a misspelt name: the nearest of `known` if one is near, and the list.
pub(crate) fn did_you_mean<S: AsRef<str>>(name: &str, known: &[S]) -> String {
    const LISTED: usize = 20;
    let name = name.to_lowercase();
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let mut list = known[..known.len().min(LISTED)].join(", ");
    if known.len() > LISTED {
        list += &format!(" and {} more", known.len() - LISTED);
    }
    let nearest = known
        .iter()
        .map(|candidate| (strsim::jaro_winkler(&name, &candidate.to_lowercase()), candidate))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, candidate)) if likeness > 0.7 => format!("did you mean `{candidate}`? The choices are {list}"),
        _ => format!("use one of {list}"),
    }
}

/// The start of a user's text, quoted and escaped so that it cannot disturb a message or a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
