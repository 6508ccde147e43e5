//! Supervised fine-tuning: the cross-entropy of the reference replies, as a mean over all targets of a step.
//!
//! With `method.labels_only` the targets are constrained to a `choice` task's labels, and the [`format_loss`] is added.

use burn::tensor::Tensor;
use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Objective, Policy, Sequence, StepBatch, StepContext, format_loss};
use crate::util::error::Result;

/// The objective of `method.kind = "supervised"`.
pub struct Supervised {
    pub format_weight: f64,
}

/// A reference reply.
pub struct Reference {
    sequence: Sequence,
    /// Set if the sequence's unconstrained targets belong to the format loss.
    format_weight: Option<f64>,
}

impl From<Sequence> for Reference {
    fn from(sequence: Sequence) -> Self {
        Self { sequence, format_weight: None }
    }
}

impl AsRef<[Sequence]> for Reference {
    fn as_ref(&self) -> &[Sequence] {
        self.sequence.as_ref()
    }
}

impl<B: AutodiffBackend> Objective<B> for Supervised {
    type Item = Reference;

    fn name(&self) -> String {
        "supervised".into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<Reference>> {
        let sequences = step.references()?;
        let num_targets: usize = sequences.iter().map(Sequence::num_targets).sum();
        step.log("tokens", num_targets);

        let has_format_loss = self.format_weight > 0.0 && !step.labels().is_empty();
        let mut items = Vec::with_capacity(sequences.len());
        for sequence in sequences {
            items.push(if has_format_loss {
                let format_weight = Some(format_loss::weight_at(step.number(), self.format_weight));
                Reference { sequence: sequence.with_unconstrained_targets(), format_weight }
            } else {
                Reference::from(sequence)
            });
        }
        Ok(StepBatch::new(items, num_targets))
    }

    fn loss(&self, policy: &Policy<B>, items: &[&Reference]) -> LossOutput<B> {
        let Some(format_weight) = items[0].format_weight else { return cross_entropy(policy) };
        let output = match policy.select(|target| target.is_constrained()) {
            Some(labels) => cross_entropy(&labels),
            None => LossOutput::new(Tensor::zeros([1], &policy.device())),
        };
        match policy.select(|target| !target.is_constrained()) {
            Some(replies) => format_loss::add_to(output, &replies, format_weight),
            None => output,
        }
    }
}

fn cross_entropy<B: AutodiffBackend>(policy: &Policy<B>) -> LossOutput<B> {
    let stats = policy.token_stats(Default::default());
    LossOutput::new(-stats.log_probs.sum()).with_term("token_accuracy", stats.is_argmax)
}
