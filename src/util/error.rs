//! The one error type. Its constructors ask for a location, a problem and a line of help, so no message can lack one.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

/// The result of anything in Temper that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, where, and what to do about it.
///
/// It is displayed as `location: problem`, with a second line that starts with `help:`.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    /// The location and the problem.
    headline: String,
    /// It is empty for an interruption.
    help: String,
}

/// The broad cause of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A call, config or file is wrong, and the same call will fail again.
    Input,
    /// The machine or the network failed.
    Failure,
    /// A loss, a gradient or the logits have stopped being finite. In training, a lower learning rate often helps.
    Diverged,
    /// [`Monitor::should_stop`](crate::Monitor::should_stop) asked to stop.
    Interrupted,
}

impl Error {
    /// Returns the broad cause of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Builds an error. `location` is what the user should look at, such as a file and line, a config key or a flag.
    fn new(kind: ErrorKind, location: impl Display, problem: impl Display, help: impl Display) -> Self {
        Self { kind, headline: format!("{location}: {problem}"), help: help.to_string() }
    }

    /// Returns an error of the kind [`ErrorKind::Input`].
    pub(crate) fn input(location: impl Display, problem: impl Display, help: impl Display) -> Self {
        Self::new(ErrorKind::Input, location, problem, help)
    }

    /// Returns an error of the kind [`ErrorKind::Input`] whose `headline` lists several problems with their locations.
    pub(crate) fn about_several(headline: String, help: String) -> Self {
        Self { kind: ErrorKind::Input, headline, help }
    }

    /// Returns the location and the problem, without the help.
    pub(crate) fn headline(&self) -> &str {
        &self.headline
    }

    pub(crate) fn help(&self) -> &str {
        &self.help
    }

    /// Returns an error of the kind [`ErrorKind::Failure`].
    pub(crate) fn failure(location: impl Display, problem: impl Display, help: impl Display) -> Self {
        Self::new(ErrorKind::Failure, location, problem, help)
    }

    /// Returns an error of the kind [`ErrorKind::Diverged`].
    pub(crate) fn diverged(location: impl Display, problem: impl Display, help: impl Display) -> Self {
        Self::new(ErrorKind::Diverged, location, problem, help)
    }

    /// Returns an error of the kind [`ErrorKind::Interrupted`]. Nothing is wrong, so it has no location and no help.
    pub(crate) fn interrupted(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Interrupted, headline: message.into(), help: String::new() }
    }

    /// Returns the error for a file that could not be read.
    pub(crate) fn reading(path: &Path, cause: &io::Error) -> Self {
        let location = path.display();
        if cause.kind() == io::ErrorKind::NotFound {
            return Self::input(location, "there is no such file", "check the path");
        }
        Self::input(location, format!("cannot be read: {cause}"), "check that it is a file which you may read")
    }

    /// Returns the error for a file that could not be written.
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
        f.write_str(&self.headline)?;
        if self.help.is_empty() { Ok(()) } else { write!(f, "\n  help: {}", self.help) }
    }
}

impl std::error::Error for Error {}

/// Whether the value of one setting is in its range.
pub(crate) struct RangeCheck<'a> {
    pub name: &'a str,
    pub is_valid: bool,
    /// The valid values in words, such as "at least 1".
    pub valid_values: &'a str,
}

impl<'a> RangeCheck<'a> {
    pub fn new(name: &'a str, is_valid: bool, valid_values: &'a str) -> Self {
        Self { name, is_valid, valid_values }
    }
}

/// Refuses the first setting whose value is out of range. `location` turns its name into the location of the error.
pub(crate) fn check_ranges<'a>(
    checks: impl IntoIterator<Item = RangeCheck<'a>>,
    location: impl Fn(&str) -> String,
) -> Result<()> {
    for RangeCheck { name, is_valid, valid_values } in checks {
        if !is_valid {
            return Err(Error::input(location(name), "the value is out of range", format!("make it {valid_values}")));
        }
    }
    Ok(())
}

/// Returns the help for a misspelt `name`: the list of `known` names, led by the most similar one if any is close.
pub(crate) fn did_you_mean<S: AsRef<str>>(name: &str, known: &[S]) -> String {
    const MAX_LISTED: usize = 20;
    const MIN_SIMILARITY: f64 = 0.7;

    if known.is_empty() {
        return "there are none to choose from, so check that this is the right file".to_owned();
    }
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let mut list = known[..known.len().min(MAX_LISTED)].join(", ");
    if known.len() > MAX_LISTED {
        list += &format!(" and {} more", known.len() - MAX_LISTED);
    }
    let name = name.to_lowercase();
    let similarity = |candidate: &str| strsim::jaro_winkler(&name, &candidate.to_lowercase());
    match known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(closest) if similarity(closest) > MIN_SIMILARITY => {
            format!("did you mean `{closest}`? The choices are {list}")
        }
        _ => format!("use one of {list}"),
    }
}

/// Returns the start of a user's text, quoted and escaped so that it cannot disturb a message or a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
