//! The training loss: the mass-weighted error of a free rollout, with gradients through every time step.
//!
//! With `e` for the error, `p` for a layer's share of the column's mass and `σ` for the variable's standard deviation
//! in training, the default loss is the mean over windows, steps and both variables of `Σ p |e| / σ`. It follows
//! Brenowitz and Bretherton (2018), whose code divides by `σ²`; that is [`LossMode::Uwnet`].

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::column::ColumnModel;
use super::config::LossMode;
use super::data::{WindowStart, stack_states};
use super::spec::NetworkSpec;
use super::variables::Variable;
use crate::backend::from_host;

pub struct RolloutLoss {
    pub mode: LossMode,
    /// The number of time steps in a rollout.
    pub num_steps: usize,
    /// The number of windows that the mean is taken over: those of all micro-batches and ranks together.
    pub batch_size: usize,
}

impl RolloutLoss {
    /// Returns the part of the loss that the windows at `starts` contribute, as a scalar. Their rollouts begin at the
    /// anomalies `initial`, `[windows, 2 * levels]`.
    pub fn forward<B: Backend>(
        &self,
        model: &ColumnModel<B>,
        starts: &[WindowStart],
        initial: Tensor<B, 2>,
    ) -> Tensor<B, 1> {
        let mut summed_errors = Tensor::zeros(initial.dims(), &model.device); // [windows, 2 * levels]
        let mut state = initial;
        for step in 0..self.num_steps {
            state = model.step(state, model.forcing(starts, step)).state;
            let error = state.clone() - model.to_anomalies(stack_states(starts, step + 1));
            summed_errors = summed_errors
                + match self.mode {
                    LossMode::Mse => error.clone() * error,
                    LossMode::Mad | LossMode::Uwnet | LossMode::RawMad => error.abs(),
                };
        }
        let weights = from_host::<B>(self.weights(&model.spec), model.spec.state_size(), &model.device);
        (summed_errors * weights).sum()
    }

    /// Returns what the absolute or squared error of each entry of a state counts for.
    fn weights(&self, spec: &NetworkSpec) -> Vec<f32> {
        let mass = &spec.grid.mass;
        let total_mass: f64 = mass.iter().sum();
        let num_steps = self.num_steps as f64;
        spec.state_row(|variable, level| {
            let std = spec.state_std[variable];
            let divisor = match self.mode {
                LossMode::Mad => total_mass * num_steps * std,
                LossMode::Mse => total_mass * num_steps * std.powi(2),
                LossMode::RawMad => total_mass * num_steps,
                // Its mean runs over the levels and over all states, including the first, which has no error.
                LossMode::Uwnet => mass.len() as f64 * (num_steps + 1.0) * std.powi(2),
            };
            mass[level] / divisor / (Variable::ALL.len() * self.batch_size) as f64
        })
    }
}

/// Returns the penalty of `train.l2` on the `distance` of a weight matrix from its anchor, `l2 / 2 * Σ d²`, as a scalar.
pub fn l2_penalty<B: Backend>(distance: Tensor<B, 2>, l2: f64) -> Tensor<B, 1> {
    (distance.clone() * distance).sum() * (l2 / 2.0)
}
