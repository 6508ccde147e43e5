//! What the user has told `init`, and the questions that it asks about the rest.

use std::path::PathBuf;

use crate::config::TaskKind;

/// The data, and whatever is not to be guessed about it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct InitOptions {
    /// Files, folders or globs.
    pub data: Vec<PathBuf>,
    pub inputs: Vec<String>,
    pub target: Option<String>,
    pub reward: Option<String>,
    pub kind: Option<TaskKind>,
    pub has_header: Option<bool>,
    pub train_flag: Option<String>,
    pub skips_bad_rows: bool,
    /// Whether a task with labels is to do without a classification head.
    pub generates_labels: bool,
}

/// A result, or the question that must be answered first.
pub enum Outcome<T> {
    Clear(T),
    Ambiguous(Question),
}

pub struct Question {
    /// What the data leave open, as a statement.
    pub problem: String,
    /// At least two.
    pub readings: Vec<Reading>,
}

/// One way to read the data.
pub struct Reading {
    pub description: String,
    /// The options that settle the question in this way.
    pub options: InitOptions,
}

impl InitOptions {
    /// Returns the reading in which these options are changed by `settle`.
    pub(super) fn reading(&self, description: impl Into<String>, settle: impl FnOnce(&mut Self)) -> Reading {
        let mut options = self.clone();
        settle(&mut options);
        Reading { description: description.into(), options }
    }
}

impl<T> Outcome<T> {
    pub(super) fn ask(problem: impl Into<String>, readings: Vec<Reading>) -> Self {
        Self::Ambiguous(Question { problem: problem.into(), readings })
    }
}
