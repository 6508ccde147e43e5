//! The samples of a whole split, for training or for evaluation.

use super::encoder::SampleEncoder;
use super::truncation::{Truncation, effective_length};
use super::warnings::{LongRows, warn_of_pattern_missing_target, warn_of_template_issues, warn_of_unrendered_tools};
use crate::config::{Packing, TooLong};
use crate::data::{Sample, TemplateIssues};
use crate::pretrained::ModelFiles;
use crate::task::definition::{SKIP_BAD_ROWS_HELP, Task};
use crate::task::example::Example;
use crate::task::splits::Split;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// Returns the most tokens in a sample or in a packed row.
pub fn max_sample_length(task: &Task, files: &ModelFiles) -> usize {
    task.config.settings.train.max_length.min(files.config.max_position_embeddings)
}

/// Returns the samples of each training example: one, none if it is dropped, or several if a long row is split.
///
/// A pair has its chosen side and then its rejected one, or neither.
pub fn training_samples(task: &Task, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Vec<Vec<Sample>>> {
    let examples = task.require_examples(Split::Train)?;
    if task.settings.kind.has_inputs()
        && let Some(example) = examples.iter().find(|example| example.target.is_empty())
    {
        let help = "give it a target, or use `reinforce`";
        return Err(Error::input(&example.row.location, "the row has no reference answer", help));
    }
    warn_of_unrendered_tools(task, examples, files, monitor);
    warn_of_pattern_missing_target(task, &examples[0], monitor)?;

    let samples = encode_split(task, Split::Train, files, &training_truncation(task, files), monitor)?;
    if samples.iter().all(Vec::is_empty) {
        return Err(task.config.error("train.max_length", "no training row has a trained token within it", "raise it"));
    }
    Ok(samples)
}

/// Returns the samples of each example of `split`, for teacher-forced evaluation.
///
/// Long rows are treated in one way whatever `method.too_long` says, so that runs which differ in it can be compared.
pub fn evaluation_samples(
    task: &Task,
    split: Split,
    files: &ModelFiles,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Sample>>> {
    encode_split(task, split, files, &evaluation_truncation(task, files), monitor)
}

fn training_truncation(task: &Task, files: &ModelFiles) -> Truncation {
    let method = &task.config.settings.method;
    // This kind of packing cuts the samples itself.
    let max_length = if method.packing == Packing::CutAndFill { usize::MAX } else { max_sample_length(task, files) };
    Truncation::new(task, max_length, method.too_long)
}

fn evaluation_truncation(task: &Task, files: &ModelFiles) -> Truncation {
    // A rating is compared with the value at the very end of its row, so that end must be kept.
    let strategy = if task.is_ilql() {
        TooLong::CutStart
    } else if task.has_pairs() {
        TooLong::Cut
    } else {
        TooLong::Split
    };
    Truncation::new(task, max_sample_length(task, files), strategy)
}

/// Tells whether single examples of a split can become samples.
pub struct SampleChecker<'a> {
    encoder: SampleEncoder<'a>,
    truncation: Truncation,
}

impl<'a> SampleChecker<'a> {
    pub fn new(task: &'a Task<'a>, split: Split, files: &'a ModelFiles) -> Result<Self> {
        let truncation =
            if split == Split::Train { training_truncation(task, files) } else { evaluation_truncation(task, files) };
        Ok(Self { encoder: SampleEncoder::new(task, files)?, truncation })
    }

    pub fn check(&self, example: &Example) -> Result<()> {
        for (sample, _) in [self.encoder.encode(example)?, self.encoder.encode_rejected(example)?] {
            self.truncation.apply(sample, &example.row.location)?;
        }
        Ok(())
    }
}

fn encode_split(
    task: &Task,
    split: Split,
    files: &ModelFiles,
    truncation: &Truncation,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Sample>>> {
    let examples = task.require_examples(split)?;
    let encoder = SampleEncoder::new(task, files)?;
    files.tokenizer.expect_texts(examples.len());
    let mut samples = encode_examples(examples, split, |example| encoder.encode(example), truncation, monitor)?;
    if task.has_pairs() {
        let rejected =
            encode_examples(examples, split, |example| encoder.encode_rejected(example), truncation, monitor)?;
        for (pair, rejected) in samples.iter_mut().zip(rejected) {
            pair.extend(rejected);
            // One side is no pair. The warning on long rows has told of the other.
            if pair.len() != 2 {
                pair.clear();
            }
        }
    }
    Ok(samples)
}

fn encode_examples(
    examples: &[Example],
    split: Split,
    encode: impl Fn(&Example) -> Result<(Sample, TemplateIssues)> + Sync,
    truncation: &Truncation,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Sample>>> {
    let mut samples = Vec::with_capacity(examples.len());
    let mut template_issues = Vec::new();
    let mut long_rows = LongRows::default();
    let bad_rows = Sample::encode_all(examples, encode, |example, sample, issues| {
        if split == Split::Train && (issues.lacks_end_token || issues.omitted_turn.is_some()) {
            template_issues.push((example, issues));
        }
        let is_too_long = effective_length(&sample) > truncation.max_length();
        let num_targets = sample.target_positions().count();
        let pieces = truncation.apply(sample, &example.row.location)?;
        if is_too_long {
            long_rows.record(example, num_targets, &pieces);
        }
        samples.push(pieces);
        Ok(())
    });
    bad_rows.refuse(Some(SKIP_BAD_ROWS_HELP))?;

    warn_of_template_issues(&template_issues, monitor);
    long_rows.report(split, examples.len(), truncation.max_length(), monitor);
    Ok(samples)
}
