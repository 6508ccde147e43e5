//! A pretrained model: its files, and its decoder joined with its tokenizer.

mod files;
mod model;

pub use files::{ModelFiles, VALUE_HEADS_UNUSED};
pub use model::Pretrained;
