//! The callback through which long work reports its progress and learns that it should stop. The library never prints.

use super::error::{Error, Result};

/// A callback for long work. Every method does nothing by default, and `()` is the silent monitor.
#[doc(alias = "Callback", alias = "TrainerCallback", alias = "Progress")]
pub trait Monitor: Sync {
    /// Reports that `done` of `total` units of `stage` are complete. A stage starts at 0 and ends at `total`.
    fn progress(&self, _stage: Stage<'_>, _done: u64, _total: u64) {}

    /// Reports something worth showing, such as a validation score.
    fn note(&self, _text: &str) {}

    /// Reports something that may spoil the result, with what to try.
    fn warning(&self, _text: &str) {}

    /// Returns whether the work should stop. It is asked between small pieces of work.
    ///
    /// On `true`, training saves a checkpoint, and the call returns an error of the kind
    /// [`Interrupted`](crate::ErrorKind::Interrupted).
    fn should_stop(&self) -> bool {
        false
    }
}

impl Monitor for () {}

/// A kind of work whose progress can be counted.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Stage<'a> {
    /// Downloading the named file, counted in bytes.
    Download(&'a str),
    /// Loading the model, counted in layers.
    Load,
    /// Computing singular value decompositions, counted in weight matrices.
    Decompose,
    /// Training, counted in steps. The text is a line about the latest step.
    Train(&'a str),
    /// Generating replies, counted in prompts.
    Generate,
    /// Computing log-probabilities, counted in texts.
    Score,
    /// Grading, counted in replies.
    Grade,
    /// Recording which experts an MoE model's routers choose, counted in tokens.
    Route,
    /// Exporting, counted in tensors written.
    Export,
    /// Reading texts for a classification head, counted in texts.
    Classify,
    /// Fitting a linear classifier, counted in folds of its cross-validation.
    Fit,
    /// Answering the rows of a file, counted in rows.
    Predict,
}

/// Returns an error of the kind `Interrupted` if the monitor asks to stop.
pub(crate) fn check_stop(monitor: &dyn Monitor) -> Result<()> {
    if monitor.should_stop() {
        return Err(Error::interrupted("stopped on request"));
    }
    Ok(())
}

/// Passes on only [`Monitor::should_stop`]. It hides the progress of work that is a small part of a larger stage.
pub(crate) struct StopOnlyMonitor<'a>(pub &'a dyn Monitor);

impl Monitor for StopOnlyMonitor<'_> {
    fn should_stop(&self) -> bool {
        self.0.should_stop()
    }
}
