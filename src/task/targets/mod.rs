//! A split's reference answers as tokenised samples with loss masks, for supervised training and teacher forcing.

mod encoder;
mod samples;
mod truncation;
mod warnings;

pub use samples::{SampleChecker, evaluation_samples, max_sample_length, training_samples};
