//! A TOML config and its `--set` overrides, read into validated settings. `docs/reference/configuration.md` describes
//! every key.
//!
//! [`Config::load`] is the entry point, and takes these steps:
//!
//! 1. `file` parses the TOML, applies the overrides, and remembers where each key was set, for error messages.
//! 2. `recorded_defaults` unsets the keys of a run's own config that Temper chose, so that they are chosen again.
//! 3. `unused_keys` drops the keys of other adapters and methods, and what is left becomes the flat `settings`.
//! 4. `dependent_defaults` fills in the defaults that depend on other keys, and `paths` makes the paths absolute.
//! 5. `ranges` and `combinations` validate the result.
//!
//! `method` and `adapter` then give each training method and each adapter a settings type of its own.

mod adapter;
mod combinations;
mod dependent_defaults;
mod dotted_key;
mod file;
mod load;
mod method;
mod paths;
mod ranges;
mod recorded_defaults;
mod reward;
mod run_files;
mod settings;
mod unused_keys;

pub use adapter::*;
pub use file::ConfigFile;
pub use load::Config;
#[cfg(feature = "physics")]
pub(crate) use load::is_physics_config;
pub use method::*;
pub use reward::{Attempt, Reward, RewardDetails, RewardError};
pub(crate) use run_files::{RUN_CONFIG, RUN_METRICS, RUN_SUMMARY};
pub use settings::*;
