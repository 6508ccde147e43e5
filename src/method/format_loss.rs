//! The auxiliary loss that teaches a `choice` task's model to answer with a label and stop when nothing constrains it.
//!
//! The main loss of such a task covers only the tokens that tell labels apart, which learns fastest. This one is the
//! cross-entropy of a label's whole reply, with its EOS token, over the whole vocabulary. At full weight it would pull
//! the model to a few labels before it has learned to tell them apart, so its weight is small and rises from 0.

use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Policy};

/// The steps over which the weight rises.
const WARMUP_STEPS: usize = 20;

/// Returns the weight at `step`, which is counted from 1.
pub fn weight_at(step: usize, format_weight: f64) -> f64 {
    format_weight * step.min(WARMUP_STEPS) as f64 / WARMUP_STEPS as f64
}

/// Adds the format loss on all targets of `policy` to `output`, and logs its mean for a sequence as `loss_format`.
pub fn add_to<B: AutodiffBackend>(output: LossOutput<B>, policy: &Policy<B>, weight: f64) -> LossOutput<B> {
    let cross_entropy = -policy.log_probs(); // [num_targets]

    // Not every sequence of the micro-batch has such targets, so the mean is taken over those that do.
    let num_sequences = policy.targets().chunk_by(|a, b| a.sequence == b.sequence).count();
    let mean_per_sequence = cross_entropy.clone().sum() / num_sequences as f64;

    output
        .with_auxiliary_loss(cross_entropy.sum() * weight)
        .with_mean("loss_format", mean_per_sequence.expand([num_sequences]))
}
