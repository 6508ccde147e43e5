//! Temper specialises a pretrained language model on the machine you already have.
//!
//! ```no_run
//! use temper::{Adapter, Config, GenerateOptions, Model, Precision, Prompt, Start};
//!
//! let config = Config::load("configs/quickstart.toml", &["train.steps=20"])?;
//! let summary = temper::train(&config, "runs/support", Start::New, &())?;
//! println!("{:.3} to {:.3}", summary.base.score, summary.tuned.score);
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", Precision::Auto, &())?;
//! let expert = Adapter::load("runs/support")?;
//! // The expert gets the system turn and the labels that it was trained with.
//! let prompt = Prompt::user("Where is my parcel?");
//! let replies = model.generate(&[prompt], Some(&expert), &GenerateOptions::default(), &())?;
//! println!("{}", replies[0].text);
//! # Ok::<(), temper::Error>(())
//! ```
//!
//! Work runs on the current `rayon` pool, and on the backend that the crate's features select. The last argument of
//! each call is a [`Monitor`], which hears of progress and can stop the work; `&()` is the silent one.

mod adapter;
mod api;
mod available;
mod backend;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod data;
mod distributed;
mod doctor;
mod error;
mod export;
mod files;
mod generate;
mod init;
mod limits;
mod memory;
mod model;
mod monitor;
mod panics;
pub mod physics;
mod plot;
mod pretrained;
mod random;
mod report;
mod reward;
mod routing;
mod search;
mod serve;
mod task;
#[cfg(test)]
mod tests;
mod text;
mod train;

pub use adapter::Adapter;
pub use api::{Evaluation, GenerateOptions, Model, Prompt, Scored, backends, evaluate, train, train_on};
pub use config::{Config, Precision};
pub use data::Message;
pub use error::{Error, ErrorKind, Result};
pub use generate::{FinishReason, Reply};
pub use monitor::{Monitor, Stage};
pub use reward::{Attempt, Reward, RewardError};
pub use search::{Position, Search};
pub use task::{Difference, RepeatedRows, Score, Split};
pub use train::{Diagnostics, ReplyCounts, Start, Summary};
