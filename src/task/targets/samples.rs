//! The samples of a whole split, for training or for evaluation.

use super::encoder::SampleEncoder;
use super::truncation::{Truncation, effective_length};
use super::warnings::{LongRows, warn_of_pattern_missing_target, warn_of_template_issues, warn_of_unrendered_tools};
use crate::config::{Packing, TooLong};
use crate::data::Sample;
use crate::pretrained::ModelFiles;
use crate::task::definition::Task;
use crate::task::splits::Split;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// Returns the most tokens in a sample or in a packed row.
pub fn max_sample_length(task: &Task, files: &ModelFiles) -> usize {
    task.config.settings.train.max_length.min(files.config.max_position_embeddings)
}

/// Returns the samples of each training example: one, none if it is dropped, or several if a long row is split.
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

    let method = &task.config.settings.method;
    // This kind of packing cuts the samples itself.
    let max_length = if method.packing == Packing::CutAndFill { usize::MAX } else { max_sample_length(task, files) };
    let samples =
        encode_split(task, Split::Train, files, &Truncation::new(task, max_length, method.too_long), monitor)?;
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
    // A rating is compared with the value at the very end of its row, so that end must be kept.
    let strategy = if task.is_ilql() { TooLong::CutStart } else { TooLong::Split };
    encode_split(task, split, files, &Truncation::new(task, max_sample_length(task, files), strategy), monitor)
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
    let encoded = Sample::encode_all(examples, |example| encoder.encode(example))?;

    let mut samples = Vec::new();
    let mut template_issues = Vec::new();
    let mut long_rows = LongRows::default();
    for (example, (sample, issues)) in examples.iter().zip(encoded) {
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
    }

    warn_of_template_issues(&template_issues, monitor);
    long_rows.report(split, examples.len(), truncation.max_length(), monitor);
    Ok(samples)
}
