//! A pretrained model: its files, and its decoder joined with its tokenizer.

mod files;
mod model;
mod teacher;

pub use files::{ModelFiles, VALUE_HEADS_UNUSED};
pub use model::Pretrained;
pub use teacher::{Teacher, TokenPlace};
