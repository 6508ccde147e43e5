//! The flat settings that TOML files and checkpoints hold: one struct for each section, and one field for each key.
//!
//! The `Default` impls give the plain defaults. Those that depend on other keys are in `dependent_defaults.rs`. A new
//! key needs a field here, a range in `ranges.rs`, a row in `docs/reference/configuration.md`, and an entry in
//! `unused_keys.rs` if only some adapters or methods use it.

mod adapter;
mod method;
mod model;
mod task;
mod top_level;
mod train;

pub use adapter::{AdapterSettings, ExpertScore};
pub use method::{Baseline, CutReplies, Fitness, MethodKind, MethodSettings, Packing, TooLong};
pub use model::{ModelSettings, PLAIN_TEMPLATE, Precision, WeightInit};
pub use task::{TaskKind, TaskSettings};
pub use top_level::{FORMAT_VERSION, Settings};
pub use train::{Metric, TrainSettings};
