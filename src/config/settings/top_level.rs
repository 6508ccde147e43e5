//! The keys at the top of a config, and its sections.

use serde::{Deserialize, Serialize};

use super::{AdapterSettings, MethodSettings, ModelSettings, TaskSettings, TrainSettings};

/// The version of the config format that this build reads and writes.
pub const FORMAT_VERSION: u64 = 1;

/// All keys of a config.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The version of the format, which a run writes to its own config.
    pub format_version: Option<u64>,
    /// The seed of every random draw. The splits do not depend on it.
    pub seed: u64,
    /// The keys of `[model]`.
    pub model: ModelSettings,
    /// The keys of `[task]`.
    pub task: TaskSettings,
    /// The keys of `[adapter]`.
    pub adapter: AdapterSettings,
    /// The keys of `[method]`.
    pub method: MethodSettings,
    /// The keys of `[train]`.
    pub train: TrainSettings,
}
