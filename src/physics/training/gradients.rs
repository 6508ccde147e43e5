//! The backward passes of one training step.

use burn::backend::Autodiff;
use burn::tensor::backend::Backend;
use burn::tensor::{ElementConversion, Tensor};

use super::micro_batches::MicroBatching;
use crate::optim::NamedTensors;
use crate::physics::data::WindowStart;
use crate::physics::factory::ModelFactory;
use crate::physics::loss::{RolloutLoss, l2_penalty};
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
    pub fn add_rollouts(
        &mut self,
        loss: &RolloutLoss,
        starts: &[WindowStart],
        initial_states: &[f32],
        micro_batching: &MicroBatching,
    ) {
        let size = micro_batching.size_for(starts.len());
        let states = initial_states.chunks(size * self.factory.spec.state_size());
        let micro_batches: Vec<(&[WindowStart], &[f32])> = starts.chunks(size).zip(states).collect();
        for concurrent in micro_batches.chunks(micro_batching.num_concurrent()) {
            let terms = micro_batching.map(concurrent, |&(starts, states)| {
                // Burn consumes a graph in its backward pass, so each micro-batch gets a model of its own.
                let leaves = self.leaves();
                let model = self.factory.autodiff_model(&leaves);
                LossTerm::backward(loss.forward(&model, starts, model.to_anomalies(states.to_vec())), &leaves)
            });
            for term in terms {
                self.add(term);
            }
        }
    }

    /// Adds the penalty of `train.l2` on the distance of the weights from `anchors`.
    pub fn add_l2_penalty(&mut self, l2: f64, anchors: &NamedTensors<B>) {
        let leaves = self.leaves();
        let mut penalties = Vec::new();
        for ParameterSpec { name, .. } in self.specs.iter().filter(|spec| spec.is_l2_penalized()) {
            penalties.push(l2_penalty(leaves.get(name) - Tensor::from_inner(anchors.get(name)), l2));
        }
        if !penalties.is_empty() {
            self.add(LossTerm::backward(Tensor::cat(penalties, 0).sum(), &leaves));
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

    fn add(&mut self, term: LossTerm<B>) {
        self.loss = self.loss.clone() + term.loss;
        for (name, grad) in term.grads.iter() {
            let sum = self.grads.get(name) + grad.clone();
            self.grads.insert(name, sum);
        }
    }
}

/// One term of the loss, with its gradients.
struct LossTerm<B: Backend> {
    loss: Tensor<B, 1>,
    grads: NamedTensors<B>,
}

impl<B: Backend> LossTerm<B> {
    fn backward(loss: Tensor<Autodiff<B>, 1>, leaves: &NamedTensors<Autodiff<B>>) -> Self {
        let mut all_grads = loss.backward();
        let mut grads = NamedTensors::default();
        for (name, leaf) in leaves.iter() {
            if let Some(grad) = leaf.grad_remove(&mut all_grads) {
                grads.insert(name, grad);
            }
        }
        Self { loss: loss.inner(), grads }
    }
}
