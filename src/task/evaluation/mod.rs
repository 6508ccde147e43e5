//! Evaluates a model on one split, and compares two models with a paired confidence interval.

mod confidence;
mod evaluator;
mod exposure;
mod matching;
mod preferences;
mod results;
mod score;

pub use confidence::{Difference, Exposure};
pub use evaluator::{RunEvaluators, SplitEvaluator};
pub use results::{EvalResults, PairedValue};
pub use score::Score;
