//! Optimisers over a flat vector. They know no model.
//!
//! A search is asked for candidates and told their fitness. A candidate is a function of the seed, the step, its
//! number and the [`Position`], so a search that is told rebuilds what it needs, and one that resumes needs no more.

pub mod adam;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use std::sync::Arc;

use rand::RngExt;
use rand_distr::{Distribution, StandardNormal};

use crate::random::stream;

/// Where an optimiser stands. The vectors are equally long, and all three are kept in a checkpoint.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Position {
    /// The adapter that is validated and saved.
    pub parameters: Vec<f32>,
    /// Adam's running mean of the gradient, or the mean of CEM's distribution. For a [`Search`], free to use and 0 at first.
    pub mean: Vec<f32>,
    /// Adam's running mean of the gradient's square, or the deviation of CEM's distribution. Likewise free.
    pub spread: Vec<f32>,
}

/// A search of your own, for [`Config::with_search`](crate::Config::with_search).
///
/// If it keeps all its state in the [`Position`] and seeds its draws with the step and the index, its runs can be resumed.
pub trait Search: Send + Sync {
    /// Candidate `index` of `step`, which is counted from 1. It must be as long as the parameters.
    fn ask(&self, position: &Position, step: usize, index: usize) -> Vec<f32>;

    /// Moves `position` on, given the fitness of every candidate of `step`. Higher is better.
    fn tell(&self, position: &mut Position, step: usize, fitness: &[f64]);
}

impl Position {
    /// Where a search starts, so that one can be tried on a function of your own.
    pub fn new(parameters: Vec<f32>) -> Self {
        Self { mean: vec![0.0; parameters.len()], spread: vec![0.0; parameters.len()], parameters }
    }
}

/// Higher is better. Compared field by field, and `None` loses to any number.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Fitness {
    pub score: f64,
    pub tie_break: Option<f64>,
}

#[derive(Clone)]
pub struct Searcher {
    pub strategy: Strategy,
    pub population: usize,
    pub seed: u64,
}

#[derive(Clone)]
pub enum Strategy {
    Custom(Arc<dyn Search>),
    /// Uniform candidates. The parameters move to the winner.
    RandomShooting(Selection),
    /// Gaussian candidates, refitted to the best `elites`, of whom there are at least two. The parameters are the winner.
    Cem {
        selection: Selection,
        elites: usize,
        min_deviation: f32,
    },
    /// Mirrored pairs around the parameters, whose ranks estimate a gradient for Adam. The population is even.
    Es {
        sigma: f32,
        rate: f64,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Selection {
    pub bounds: [f32; 2],
    /// The share of the old value in an update.
    pub moving_average: f32,
    /// Makes the parameters candidate 0, which wins ties.
    pub reevaluate_best: bool,
}

impl Selection {
    fn blend(&self, old: &mut f32, new: f32) {
        *old = (1.0 - self.moving_average) * new + self.moving_average * *old;
    }
}

impl Searcher {
    pub fn start(&self, parameters: Vec<f32>) -> Position {
        let mut position = Position::new(parameters);
        if let Strategy::Cem { selection: Selection { bounds: [low, high], .. }, .. } = self.strategy {
            position.mean.clone_from(&position.parameters);
            position.spread.fill((high - low) / 2.0);
        }
        position
    }

    fn noise(&self, step: usize, index: usize) -> impl Iterator<Item = f32> + use<> {
        StandardNormal.sample_iter(stream(self.seed, "noise", &[step as u64, index as u64]))
    }

    /// Candidate `index` of `step`, which is counted from 1.
    pub fn ask(&self, position: &Position, step: usize, index: usize) -> Vec<f32> {
        let Position { parameters, mean, spread } = position;
        match self.strategy {
            Strategy::Custom(ref search) => search.ask(position, step, index),
            Strategy::RandomShooting(selection) | Strategy::Cem { selection, .. }
                if selection.reevaluate_best && index == 0 =>
            {
                parameters.clone()
            }
            Strategy::RandomShooting(Selection { bounds: [low, high], .. }) => {
                let mut stream = stream(self.seed, "shot", &[step as u64, index as u64]);
                parameters.iter().map(|_| stream.random_range(low..=high)).collect()
            }
            Strategy::Cem { selection: Selection { bounds: [low, high], .. }, .. } => {
                let draws = mean.iter().zip(spread).zip(self.noise(step, index));
                draws.map(|((mean, deviation), noise)| (mean + deviation * noise).clamp(low, high)).collect()
            }
            Strategy::Es { sigma, .. } => {
                let reach = if index.is_multiple_of(2) { sigma } else { -sigma };
                parameters
                    .iter()
                    .zip(self.noise(step, index / 2))
                    .map(|(centre, noise)| centre + reach * noise)
                    .collect()
            }
        }
    }

    /// Moves `position` on, given the fitness of every candidate of `step`.
    pub fn tell(&self, position: &mut Position, step: usize, fitness: &[Fitness]) {
        let ranking = ranking(fitness);
        match self.strategy {
            Strategy::Custom(ref search) => {
                search.tell(position, step, &Vec::from_iter(fitness.iter().map(|fitness| fitness.score)))
            }
            Strategy::RandomShooting(selection) => {
                let winner = self.ask(position, step, ranking[0]);
                position.parameters.iter_mut().zip(winner).for_each(|(old, new)| selection.blend(old, new));
            }
            Strategy::Cem { selection, elites, min_deviation } => {
                let elites = ranking[..elites].iter().map(|&index| self.ask(position, step, index)).collect();
                refit(position, elites, selection, min_deviation);
            }
            Strategy::Es { sigma, rate } => {
                let mut gradient = vec![0.0; position.parameters.len()];
                for (pair, [plus, minus]) in centred_ranks(fitness).as_chunks().0.iter().enumerate() {
                    let descent = (minus - plus) / (self.population as f32 * sigma);
                    gradient.iter_mut().zip(self.noise(step, pair)).for_each(|(sum, noise)| *sum += descent * noise);
                }
                adam::Adam::new(rate).update(position, 0, &gradient, step);
            }
        }
    }
}

/// The candidates' numbers, best first. Equals keep their order.
pub fn ranking(fitness: &[Fitness]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..fitness.len()).collect();
    order.sort_by(|&a, &b| fitness[b].partial_cmp(&fitness[a]).unwrap_or(Ordering::Equal));
    order
}

/// From -0.5 for the worst to 0.5 for the best. Equals share a rank, so that they pull in no direction.
fn centred_ranks(fitness: &[Fitness]) -> Vec<f32> {
    let lead = |own: &Fitness| fitness.iter().map(|other| i32::from(own > other) - i32::from(own < other)).sum::<i32>();
    fitness.iter().map(|own| lead(own) as f32 / (2 * (fitness.len() - 1)) as f32).collect()
}

/// CEM's update from its elites, best first.
fn refit(position: &mut Position, mut elites: Vec<Vec<f32>>, selection: Selection, min_deviation: f32) {
    let count = elites.len() as f64;
    for (index, (mean, deviation)) in position.mean.iter_mut().zip(&mut position.spread).enumerate() {
        let values = || elites.iter().map(|elite| f64::from(elite[index]));
        let centre = values().sum::<f64>() / count;
        let variance = values().map(|value| (value - centre).powi(2)).sum::<f64>() / (count - 1.0);
        selection.blend(mean, centre as f32);
        selection.blend(deviation, variance.sqrt() as f32);
        *deviation = deviation.max(min_deviation);
    }
    position.parameters = elites.swap_remove(0);
}
