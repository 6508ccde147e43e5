//! The training objectives, one to a file, and the public types that any objective is written with.
//!
//! A loss is a scalar Burn tensor. It does no I/O, and knows nothing of micro-batches, gradient checkpointing or ranks.

mod classification;
mod distill;
mod dpo;
mod format_loss;
mod ilql;
mod loss_output;
mod objective;
mod policy;
mod reinforce;
mod sequence;
mod step;
mod supervised;

pub use classification::Classification;
pub use distill::Distill;
pub use dpo::Dpo;
pub use ilql::Ilql;
pub use loss_output::{LossOutput, Metric, Reduction};
pub use objective::{Objective, StepBatch};
pub use policy::{KlReference, Policy, PolicyForward, Target, TokenStatsOptions};
#[cfg(test)]
pub use reinforce::Episode;
pub use reinforce::Reinforce;
pub use sequence::{Sequence, SharedForwardPosition};
pub use step::{LabelledSequence, Rollout, StepContext, StepSource, Trajectory};
pub use supervised::Supervised;
