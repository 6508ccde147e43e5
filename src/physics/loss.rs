//! The mass-weighted error of a free rollout. Gradients pass through every step.

use burn::backend::Autodiff;
use burn::tensor::Tensor;

use super::config::LossMode;
use super::data::{Forcing, Start};
use super::network::Network;
use super::spec::NetworkSpec;
use crate::backend::{TransformerOps, from_host, to_host};

/// The windows in one backward pass. It bounds the memory, whatever the batch.
pub const PASS: usize = 256;

pub struct Loss {
    pub mode: LossMode,
    pub steps: usize,
    /// The windows over which the mean is taken.
    pub count: usize,
}

impl Loss {
    /// What each entry's absolute or squared error counts for.
    fn weights(&self, design: &NetworkSpec) -> Vec<f32> {
        let (mass, steps) = (&design.grid.mass, self.steps as f64);
        let total: f64 = mass.iter().sum();
        design.state_row(|variable, level| {
            let deviation = design.deviation[variable];
            let divisor = match self.mode {
                LossMode::Mad => total * steps * deviation,
                LossMode::Mse => total * steps * deviation.powi(2),
                LossMode::RawMad => total * steps,
                // Its mean runs over the levels and over all states, the faultless first one too.
                LossMode::Uwnet => mass.len() as f64 * (steps + 1.0) * deviation.powi(2),
            };
            mass[level] / divisor / (2 * self.count) as f64
        })
    }

    /// These windows' part of the loss, whose gradient is added to the network's. Each starts from its `initial` state.
    pub fn differentiate<B: TransformerOps>(
        &self,
        network: &Network<B>,
        windows: &[Start],
        initial: &[Vec<f32>],
    ) -> f64 {
        let weights = from_host::<B>(self.weights(&network.design), network.design.width(), &network.device);
        let passes = windows.chunks(PASS).zip(initial.chunks(PASS)).map(|(windows, initial)| {
            let mut state: Tensor<Autodiff<B>, 2> = Tensor::from_inner(network.states(initial.concat())).require_grad();
            let mut errors = Tensor::zeros(state.dims(), &network.device);
            for step in 0..self.steps {
                let forcing = Forcing::of(
                    windows.iter().map(|&(series, start)| (series, start + step)),
                    network.design.settings.scheme,
                );
                state = network.advance(state, forcing).state;
                let truth = Vec::from_iter(windows.iter().map(|(series, start)| &series.states[start + step + 1][..]));
                let error = state.clone() - Tensor::from_inner(network.states(truth.concat()));
                errors = errors + if self.mode == LossMode::Mse { error.clone() * error } else { error.abs() };
            }
            let terms = errors * Tensor::from_inner(weights.clone());
            let loss = to_host(terms.clone().inner()).into_iter().map(f64::from).sum::<f64>();
            terms.sum().backward();
            loss
        });
        passes.sum()
    }
}
