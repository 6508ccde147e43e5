//! An estimate of the memory that work will take on the host and on a GPU, so that work which cannot fit is refused
//! before it starts.
//!
//! Sizes are bytes in f64, which no config can overflow.

mod activations;
mod budget;
mod estimate;

pub use activations::TrainingPass;
pub use estimate::MemoryEstimate;
