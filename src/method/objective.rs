//! The public trait for a training objective.

use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Policy, Sequence, StepContext};
use crate::util::error::Result;

/// A loss, together with the choice of what each step trains on. Every built-in method but the searches is one of
/// these, and [`Trainer::with_objective`](crate::Trainer::with_objective) takes yours.
///
/// In each step the trainer calls [`Self::batch`] once, divides the items into micro-batches and over ranks, runs the
/// model on each micro-batch, and calls [`Self::loss`]. It then does the backward pass and the update.
///
/// ```
/// use temper::burn::tensor::backend::AutodiffBackend;
/// use temper::{LossOutput, Objective, Policy, Sequence, StepBatch, StepContext};
///
/// struct CrossEntropy;
///
/// impl<B: AutodiffBackend> Objective<B> for CrossEntropy {
///     type Item = Sequence;
///
///     fn name(&self) -> String {
///         "cross-entropy".into()
///     }
///
///     fn batch(&self, step: &StepContext) -> temper::Result<StepBatch<Sequence>> {
///         Ok(StepBatch::per_token(step.references()?))
///     }
///
///     fn loss(&self, policy: &Policy<B>, _: &[&Sequence]) -> LossOutput<B> {
///         LossOutput::new(-policy.log_probs().sum())
///     }
/// }
/// ```
#[doc(alias = "Loss")]
pub trait Objective<B: AutodiffBackend>: Send + Sync {
    /// One or more sequences, with whatever the loss must know of them. The sequences of an item always share a
    /// micro-batch, so a preference pair is one item. [`Sequence`], `[Sequence; 2]` and `Vec<Sequence>` all qualify.
    type Item: AsRef<[Sequence]>;

    /// Returns the name that is saved in the checkpoint. A run is resumed only under the same name, so include any
    /// setting that changes the loss.
    fn name(&self) -> String;

    /// Returns the items of a step. For a run to be reproducible and resumable, they must follow from `step` alone.
    fn batch(&self, step: &StepContext) -> Result<StepBatch<Self::Item>>;

    /// Returns the loss of one micro-batch, given the model's output for the sequences of `items`.
    fn loss(&self, policy: &Policy<B>, items: &[&Self::Item]) -> LossOutput<B>;
}

/// The items of one step, and the number that their summed loss is divided by.
#[derive(Debug, Clone)]
pub struct StepBatch<T> {
    pub(crate) items: Vec<T>,
    pub(crate) denominator: usize,
    pub(crate) num_updates: usize,
}

impl<T: AsRef<[Sequence]>> StepBatch<T> {
    /// Divides the loss by `denominator`. A denominator of 0 counts as 1.
    pub fn new(items: Vec<T>, denominator: usize) -> Self {
        Self { items, denominator: denominator.max(1), num_updates: 1 }
    }

    /// Has the step update the adapter this many times, each time with a new forward pass over the same items. Give
    /// every step of a run the same number. 0 counts as 1.
    pub fn with_updates(self, num_updates: usize) -> Self {
        Self { num_updates: num_updates.max(1), ..self }
    }

    /// Makes the loss a mean over all targets of the step.
    pub fn per_token(items: Vec<T>) -> Self {
        let num_targets = items.iter().flat_map(AsRef::as_ref).map(Sequence::num_targets).sum();
        Self::new(items, num_targets)
    }

    /// Makes the loss a mean over the items.
    pub fn per_item(items: Vec<T>) -> Self {
        let num_items = items.len();
        Self::new(items, num_items)
    }
}
