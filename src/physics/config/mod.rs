//! The config of a physics run. `docs/reference/physics.md` explains each key.

mod load;
mod mapping;
mod settings;
mod validate;
mod yaml;

pub use load::Config;
pub use mapping::{Term, VariableMapping, VariableSum};
pub use settings::{
    DataSettings, EvalSettings, Limiter, LossMode, ModelSettings, Normalization, NpzUnits, Scheme, Settings,
    TrainSettings, synthetic_levels,
};
