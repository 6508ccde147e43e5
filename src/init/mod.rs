//! Generating a commented config that fits a user's data, for `temper init`.
//!
//! | To find | Look in |
//! |---|---|
//! | what the values of a column are | `profile` |
//! | whether one column predicts another, or gives it away | `evidence` |
//! | the choice of the task and its columns, or the question to ask | `guess`, with `known_layouts` and `target` |
//! | the validation and test rows beside the training rows | `split_sources` |
//! | the prompt, the adapter, the method and the steps | `recipe` |
//! | what a teacher changes in them | `distillation` |
//! | the estimate of a run's time | `duration` |

mod distillation;
mod duration;
mod evidence;
mod generate;
mod guess;
mod inputs;
mod known_layouts;
mod measure;
mod options;
#[cfg(feature = "physics")]
mod physics_config;
mod profile;
mod recipe;
mod setup;
mod split_sources;
mod target;
#[cfg(test)]
mod tests;
mod toml_writer;

pub use duration::{estimate_seconds, sample_of};
pub use generate::generate_config;
#[cfg(test)]
pub use options::Reading;
pub use options::{InitOptions, Outcome, Question, Teacher};
#[cfg(feature = "physics")]
pub use physics_config::{is_physics_data, physics_config};
pub use setup::ColumnUse;
