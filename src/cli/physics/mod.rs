//! `temper physics` and its subcommands.

mod arguments;
mod commands;
mod text;

pub use arguments::Physics;
pub use commands::{load, physics};
