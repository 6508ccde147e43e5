//! Linear classifiers on the host: the n-gram baseline, and the probe that a classification head starts from.
//!
//! `ngrams` turns a text into TF-IDF features, `svm` fits the weights, `cross_validation` scores each row by a model
//! that has not seen it, and `calibration` turns scores into probabilities.

mod calibration;
mod cross_validation;
mod label_mode;
mod model;
mod ngrams;
mod svm;
#[cfg(test)]
mod tests;

pub use calibration::{Calibration, expected_calibration_error};
pub use cross_validation::{CrossValidated, fit_cross_validated};
pub use label_mode::{LabelMode, sigmoid};
pub use model::{Features, LinearModel, ModelShape};
pub use ngrams::{NgramVocabulary, inverse_document_frequency};
pub use svm::LabelledFeatures;
