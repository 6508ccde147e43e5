//! Optimisers: AdamW with its schedules for gradients, and the searches that need none. They know no model.

mod adamw;
mod evolution;
mod named_tensors;
mod schedule;
mod search;
mod state;
#[cfg(test)]
mod tests;

pub use adamw::{AdamW, AdamWConfig, ParameterInfo, UpdateCount, UpdateRule};
pub use evolution::{CandidateSelection, EvolutionStrategy, Fitness, Strategy, ranking};
pub use named_tensors::NamedTensors;
pub use schedule::{LrScheduler, Schedule};
pub use search::{Position, Search};
pub use state::{OptimizerState, StateVector};
