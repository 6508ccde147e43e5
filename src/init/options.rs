//! What the user has told `init`, and the questions that it asks about the rest.

use std::path::PathBuf;

use crate::adapter::PromptFormat;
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
    /// It makes the method distillation.
    pub teacher: Option<Teacher>,
}

/// The model or run that is to be distilled.
#[derive(Debug, Clone, PartialEq)]
pub struct Teacher {
    /// The value of `method.teacher`.
    pub source: String,
    /// How it was prompted in training, if it is a run.
    pub prompt_format: Option<PromptFormat>,
}

impl Teacher {
    /// Returns the labels that it was trained to choose among, if any.
    pub fn labels(&self) -> &[String] {
        self.prompt_format.as_ref().map_or(&[], |format| &format.labels)
    }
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
