//! The train, validation and test splits, and the guard against contamination between them.
//!
//! No row that evaluates a model may repeat a row that the model was trained on, or one that picked its step.

pub mod dedup;
mod holdout;
mod repeated;
mod sampling;
mod seen;

pub use holdout::Splits;
pub use repeated::RepeatedRows;
pub use seen::SeenRows;

pub use crate::data::Split;
