//! The backward passes of one training step.

use burn::backend::Autodiff;
use burn::tensor::backend::Backend;
use burn::tensor::{ElementConversion, Tensor};

use crate::optim::NamedTensors;
use crate::physics::data::WindowStart;
use crate::physics::factory::ModelFactory;
use crate::physics::loss::{MICRO_BATCH_SIZE, RolloutLoss, l2_penalty};
use crate::physics::network::ParameterSpec;

/// Adds up the terms of a step's loss and their gradients, on the device.
pub struct GradientSum<'a, B: Backend> {
    factory: &'a ModelFactory<B>,
    parameters: &'a NamedTensors<B>,
    specs: Vec<ParameterSpec>,
    loss: Tensor<B, 1>,
    /// The gradient of each parameter that requires one.
    grads: NamedTensors<B>,
}

impl<'a, B: Backend> GradientSum<'a, B> {
    /// Starts from zero, at these values of the parameters.
    pub fn new(factory: &'a ModelFactory<B>, parameters: &'a NamedTensors<B>) -> Self {
        let specs = factory.spec.parameter_specs();
        let mut grads = NamedTensors::default();
        for spec in specs.iter().filter(|spec| spec.requires_grad) {
            grads.insert(&spec.name, Tensor::zeros(spec.matrix_shape(), &factory.device));
        }
        Self { factory, parameters, specs, loss: Tensor::zeros([1], &factory.device), grads }
    }

    /// Adds the loss of the windows at `starts`, whose rollouts begin at `initial_states`, `[windows, 2 * levels]`.
    pub fn add_rollouts(&mut self, loss: &RolloutLoss, starts: &[WindowStart], initial_states: &[f32]) {
        let micro_batch_states = initial_states.chunks(MICRO_BATCH_SIZE * self.factory.spec.state_size());
        for (starts, states) in starts.chunks(MICRO_BATCH_SIZE).zip(micro_batch_states) {
            // Burn consumes a graph in its backward pass, so each micro-batch gets a model of its own.
            let leaves = self.leaves();
            let model = self.factory.autodiff_model(&leaves);
            self.backward(loss.forward(&model, starts, model.to_anomalies(states.to_vec())), &leaves);
        }
    }

    /// Adds the penalty of `train.l2` on the weights.
    pub fn add_l2_penalty(&mut self, l2: f64) {
        let leaves = self.leaves();
        let weights = self.specs.iter().filter(|spec| spec.is_l2_penalized()).map(|spec| leaves.get(&spec.name));
        let penalties: Vec<_> = weights.map(|weight| l2_penalty(weight, l2)).collect();
        if !penalties.is_empty() {
            self.backward(Tensor::cat(penalties, 0).sum(), &leaves);
        }
    }

    /// Returns the loss and the gradients.
    pub fn finish(self) -> (f64, NamedTensors<B>) {
        (self.loss.into_scalar().elem(), self.grads)
    }

    /// Returns the parameters as the leaves of a new autodiff graph.
    fn leaves(&self) -> NamedTensors<Autodiff<B>> {
        let mut leaves = NamedTensors::default();
        for ParameterSpec { name, requires_grad, .. } in &self.specs {
            leaves.insert(name, Tensor::from_inner(self.parameters.get(name)).set_require_grad(*requires_grad));
        }
        leaves
    }

    fn backward(&mut self, loss: Tensor<Autodiff<B>, 1>, leaves: &NamedTensors<Autodiff<B>>) {
        let mut grads = loss.backward();
        self.loss = self.loss.clone() + loss.inner();
        for (name, leaf) in leaves.iter() {
            if let Some(grad) = leaf.grad_remove(&mut grads) {
                self.grads.insert(name, grad + self.grads.get(name));
            }
        }
    }
}
