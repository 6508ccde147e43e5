//! Prompts a task's rows as an adapter is prompted when it is deployed.
//!
//! Only then does a score say what the adapter's users will get.

use std::borrow::Cow;

use super::definition::Task;
use super::formats::UserPrompt;
use super::formats::qa::normalize;
use super::graders::Grader;
use super::splits::{Split, Splits};
use crate::adapter::PromptFormat;
use crate::config::TaskKind;
use crate::data::RowTemplate;
use crate::util::error::Result;

impl Task<'_> {
    /// Returns a copy of the task for evaluation, with the system turn, prompt, labels and limits of `format`.
    pub fn with_prompt_format(&self, format: &PromptFormat) -> Result<Self> {
        let mut splits = Splits {
            train: Vec::new(),
            validation: self.splits.validation.clone(),
            test: self.splits.test.clone(),
            repeated: self.splits.repeated,
        };
        // The training rows are needed only if they pick the step, or if their ratings set the scale of the returns.
        if self.selection_split() == Split::Train || self.is_ilql() {
            splits.train.clone_from(&self.splits.train);
        }
        self.reformatted(splits, format)
    }

    /// Returns a task that has only the given `rows` of one split, with the system turn, prompt, labels and limits of
    /// `format`.
    pub fn subset_with_prompt_format(&self, split: Split, rows: &[usize], format: &PromptFormat) -> Result<Self> {
        let mut splits = Splits::default();
        *splits.get_mut(split) = rows.iter().map(|&row| self.examples(split)[row].clone()).collect();
        self.reformatted(splits, format)
    }

    /// Returns how `format` makes an input of a row, if either it or the task takes several columns, and they differ.
    fn other_row_template(&self, format: &PromptFormat) -> Option<RowTemplate> {
        let is_different = format.input_template != self.prompt.input_template;
        if is_different && !self.settings.kind.has_assembled_input() { format.row_template() } else { None }
    }

    fn reformatted(&self, mut splits: Splits, format: &PromptFormat) -> Result<Self> {
        let mut settings = self.settings.clone();
        let mut prompt = self.prompt.clone();
        let is_plain_text = self.settings.kind == TaskKind::Text;

        // Plain text has no turns to put in a prompt, and an adapter for plain text has no prompt for turns.
        if !is_plain_text && !format.raw {
            settings.system.clone_from(&format.system);
            settings.prompt.clone_from(&format.prompt);
            settings.prefill = Some(format.prefill.clone());
            settings.labels = Some(format.all_labels().to_vec());
            prompt = UserPrompt { around_input: format.prompt.clone(), input_template: format.input_template.clone() };
            let row_template = self.other_row_template(format);
            for example in splits.examples_mut() {
                if let Some(mut conversation) = example.conversation().map(Cow::into_owned) {
                    conversation.messages.retain(|message| !message.is_default_system);
                    example.set_conversation(format.apply_to(conversation));
                } else if let Some(template) = &row_template {
                    // Rows of another table keep the inputs that the config gives them.
                    let row = example.row.unpack();
                    if template.columns().iter().all(|column| row.get(column).is_some()) {
                        example.input = normalize(&template.fill(&row, "")?);
                    }
                }
            }
        }
        if is_plain_text == format.raw {
            settings.stop = Some(format.stop.clone());
            settings.min_new_tokens = format.min_new_tokens;
            settings.max_new_tokens = format.max_new_tokens;
            if format.labels.is_empty() {
                settings.max_new_tokens.get_or_insert(PromptFormat::DEFAULT_MAX_NEW_TOKENS);
            }
        }

        // The grader is built anew, because an answer's marker may stand in the new prefill.
        let mut grader = Grader::new(self.config, &mut settings)?;
        // An adapter for another kind of task is held against the schema of this one.
        grader.set_schema(format.schema.as_ref().or(self.schema.as_ref()), self.config)?;
        Ok(Self {
            config: self.config,
            settings,
            splits,
            prompt,
            grader,
            schema: format.schema.clone().filter(|_| !is_plain_text),
            is_multi_label: !format.multi_labels.is_empty() && !is_plain_text,
            uses_head: format.head && !is_plain_text,
            always_add_bos: self.always_add_bos,
            seeded_digest: None,
        })
    }
}
