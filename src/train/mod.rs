//! Training: everything is checked first, and then one loop owns steps, validation, checkpoints and the final test.

mod baseline;
mod changes;
pub mod classifier;
mod course;
pub mod descent;
pub mod folder;
mod footprint;
mod format_loss;
pub mod identity;
pub mod ilql;
mod launch;
mod lesson;
pub mod objective;
pub mod order;
mod overview;
mod plan;
mod population;
mod reinforce;
pub mod run;
pub mod selection;
pub mod state;
mod statistics;
mod summary;
pub mod supervised;
mod tuning;

pub use folder::Start;
pub use launch::train;
use lesson::Lesson;
use run::Step;
pub use summary::{Diagnostics, ReplyCounts, Summary};
