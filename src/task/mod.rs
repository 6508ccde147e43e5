//! A task: its examples, how they become prompts, and how replies are graded.

mod exam;
mod examples;
mod grader;
mod interval;
mod number;

use std::fmt;

pub use exam::{Exam, Graded, check_length, mean_score, save_outputs};
pub use examples::Example;
use grader::Grader;
pub use interval::Difference;
use serde::{Deserialize, Serialize};

use crate::adapter::Usage;
use crate::config::{Config, TaskKind, TaskSettings};
use crate::error::Result;
use crate::monitor::Monitor;

/// A part of a task's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Split {
    /// Learned from.
    Train,
    /// Picks the best step.
    Validation,
    /// Looked at only once the best step is picked.
    Test,
}

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["train", "validation", "test"][*self as usize])
    }
}

pub struct Task<'a> {
    pub config: &'a Config,
    /// The config's, with every default filled in.
    pub settings: TaskSettings,
    splits: [Vec<Example>; 3],
    grader: Grader,
}

impl<'a> Task<'a> {
    pub const METRIC: &'static str = "accuracy";

    pub fn load(config: &'a Config, monitor: &dyn Monitor) -> Result<Self> {
        let mut settings = config.settings.task.clone();
        settings.prompt.get_or_insert_with(|| Usage::INPUT.to_owned());
        settings.prefill.get_or_insert_default();
        if settings.kind != TaskKind::Choice {
            settings.stop.get_or_insert_default();
            settings.max_new_tokens.get_or_insert(if settings.kind == TaskKind::Number { 256 } else { 32 });
        }
        let grader = Grader::new(config, &mut settings)?;
        let splits = examples::load(config, &mut settings, monitor)?;
        splits.iter().flatten().try_for_each(|example| grader.check_target(example))?;
        Ok(Self { config, settings, splits, grader })
    }

    /// Empty for a split that the task lacks.
    pub fn examples(&self, split: Split) -> &[Example] {
        &self.splits[split as usize]
    }

    pub fn require(&self, split: Split) -> Result<&[Example]> {
        match self.examples(split) {
            [] => Err(self.config.fault(
                &format!("task.{split}"),
                format!("there are no {split} rows"),
                "set this key to a file of them",
            )),
            examples => Ok(examples),
        }
    }

    /// The split that a result is reported on.
    pub fn final_split(&self) -> Split {
        if self.examples(Split::Test).is_empty() { Split::Validation } else { Split::Test }
    }

    pub fn usage(&self) -> Usage {
        let TaskSettings { system, prompt, prefill, labels, stop, max_new_tokens, .. } = self.settings.clone();
        let (prefill, labels, stop) =
            (prefill.unwrap_or_default(), labels.unwrap_or_default(), stop.unwrap_or_default());
        Usage { system, prompt, prefill, labels, stop, max_new_tokens }
    }

    pub fn grade(&self, example: &'a Example, text: String) -> Graded<'a> {
        let (answer, correct) = self.grader.grade(&text, &example.target);
        Graded { input: &example.input, target: &example.target, text, answer, score: f64::from(correct) }
    }

    /// A hash of the examples, which tells whether a run's data has changed.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for examples in &self.splits {
            hasher.update(&(examples.len() as u64).to_le_bytes());
            for text in examples.iter().flat_map(|example| [&example.input, &example.target]) {
                hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
            }
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }
}
