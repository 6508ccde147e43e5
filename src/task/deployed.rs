//! A task's rows, prompted as an adapter is when it is deployed. Only then does a score say what its users will get.

use super::graders::Grader;
use super::holdout::Splits;
use super::{Split, Task};
use crate::adapter::PromptFormat;
use crate::config::{TaskKind, TaskSettings};
use crate::util::error::Result;

impl<'a> Task<'a> {
    /// The task with the system turn, prompt, labels and limits of `usage` in place of its own.
    pub fn with_prompt_format(&self, usage: &PromptFormat) -> Result<Self> {
        // Rated rows are scaled by the training rows' ratings.
        let is_needed = |split| split != Split::Train || self.selection_split() == Split::Train || self.is_ilql();
        let mut splits = Splits { repeated: self.splits.repeated, ..Splits::default() };
        for split in Split::ALL.into_iter().filter(|&split| is_needed(split)) {
            *splits.get_mut(split) = self.examples(split).to_vec();
        }
        self.with_rows(splits, usage)
    }

    /// The same for some `rows` of one split.
    pub fn subset_with_prompt_format(&self, split: Split, rows: &[usize], usage: &PromptFormat) -> Result<Self> {
        let mut splits = Splits::default();
        *splits.get_mut(split) = rows.iter().map(|&row| self.examples(split)[row].clone()).collect();
        self.with_rows(splits, usage)
    }

    fn with_rows(&self, mut splits: Splits, usage: &PromptFormat) -> Result<Self> {
        let mut settings = self.settings.clone();
        // Plain text has no turns to put in a prompt, and an adapter of plain text has no prompt for turns.
        if self.settings.kind != TaskKind::Text && !usage.raw {
            settings = TaskSettings {
                system: usage.system.clone(),
                prompt: usage.prompt.clone(),
                prefill: Some(usage.prefill.clone()),
                labels: Some(usage.labels.clone()),
                ..settings
            };
            for split in Split::ALL {
                for talk in splits.get_mut(split).iter_mut().filter_map(|example| example.conversation.as_deref_mut()) {
                    talk.messages.retain(|turn| !turn.is_default_system);
                    *talk = usage.apply_to(std::mem::take(talk));
                }
            }
        }
        if (self.settings.kind == TaskKind::Text) == usage.raw {
            settings.stop = Some(usage.stop.clone());
            settings.min_new_tokens = usage.min_new_tokens;
            settings.max_new_tokens =
                usage.max_new_tokens.or(usage.labels.is_empty().then_some(PromptFormat::DEFAULT_MAX_NEW_TOKENS));
        }
        // A marker in the prefill counts for the answer.
        let grader = Grader::new(self.config, &mut settings)?;
        Ok(Self { settings, splits, grader, seeded_digest: None, ..*self })
    }
}
