//! How an adapter was prompted in training. It is saved with the adapter, so that inference can prompt it the same way.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::data::RowTemplate;
use crate::linear::LabelMode;
use crate::util::text::to_nfc;

/// How a task turns an input into a prompt, and what replies it allows. Stored files have it under the key `usage`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PromptFormat {
    /// The system message. `None` leaves it to the chat template.
    pub system: Option<String>,
    /// The user message, in which `{input}` stands for the input. Conversations and plain texts have none.
    pub prompt: Option<String>,
    /// The start of the reply, which the model goes on from.
    pub prefill: String,
    /// The only replies that are allowed. If there are none, any reply is.
    pub labels: Vec<String>,
    /// The labels of a `multi_label` task, of which a reply lists any number.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub multi_labels: Vec<String>,
    /// The JSON schema that every reply keeps to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Value>,
    /// Whether the adapter's classification head answers. It reads the user message, and nothing is generated.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub head: bool,
    /// The strings that end a reply.
    pub stop: Vec<String>,
    /// The most tokens in a reply.
    pub max_new_tokens: Option<usize>,
    /// The fewest tokens in a reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_new_tokens: Option<usize>,
    /// The column of the training rows that held the input, if the input was nothing but that column.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_column: Option<String>,
    /// How the input was made of a row, if it was made of several columns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_template: Option<RowTemplate>,
    /// Whether inputs go into the prompt as they are written, as code does. Others are trimmed and brought to Unicode
    /// NFC.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub verbatim: bool,
    /// Whether the adapter was trained on plain text, without a chat template.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub raw: bool,
}

impl PromptFormat {
    /// In the prompt, this stands for the input.
    pub const INPUT_PLACEHOLDER: &str = "{input}";
    /// In the system message or the prompt of a task with labels, this stands for the list of its labels.
    pub const LABELS_PLACEHOLDER: &str = "{labels}";
    /// The most tokens in a reply, where nothing else sets a limit.
    pub const DEFAULT_MAX_NEW_TOKENS: usize = 256;

    /// Returns the format, or `None` if nothing is known of the training, as for a LoRA that PEFT saved.
    pub fn if_recorded(&self) -> Option<&Self> {
        if *self == Self::default() { None } else { Some(self) }
    }

    /// Returns the labels of a `choice` or a `multi_label` task. Any other task has none.
    pub fn all_labels(&self) -> &[String] {
        if self.labels.is_empty() { &self.multi_labels } else { &self.labels }
    }

    /// Returns how many labels a reply has, or `None` for a task without labels.
    pub fn label_mode(&self) -> Option<LabelMode> {
        if !self.labels.is_empty() {
            Some(LabelMode::Single)
        } else if !self.multi_labels.is_empty() {
            Some(LabelMode::Multi)
        } else {
            None
        }
    }

    /// Returns the content of the user message for `input`.
    pub fn user_message(&self, input: &str) -> String {
        match &self.prompt {
            None => input.to_owned(),
            Some(prompt) if self.verbatim => prompt.replace(Self::INPUT_PLACEHOLDER, input),
            Some(prompt) => prompt.replace(Self::INPUT_PLACEHOLDER, &to_nfc(input.trim())),
        }
    }

    /// Returns how the input was made of a row, if that is known.
    pub fn row_template(&self) -> Option<RowTemplate> {
        self.input_template.clone().or_else(|| self.input_column.as_deref().map(RowTemplate::of_column))
    }

    /// Returns the prefill as it goes into the prompt. A space before a label is part of the label's first token.
    pub fn effective_prefill(&self) -> &str {
        if self.labels.is_empty() { &self.prefill } else { self.prefill.trim_end_matches(' ') }
    }

    /// Returns whether both formats give a model the same prompts and allow it the same replies.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        Self { input_column: other.input_column.clone(), ..self.clone() } == *other
    }
}
