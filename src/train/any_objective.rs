//! [`Objective`] as a trait object, so that the trainer is compiled once for a backend and not once for each objective.

use burn::tensor::backend::AutodiffBackend;

use crate::method::{LossOutput, Objective, Policy, Sequence, StepBatch, StepContext};
use crate::util::error::Result;

pub trait AnyObjective<B: AutodiffBackend>: Send + Sync {
    fn objective_name(&self) -> String;

    fn step_batch<'a>(&'a self, step: &StepContext) -> Result<Box<dyn AnyBatch<B> + 'a>>;
}

/// The items of one step, known only by their indices.
pub trait AnyBatch<B: AutodiffBackend> {
    fn num_items(&self) -> usize;

    fn denominator(&self) -> usize;

    fn num_updates(&self) -> usize;

    fn sequences(&self, item: usize) -> &[Sequence];

    fn loss(&self, policy: &Policy<B>, items: &[usize]) -> LossOutput<B>;
}

/// A batch together with the objective that gives its loss.
pub struct ObjectiveBatch<'a, O, T> {
    pub objective: &'a O,
    pub batch: StepBatch<T>,
}

impl<B: AutodiffBackend, O: Objective<B>> AnyObjective<B> for O {
    fn objective_name(&self) -> String {
        self.name()
    }

    fn step_batch<'a>(&'a self, step: &StepContext) -> Result<Box<dyn AnyBatch<B> + 'a>> {
        Ok(Box::new(ObjectiveBatch { objective: self, batch: self.batch(step)? }))
    }
}

impl<B: AutodiffBackend, O: Objective<B, Item = T>, T: AsRef<[Sequence]>> AnyBatch<B> for ObjectiveBatch<'_, O, T> {
    fn num_items(&self) -> usize {
        self.batch.items.len()
    }

    fn denominator(&self) -> usize {
        self.batch.denominator
    }

    fn num_updates(&self) -> usize {
        self.batch.num_updates
    }

    fn sequences(&self, item: usize) -> &[Sequence] {
        self.batch.items[item].as_ref()
    }

    fn loss(&self, policy: &Policy<B>, items: &[usize]) -> LossOutput<B> {
        let items: Vec<&T> = items.iter().map(|&item| &self.batch.items[item]).collect();
        self.objective.loss(policy, &items)
    }
}
