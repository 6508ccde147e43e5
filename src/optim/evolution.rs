//! Random shooting, the cross-entropy method (CEM) and evolution strategies (ES).
//!
//! A candidate is a function of the seed, the step, its index and the [`Position`]. So `tell` rebuilds the candidates
//! that it needs, and a resumed search needs no state but the position.

use std::cmp::Ordering;
use std::sync::Arc;

use rand::RngExt;
use rand_distr::{Distribution, StandardNormal};

use super::{Position, Search};
use crate::backend::{AdamWStep, AdamWTensors, adamw_step_on_host};
use crate::util::random::stream;

/// How good a candidate is. Higher is better. It is compared field by field, and `None` loses to any number.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Fitness {
    pub score: f64,
    pub tie_break: Option<f64>,
}

#[derive(Clone)]
pub struct EvolutionStrategy {
    pub strategy: Strategy,
    pub population: usize,
    pub seed: u64,
}

#[derive(Clone)]
pub enum Strategy {
    Custom(Arc<dyn Search>),
    /// Candidates are uniform within the bounds, and the parameters move to the winner.
    RandomShooting(CandidateSelection),
    /// Candidates are Gaussian, and the distribution is refitted to the elites, of which there are at least two. The
    /// parameters become the winner.
    Cem {
        selection: CandidateSelection,
        num_elites: usize,
        min_std: f32,
    },
    /// Candidates are mirrored pairs around the parameters, whose ranks estimate a gradient for Adam. The population
    /// is even.
    Es {
        sigma: f32,
        learning_rate: f64,
    },
}

/// What random shooting and CEM have in common.
#[derive(Debug, Clone, Copy)]
pub struct CandidateSelection {
    pub lower_bound: f32,
    pub upper_bound: f32,
    /// The weight of the old value in an update.
    pub moving_average: f32,
    /// Makes the current parameters candidate 0, which wins ties.
    pub reevaluate_best: bool,
}

impl CandidateSelection {
    fn update(&self, old: &mut f32, new: f32) {
        *old = (1.0 - self.moving_average) * new + self.moving_average * *old;
    }
}

impl EvolutionStrategy {
    pub fn initial_position(&self, parameters: Vec<f32>) -> Position {
        let mut position = Position::new(parameters);
        if let Strategy::Cem { selection, .. } = self.strategy {
            position.mean.clone_from(&position.parameters);
            position.spread.fill((selection.upper_bound - selection.lower_bound) / 2.0);
        }
        position
    }

    fn gaussian_noise(&self, step: usize, index: usize) -> impl Iterator<Item = f32> + use<> {
        StandardNormal.sample_iter(stream(self.seed, "noise", &[step as u64, index as u64]))
    }

    /// Returns candidate `index` of `step`, which is counted from 1.
    pub fn ask(&self, position: &Position, step: usize, index: usize) -> Vec<f32> {
        match self.strategy {
            Strategy::Custom(ref search) => search.ask(position, step, index),
            Strategy::RandomShooting(selection) | Strategy::Cem { selection, .. }
                if selection.reevaluate_best && index == 0 =>
            {
                position.parameters.clone()
            }
            Strategy::RandomShooting(CandidateSelection { lower_bound, upper_bound, .. }) => {
                let mut rng = stream(self.seed, "shot", &[step as u64, index as u64]);
                position.parameters.iter().map(|_| rng.random_range(lower_bound..=upper_bound)).collect()
            }
            Strategy::Cem { selection: CandidateSelection { lower_bound, upper_bound, .. }, .. } => {
                let draws = position.mean.iter().zip(&position.spread).zip(self.gaussian_noise(step, index));
                draws.map(|((mean, std), noise)| (mean + std * noise).clamp(lower_bound, upper_bound)).collect()
            }
            Strategy::Es { sigma, .. } => {
                let signed_sigma = if index.is_multiple_of(2) { sigma } else { -sigma };
                let draws = position.parameters.iter().zip(self.gaussian_noise(step, index / 2));
                draws.map(|(parameter, noise)| parameter + signed_sigma * noise).collect()
            }
        }
    }

