//! Fine-tuning through a classification head: the cross-entropy of each row's labels, as a mean over the rows.
//!
//! The head starts from a fitted probe, so the first gradients do not distort the pretrained features (Kumar et al.,
//! 2022). The loss leaves out what the n-grams add to the logits. They have all but memorised the training rows, and
//! would leave the model nothing to learn.

use burn::tensor::activation::{log_sigmoid, log_softmax};
use burn::tensor::backend::AutodiffBackend;

use super::step::LabelledSequence;
use super::{LossOutput, Objective, Policy, StepBatch, StepContext};
use crate::backend::from_host;
use crate::linear::LabelMode;
use crate::util::error::Result;

/// The objective of `method.kind = "supervised"` with `adapter.head = true`.
pub struct Classification {
    pub mode: LabelMode,
}

impl<B: AutodiffBackend> Objective<B> for Classification {
    type Item = LabelledSequence;

    fn name(&self) -> String {
        "classification".into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<LabelledSequence>> {
        Ok(StepBatch::per_item(step.labelled_sequences()))
    }

    fn loss(&self, policy: &Policy<B>, rows: &[&LabelledSequence]) -> LossOutput<B> {
        let texts: Vec<&[u32]> = rows.iter().map(|row| row.text_tokens()).collect();
        let logits = policy.classification_logits(&texts); // [num_rows, num_labels]
        let [_, num_labels] = logits.dims();
        let mut targets = vec![0.0; rows.len() * num_labels];
        for (row_targets, row) in targets.chunks_mut(num_labels).zip(rows) {
            for &label in &row.labels {
                row_targets[label] = 1.0;
            }
        }
        let targets = from_host::<B>(targets, num_labels, &policy.device());
        let log_likelihoods = match self.mode {
            LabelMode::Single => log_softmax(logits, 1) * targets,
            LabelMode::Multi => log_sigmoid(logits * (targets * 2.0 - 1.0)),
        };
        LossOutput::new(-log_likelihoods.sum())
    }
}
