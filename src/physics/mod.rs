//! Column physics that stays stable when it is run forward in time, after Brenowitz and Bretherton (2018).
//!
//! A network learns the tendencies of static energy and water in an atmospheric column through free rollouts.
//!
//! ```no_run
//! use temper::Start;
//! use temper::physics::{self, Config, Model};
//!
//! let config = Config::load("configs/physics.toml", &["train.steps=200"])?;
//! physics::train(&config, "runs/physics", Start::New, &())?;
//! let model = Model::load("runs/physics")?;
//! println!("{} levels, steps of {} s", model.pressure().len(), model.time_step());
//! # Ok::<(), temper::Error>(())
//! ```
//!
//! To train a Burn module of your own in place of the built-in MLP, see [`CustomNetwork`] and [`Trainer`].

mod column;
pub(crate) mod config;
mod constants;
pub(crate) mod data;
pub(crate) mod eval;
pub(crate) mod evaluate;
mod factory;
pub(crate) mod host;
mod linear;
mod loss;
mod memory;
mod model;
mod network;
pub(crate) mod spec;
mod statistics;
#[cfg(test)]
pub(crate) mod tests;
mod trainer;
pub(crate) mod training;
pub(crate) mod units;
pub(crate) mod variables;

pub use config::Config;
pub use model::{Columns, Model, Tendencies};
pub use network::{ColumnNetwork, CustomNetwork, NetworkConfig};
pub use trainer::{Trainer, train};
