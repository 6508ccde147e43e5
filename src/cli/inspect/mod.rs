//! `temper inspect`. Each description is one JSON object, from which the plain output is made too.

mod command;
mod configs;
mod description;
#[cfg(feature = "physics")]
mod physics;
mod stored;

pub use command::{InspectArgs, run};
pub use configs::show_first_example;
