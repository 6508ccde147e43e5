//! The config of a physics run. `docs/reference/physics.md` explains each key.

mod load;
mod mapping;
mod records;
mod settings;
mod validate;
mod yaml;

pub use load::Config;
pub use mapping::{MappingKey, Term, VariableMapping};
pub use records::{RecordFile, RecordList, synthetic_levels};
pub use settings::{
    DataSettings, EvalSettings, Init, Limiter, LossMode, ModelSettings, Normalization, NpzUnits, Scheme, Settings,
    TrainSettings,
};
pub use yaml::StableNnPhysKeys;
