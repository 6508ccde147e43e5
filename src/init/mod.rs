//! Generating a commented config that fits a user's file of data, for `temper init`.

mod generate;
mod guess;
mod profile;
mod recipe;
mod toml_writer;

pub use generate::{ConfigKind, check_against_data, generate_config};
pub use guess::Columns;
