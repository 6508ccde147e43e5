//! An estimate of the host's memory that work will take, so that work which cannot fit is refused before it starts.
//!
//! Sizes are bytes in f64, which no config can overflow.

mod budget;
mod estimate;

pub use estimate::{MemoryEstimate, SavedActivations};
