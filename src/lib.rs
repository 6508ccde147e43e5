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
//! To go beyond what a config offers, give a [`Trainer`] your own loss as an [`Objective`], or your own way of adapting
//! each linear layer as a [`LinearAdapter`]. Write both with the re-exported [`burn`], so that your tensors are of the
//! same release as Temper's.
//!
//! Work runs on the current `rayon` pool, and on the backend that the crate's features select. The last argument of
//! each long call is a [`Monitor`], which hears of progress and can stop the work; `&()` is the silent one.

mod adapter;
mod api;
mod backend;
mod bench;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod data;
mod distributed;
mod export;
mod generate;
mod init;
mod linear;
mod memory;
mod method;
mod model;
mod optim;
#[cfg(feature = "physics")]
pub mod physics;
mod pretrained;
mod report;
mod routing;
#[cfg(feature = "serve")]
mod serve;
mod task;
#[cfg(test)]
mod tests;
mod train;
mod util;

/// The release of Burn that Temper is built on, for objectives, adapters and networks of your own.
pub use burn;

pub use adapter::value_heads::ValueHeadOutput;
pub use adapter::{Adapter, AdapterParameter, AdapterWeights, Init, LinearAdapter, TargetModule};
pub use api::{
    AdapterSet, ClassifierOptions, ClassifierRun, ConvertOptions, DispatchedReply, ExportFormat, ExportOptions,
    ExportScore, ExportSummary, MixOptions, PromptSource, RoutingScores, SelectedExperts, WeightedAdapter, export,
    import, mix, score_experts, train_classifier, transfer,
};
pub use api::{Chat, Evaluation, GenerateOptions, Model, Prompt, Scored, Trainer, evaluate, train, train_on};
pub use api::{ComparedRun, Comparison, GridAxis, Sweep, SweepCandidate, SweepOptions, SweepRun, compare, sweep};
pub use api::{OnRow, PredictFileOptions, Prediction, Predictor, PredictorOptions};
pub use api::{World, run_distributed};
pub use backend::lm_head::{KlDirection, TokenStats};
pub use bench::{BenchOptions, BenchResult, BenchShape, Benchmark, GpuUsage, Workload};
pub use config::{Attempt, Config, ExpertScore, Precision, Reward, RewardDetails, RewardError};
pub use data::Message;
pub use export::Quantization;
pub use generate::{FinishReason, Reply};
pub use method::{
    LossOutput, Objective, Policy, Rollout, Sequence, StepBatch, StepContext, Target, TokenStatsOptions, Trajectory,
};
pub use optim::{Position, Search};
#[cfg(feature = "serve")]
pub use serve::{ServeOptions, Server};
pub use task::dispatch::DispatchMode;
pub use task::{Difference, RepeatedRows, Score, Split};
pub use train::{BaselineScore, Diagnostics, ForecastScore, ReplyCounts, RowCounts, Start, Summary, backends};
pub use util::error::{Error, ErrorKind, Result};
pub use util::monitor::{Monitor, Stage};
