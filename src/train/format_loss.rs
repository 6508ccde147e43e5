//! The loss that teaches a `choice` task's model to answer with a label and stop when nothing constrains it.
//!
//! The main loss of such a task covers only the tokens that tell labels apart, which learns fastest. This one is the
//! cross-entropy of a label's whole reply, with its end token, over the whole vocabulary. At full weight it would pull the model to
//! a few labels before it has learned to tell them apart, so its weight is small and rises from 0.

use super::objective::Episode;
use crate::config::Settings;
use crate::data::Sample;
use crate::generate::Choices;

/// The steps over which the weight rises.
const WARMUP_STEPS: usize = 20;

/// The weight at `step`, counted from 1.
pub fn weight(settings: &Settings, step: usize) -> f64 {
    settings.method.format_weight * step.min(WARMUP_STEPS) as f64 / WARMUP_STEPS as f64
}

/// For REINFORCE, which may not look at the targets: `rows` answered with the labels in turn, whatever their inputs.
/// That also keeps every label likely enough to be sampled. Random labels would favour some in each step, and slow learning.
pub fn episodes(
    prompts: &[Vec<u32>],
    rows: &[usize],
    choices: &Choices,
    settings: &Settings,
    step: usize,
) -> Vec<Episode> {
    let labels = choices.replies();
    // The loss is a mean over all samples, and each prompt has one of these replies.
    let weight = weight(settings, step) * settings.method.samples as f64;
    let in_turn = labels.iter().cycle().skip((step - 1) * rows.len() % labels.len());
    let episode = |(&row, reply): (&usize, &&[u32])| {
        Episode::default().with_format_loss(&Sample::of_reply(&prompts[row], reply), weight)
    };
    rows.iter().zip(in_turn).map(episode).collect()
}
