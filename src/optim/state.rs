//! An optimiser's state as a checkpoint holds it.

use std::borrow::Cow;

/// One of the flat vectors that make up an optimiser's state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateVector {
    Parameters,
    /// AdamW's `exp_avg`, or the mean of a search's distribution.
    FirstMoment,
    /// AdamW's `exp_avg_sq`, or the standard deviation of a search's distribution.
    SecondMoment,
}

/// Lets the training loop save and restore any optimiser, one vector at a time.
pub trait OptimizerState {
    fn vector_len(&self, vector: StateVector) -> usize;

    /// Returns this rank's values of a vector on the host.
    fn vector(&self, vector: StateVector) -> Cow<'_, [f32]>;

    /// Replaces a vector by `values`, which have its length.
    fn restore(&mut self, vector: StateVector, values: Vec<f32>);
}
