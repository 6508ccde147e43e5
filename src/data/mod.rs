//! Users' files, and the way from text to tokens.

mod chat;
mod table;
mod tokenizer;

pub use chat::{ChatTemplate, Message};
pub use table::{Row, Table};
pub use tokenizer::Tokenizer;
