//! Column physics as a task of the shared training loop.

mod gradients;
mod identity;
mod setup;
mod task;

#[cfg(test)]
pub use gradients::GradientSum;
pub use setup::{train, train_network};
