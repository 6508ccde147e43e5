//! The library's entries. The command line calls these, and adds only parsing and printing.

pub(crate) mod adapter_set;
mod classifier;
mod convert;
mod dispatch;
mod distributed;
pub(crate) mod doctor;
pub(crate) mod encoder;
mod evaluation;
pub(crate) mod evaluator;
mod export;
mod generation;
mod mix;
mod model;
mod new_adapter;
mod options;
pub(crate) mod overrides;
pub(crate) mod prompt;
mod routing;
mod scoring;
pub(crate) mod sweep;
mod trainer;

pub use adapter_set::AdapterSet;
pub use classifier::{ClassifierOptions, ClassifierRun, train_classifier};
pub use convert::{ConvertOptions, import, transfer};
pub use dispatch::DispatchedReply;
pub use distributed::{World, run_distributed};
pub use evaluation::{Evaluation, evaluate};
pub use export::{ExportFormat, ExportOptions, ExportSummary, export};
pub use mix::{MixOptions, PromptSource, WeightedAdapter, mix};
pub use model::Model;
pub use options::GenerateOptions;
pub use prompt::Prompt;
pub use routing::{RoutingScores, SelectedExperts, score_experts};
pub use scoring::Scored;
pub use trainer::{Trainer, train, train_on};
