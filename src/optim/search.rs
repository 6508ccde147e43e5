//! The ask-and-tell interface of the searches, which see an adapter as one flat vector.

use std::borrow::Cow;

use super::{OptimizerState, StateVector};

/// The state of a search. The three vectors are equally long, and a checkpoint keeps them all.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Position {
    /// The adapter that is validated and saved.
    pub parameters: Vec<f32>,
    /// The mean of CEM's distribution, or the `exp_avg` of ES. A [`Search`] may use it freely; it starts at 0.
    pub mean: Vec<f32>,
    /// The standard deviation of CEM's distribution, or the `exp_avg_sq` of ES. A [`Search`] may use it freely too.
    pub spread: Vec<f32>,
}

impl Position {
    /// Returns the state in which a search starts, so that you can try one on a function of your own.
    pub fn new(parameters: Vec<f32>) -> Self {
        Self { mean: vec![0.0; parameters.len()], spread: vec![0.0; parameters.len()], parameters }
    }
}

impl OptimizerState for Position {
    fn vector_len(&self, vector: StateVector) -> usize {
        self.vector(vector).len()
    }

    fn vector(&self, vector: StateVector) -> Cow<'_, [f32]> {
        Cow::Borrowed(match vector {
            StateVector::Parameters => &self.parameters,
            StateVector::FirstMoment => &self.mean,
            StateVector::SecondMoment => &self.spread,
        })
    }

    fn restore(&mut self, vector: StateVector, values: Vec<f32>) {
        match vector {
            StateVector::Parameters => self.parameters = values,
            StateVector::FirstMoment => self.mean = values,
            StateVector::SecondMoment => self.spread = values,
        }
    }
}

/// A gradient-free search of your own, for [`Config::with_search`](crate::Config::with_search).
///
/// If it keeps all its state in the [`Position`] and seeds its draws with the step and the index, its runs can be
/// resumed.
#[doc(alias = "AskTell")]
pub trait Search: Send + Sync {
    /// Returns candidate `index` of `step`, which is counted from 1. It must be as long as the parameters.
    fn ask(&self, position: &Position, step: usize, index: usize) -> Vec<f32>;

    /// Updates `position`, given the fitness of every candidate of `step`. Higher is better.
    fn tell(&self, position: &mut Position, step: usize, fitness: &[f64]);
}
