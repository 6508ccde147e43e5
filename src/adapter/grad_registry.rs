//! The gradient accumulators of one training step, by the name of their parameter.

use std::collections::HashMap;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::backend::{GradAccumulator, Param};

#[derive(Clone)]
pub enum GradRegistry<B: Backend> {
    /// Parameters are frozen.
    Inference,
    Training(HashMap<String, GradAccumulator<B>>),
}

impl<B: Backend> GradRegistry<B> {
    pub fn is_training(&self) -> bool {
        matches!(self, Self::Training(_))
    }

    /// Returns a new accumulator that is registered under `name`, or `None` in inference.
    pub fn register(&mut self, name: &str, shape: [usize; 2]) -> Option<GradAccumulator<B>> {
        let Self::Training(accumulators) = self else { return None };
        let accumulator = GradAccumulator::new(shape);
        accumulators.insert(name.to_owned(), accumulator.clone());
        Some(accumulator)
    }

    /// Makes a [`Param`] of a tensor, with an accumulator in training.
    pub fn param(&mut self, name: &str, value: Tensor<B, 2>) -> Param<B> {
        let grad = self.register(name, value.dims());
        Param::new(value, grad)
    }

    /// Returns what the backward passes have added up under `name`, which must have been registered in training.
    pub fn take(&self, name: &str, device: &B::Device) -> Tensor<B, 2> {
        let Self::Training(accumulators) = self else { panic!("gradients are taken only in training") };
        accumulators[name].take(device)
    }
}
