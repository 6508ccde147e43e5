//! Prompts a task's rows as an adapter is prompted when it is deployed.
//!
//! Only then does a score say what the adapter's users will get.

use super::definition::Task;
use super::graders::Grader;
use super::splits::{Split, Splits};
use crate::adapter::PromptFormat;
use crate::config::TaskKind;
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

    fn reformatted(&self, mut splits: Splits, format: &PromptFormat) -> Result<Self> {
        let mut settings = self.settings.clone();
        let is_plain_text = self.settings.kind == TaskKind::Text;

        // Plain text has no turns to put in a prompt, and an adapter for plain text has no prompt for turns.
        if !is_plain_text && !format.raw {
            settings.system.clone_from(&format.system);
            settings.prompt.clone_from(&format.prompt);
            settings.prefill = Some(format.prefill.clone());
            settings.labels = Some(format.labels.clone());
            for example in splits.examples_mut() {
                if let Some(conversation) = example.conversation.as_deref_mut() {
                    conversation.messages.retain(|message| !message.is_default_system);
                    *conversation = format.apply_to(std::mem::take(conversation));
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
        let grader = Grader::new(self.config, &mut settings)?;
        Ok(Self {
            config: self.config,
            settings,
            splits,
            grader,
            always_add_bos: self.always_add_bos,
            seeded_digest: None,
        })
    }
}