    /// Updates `position`, given the fitness of every candidate of `step`.
    pub fn tell(&self, position: &mut Position, step: usize, fitness: &[Fitness]) {
        let ranking = ranking(fitness);
        match self.strategy {
            Strategy::Custom(ref search) => {
                let scores: Vec<f64> = fitness.iter().map(|fitness| fitness.score).collect();
                search.tell(position, step, &scores);
            }
            Strategy::RandomShooting(selection) => {
                let winner = self.ask(position, step, ranking[0]);
                for (old, new) in position.parameters.iter_mut().zip(winner) {
                    selection.update(old, new);
                }
            }
            Strategy::Cem { selection, num_elites, min_std } => {
                let elites = ranking[..num_elites].iter().map(|&index| self.ask(position, step, index)).collect();
                refit_to_elites(position, elites, selection, min_std);
            }
            Strategy::Es { sigma, learning_rate } => {
                let grad = self.estimate_gradient(position.parameters.len(), step, fitness, sigma);
                let update =
                    AdamWStep { step, learning_rate, beta1: 0.9, beta2: 0.999, weight_decay: 0.0, grad_scale: 1.0 };
                let tensors = AdamWTensors {
                    param: &mut position.parameters[..],
                    exp_avg: &mut position.mean[..],
                    exp_avg_sq: &mut position.spread[..],
                };
                adamw_step_on_host(tensors, &grad, &update);
            }
        }
    }

    /// Returns ES's estimate of the gradient of the negative fitness.
    fn estimate_gradient(&self, len: usize, step: usize, fitness: &[Fitness], sigma: f32) -> Vec<f32> {
        let ranks = centred_ranks(fitness);
        let (pairs, _) = ranks.as_chunks();
        let mut grad = vec![0.0; len];
        for (pair, [plus, minus]) in pairs.iter().enumerate() {
            let weight = (minus - plus) / (self.population as f32 * sigma);
            for (sum, noise) in grad.iter_mut().zip(self.gaussian_noise(step, pair)) {
                *sum += weight * noise;
            }
        }
        grad
    }
}

/// Returns the candidates' indices, best first. Equal candidates keep their order.
pub fn ranking(fitness: &[Fitness]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..fitness.len()).collect();
    order.sort_by(|&a, &b| fitness[b].partial_cmp(&fitness[a]).unwrap_or(Ordering::Equal));
    order
}

/// Returns ranks from -0.5 for the worst to 0.5 for the best. Equal candidates share a rank, so that they pull in no
/// direction.
pub(super) fn centred_ranks(fitness: &[Fitness]) -> Vec<f32> {
    let mut ranks = Vec::with_capacity(fitness.len());
    for candidate in fitness {
        let num_worse = fitness.iter().filter(|&other| other < candidate).count() as f32;
        let num_better = fitness.iter().filter(|&other| other > candidate).count() as f32;
        ranks.push((num_worse - num_better) / (2 * (fitness.len() - 1)) as f32);
    }
    ranks
}

/// Applies CEM's update, given its elites, best first.
pub(super) fn refit_to_elites(
    position: &mut Position,
    mut elites: Vec<Vec<f32>>,
    selection: CandidateSelection,
    min_std: f32,
) {
    let num_elites = elites.len() as f64;
    for (index, (mean, std)) in position.mean.iter_mut().zip(&mut position.spread).enumerate() {
        let values = || elites.iter().map(|elite| f64::from(elite[index]));
        let elite_mean = values().sum::<f64>() / num_elites;
        let elite_variance = values().map(|value| (value - elite_mean).powi(2)).sum::<f64>() / (num_elites - 1.0);
        selection.update(mean, elite_mean as f32);
        selection.update(std, elite_variance.sqrt() as f32);
        *std = std.max(min_std);
    }
    position.parameters = elites.swap_remove(0);
}
