//! Skips the rows that a model's tokenizer, chat template or context cannot take, under `task.skip_bad_rows`.

use rayon::prelude::*;

use super::definition::Task;
use super::example::Example;
use super::prompt_set::PromptEncoder;
use super::splits::Split;
use super::targets::SampleChecker;
use crate::data::BadRows;
use crate::pretrained::ModelFiles;
use crate::util::error::Result;

impl Task<'_> {
    /// Moves every row on which a run would stop to `bad_rows`. It is an error if that leaves a split empty.
    pub(super) fn skip_unusable_rows(&mut self, files: &ModelFiles, bad_rows: &mut BadRows) -> Result<()> {
        for split in Split::ALL {
            let results = self.check_rows(split, files)?;
            let had_rows = !results.is_empty();
            let mut results = results.into_iter();
            self.splits.get_mut(split).retain(|_| results.next().and_then(|result| bad_rows.keep_ok(result)).is_some());
            if had_rows && self.examples(split).is_empty() {
                bad_rows.refuse(None)?;
            }
        }
        Ok(())
    }

    /// Tokenises each row of a split in every way that a run would.
    fn check_rows(&self, split: Split, files: &ModelFiles) -> Result<Vec<Result<()>>> {
        let is_teacher_forced = self.trains_on_given_replies() && !self.uses_head;
        let is_answered = split != Split::Train || !is_teacher_forced || self.selection_split() == Split::Train;
        let format = self.prompt_format();
        let mut prompts = None;
        if is_answered && self.can_grade_replies() {
            let min_reply_length = self.choices(files)?.map_or(1, |choices| choices.max_reply_len());
            prompts = Some(PromptEncoder::new(self, files, &format, min_reply_length));
        }
        let samples = if is_teacher_forced { Some(SampleChecker::new(self, split, files)?) } else { None };

        let examples = self.examples(split);
        files.tokenizer.expect_texts(examples.len());
        let check = |example: &Example| {
            if let Some(prompts) = &prompts {
                prompts.encode(example)?;
            }
            samples.as_ref().map_or(Ok(()), |samples| samples.check(example))
        };
        Ok(examples.par_iter().map(check).collect())
    }
}
