//! Users' files, and the way from text to tokens.

mod chat;
mod chat_tokens;
mod controls;
mod conversation;
mod encoder;
mod locate;
pub mod packing;
mod sample;
mod table;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod tokenizer_files;
mod turns;

pub use chat::ChatTemplate;
pub use chat_tokens::Flaws;
pub use conversation::{Conversation, Message};
pub use sample::Sample;
pub use table::{Row, Table};
pub use tokenizer::{ModelFacts, Tokenizer};
pub use tokenizer_files::template_in_config;
pub use turns::{TURN_COLUMNS, read_tools, read_turns};
