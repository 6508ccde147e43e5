//! Column physics as a task of the shared training loop.

mod gradients;
mod identity;
pub mod micro_batches;
mod ranking;
mod run_defaults;
mod setup;
mod stablenn_phys;
mod task;

#[cfg(test)]
pub use gradients::GradientSum;
pub use setup::{train, train_network};
