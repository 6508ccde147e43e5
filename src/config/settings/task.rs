//! The keys of `[task]`.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};

use crate::data::{Source, Split};
use crate::util::text::to_nfc;

/// The data, the prompt and the grader. Most keys that are `None` get a default once the rows have been read.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskSettings {
    /// How rows are read and replies are graded.
    pub kind: TaskKind,
    /// The rows to learn from.
    pub train: Option<Source>,
    /// The rows that pick the best step. Without them, some training rows are held out.
    pub validation: Option<Source>,
    /// The rows that the final score is measured on.
    pub test: Option<Source>,
    /// Whether CSV files and sheets have a header. `None` leaves that to their values.
    pub header: Option<bool>,
    /// Whether rows that cannot be used are left out with a warning, and not refused.
    pub skip_bad_rows: Option<bool>,
    /// The column whose false or 0 marks a row as not to be trained, in place of the usual ones. It may be empty.
    pub train_flag: Option<String>,
    /// The column of the input.
    pub input: Option<String>,
    /// The column of the right answer.
    pub target: Option<String>,
    /// The column of the rejected reply in a `preference` task, whose `target` is the chosen one.
    pub rejected: Option<String>,
    /// The column of the rating, under ILQL.
    pub reward: Option<String>,
    /// The system message.
    pub system: Option<String>,
    /// The user message, in which `{input}` stands for the input, and `{name}` for the column `name`.
    pub prompt: Option<String>,
    /// The start of the reply, which the model goes on from.
    pub prefill: Option<String>,
    /// The labels of a `choice` or a `multi_label` task.
    #[serde(deserialize_with = "deserialize_labels")]
    pub labels: Option<Vec<String>>,
    /// The JSON schema of a `json` task's replies. `None` infers one from the targets.
    pub schema: Option<PathBuf>,
    /// A regular expression that extracts the answer from a reply.
    pub pattern: Option<String>,
    /// Whether an `exact` task ignores upper and lower case.
    pub ignore_case: Option<bool>,
    /// The strings that end a reply.
    pub stop: Option<Vec<String>>,
    /// The fewest tokens in a reply.
    pub min_new_tokens: Option<usize>,
    /// The most tokens in a reply.
    pub max_new_tokens: Option<usize>,
    /// Limits training to this many rows.
    pub shots: Option<usize>,
    /// The program that grades replies, with its arguments.
    pub command: Option<Vec<String>>,
    /// The working directory of `command`.
    pub directory: Option<PathBuf>,
    /// The time limit of `command`, or of a `code` task's tests, in seconds.
    pub timeout: Option<f64>,
    /// The interpreter of a `code` task.
    pub python: Option<PathBuf>,
    /// The memory limit of a `code` task's tests.
    pub memory_mb: Option<u64>,
    /// Whether a `code` task's tests run in the sandbox.
    pub sandbox: Option<bool>,
    /// The rows of each split, where the splits share a file.
    pub ids: Option<TaskIdRanges>,
}

impl TaskSettings {
    /// Returns where the rows of a split are.
    pub fn source(&self, split: Split) -> Option<&Source> {
        match split {
            Split::Train => self.train.as_ref(),
            Split::Validation => self.validation.as_ref(),
            Split::Test => self.test.as_ref(),
        }
    }
}

/// For each split, the `task_id`s that it takes from its file, as `[first, last]`.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskIdRanges {
    pub train: Option<[u64; 2]>,
    pub validation: Option<[u64; 2]>,
    pub test: Option<[u64; 2]>,
}

impl TaskIdRanges {
    pub fn get(&self, split: Split) -> Option<[u64; 2]> {
        match split {
            Split::Train => self.train,
            Split::Validation => self.validation,
            Split::Test => self.test,
        }
    }
}

/// The kinds of task, which `docs/reference/graders.md` describes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    /// Classification: the reply is constrained to one of the labels.
    #[default]
    Choice,
    /// Classification with any number of labels: the reply is a JSON list of them.
    MultiLabel,
    /// Extraction: the reply is JSON under a schema, and is scored by field.
    Json,
    /// The reply must equal the target.
    Exact,
    /// The reply must give the target number.
    Number,
    /// The reply must give an expression that is equivalent to the target.
    Math,
    /// The reply must name the right one of a row's options.
    MultipleChoice,
    /// The reply is Python that must pass the row's tests.
    Code,
    /// Another program grades the reply.
    Command,
    /// Each row is a conversation to learn.
    Chat,
    /// Each row is a plain text to learn.
    Text,
    /// Each row is a prompt with a chosen and a rejected reply.
    Preference,
}

impl TaskKind {
    /// Returns whether a row is one input with its target, and not a conversation, a text or a pair.
    pub fn has_inputs(self) -> bool {
        !matches!(self, Self::Chat | Self::Text | Self::Preference)
    }

    /// Returns whether the targets are labels.
    pub fn has_labels(self) -> bool {
        matches!(self, Self::Choice | Self::MultiLabel)
    }

    /// Returns whether a reply is JSON under a schema.
    pub fn has_schema(self) -> bool {
        matches!(self, Self::MultiLabel | Self::Json)
    }

    /// Returns whether options or tests are added to the input, which is then more than a column.
    pub fn has_assembled_input(self) -> bool {
        matches!(self, Self::MultipleChoice | Self::Code)
    }
}

/// Reads the labels as text. They may be written as numbers or booleans, as they may be in the rows.
fn deserialize_labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let Some(values) = Option::<Vec<toml::Value>>::deserialize(deserializer)? else { return Ok(None) };
    let mut labels = Vec::new();
    for value in values {
        labels.push(match value {
            toml::Value::String(text) => to_nfc(text.trim()),
            toml::Value::Float(number) => number.to_string(),
            toml::Value::Integer(_) | toml::Value::Boolean(_) => value.to_string(),
            _ => return Err(serde::de::Error::custom("a label must be text or a number")),
        });
    }
    Ok(Some(labels))
}
