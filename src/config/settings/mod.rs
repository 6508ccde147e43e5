//! The keys of a config and their defaults. `docs/configuration.md` explains each, and `scope.rs` fits some to others.

mod adapter;
mod method;
mod model;
mod task;
mod train;

pub use adapter::*;
pub use method::*;
pub use model::*;
pub use task::*;
pub use train::*;

use serde::{Deserialize, Serialize};

pub const FORMAT_VERSION: u64 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub format_version: Option<u64>,
    pub seed: u64,
    pub model: ModelSettings,
    pub task: TaskSettings,
    pub adapter: AdapterSettings,
    pub method: MethodSettings,
    pub train: TrainSettings,
}
