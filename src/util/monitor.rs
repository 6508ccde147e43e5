//! How long work reports on itself and learns that it should stop. The library never prints.

use crate::util::error::{Error, Result};

/// Receives news of long work. Every method does nothing by default, and `()` is the silent monitor.
pub trait Monitor: Sync {
    /// `done` of `total` units of `stage` are complete. A stage starts at 0 and ends at `total`.
    fn progress(&self, _stage: Stage<'_>, _done: u64, _total: u64) {}

    /// Something worth showing, such as a validation score.
    fn note(&self, _text: &str) {}

    /// Something that may spoil the result, with what to try.
    fn warning(&self, _text: &str) {}

    /// Asked between small pieces of work. On `true`, training saves itself and the call returns
    /// an error of kind [`Interrupted`](crate::ErrorKind::Interrupted).
    fn should_stop(&self) -> bool {
        false
    }
}

impl Monitor for () {}

/// A kind of work whose progress can be counted.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Stage<'a> {
    /// Bytes of the named file.
    Download(&'a str),
    /// Layers of the model.
    Load,
    /// Weight matrices.
    Decompose,
    /// Steps, with a line about the latest one.
    Train(&'a str),
    /// Prompts.
    Generate,
    /// Texts.
    Score,
    /// Replies.
    Grade,
    /// Tokens whose experts are counted.
    Route,
    /// Tensors that are written.
    Export,
}

pub(crate) fn check_stop(monitor: &dyn Monitor) -> Result<()> {
    if monitor.should_stop() { Err(Error::interrupted("stopped on request")) } else { Ok(()) }
}

/// Hides the progress of work that is only a small part of a stage.
pub(crate) struct StopOnlyMonitor<'a>(pub &'a dyn Monitor);

impl Monitor for StopOnlyMonitor<'_> {
    fn should_stop(&self) -> bool {
        self.0.should_stop()
    }
}
