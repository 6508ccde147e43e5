//! The networks that predict a column's tendencies: the built-in MLP, and a user's own Burn module.

mod custom;
mod definition;
mod interface;
pub mod mlp;
mod module_parameters;

pub use custom::CustomNetwork;
pub use definition::{Architecture, InitializedNetwork, NetworkDefinition, ParameterSpec};
pub use interface::{ColumnNetwork, NetworkConfig};
