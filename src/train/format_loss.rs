//! The loss that teaches a `choice` task's model to answer with a label and stop when nothing constrains it.
//!
//! The main loss of such a task covers only the tokens that tell labels apart, which learns fastest. This one is the
//! cross-entropy of a label's whole reply, with its end token, over the whole vocabulary. At full weight it would pull the model to
//! a few labels before it has learned to tell them apart, so its weight is small and rises from 0.

use rand::seq::IndexedRandom;

use super::objective::Episode;
use crate::config::Settings;
use crate::data::Sample;
use crate::generate::Choices;
use crate::random::stream;

/// The steps over which the weight rises.
const WARMUP_STEPS: usize = 20;

/// The weight at `step`, counted from 1.
pub fn weight(settings: &Settings, step: usize) -> f64 {
    settings.method.format_weight * step.min(WARMUP_STEPS) as f64 / WARMUP_STEPS as f64
}

/// For REINFORCE, which may not look at the targets: each of `rows` answered with a label that is drawn at random.
/// That also keeps every label likely enough to be sampled.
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
    let episode = |&row: &usize| {
        let mut random = stream(settings.seed, "format", &[step as u64, row as u64]);
        let reply = labels.choose(&mut random).expect("a choice has labels");
        Episode::default().with_format_loss(&Sample::of_reply(&prompts[row], reply), weight)
    };
    rows.iter().map(episode).collect()
}
