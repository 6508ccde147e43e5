//! Users' files, and the way from text to tokens.

mod chat;
mod chat_tokens;
mod controls;
mod conversation;
mod encoder;
mod locate;
mod messages;
pub mod packing;
mod sample;
mod table;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod tokenizer_files;

pub use chat::ChatTemplate;
pub use chat_tokens::TemplateIssues;
pub use conversation::{Conversation, Message};
pub use messages::{MESSAGE_COLUMNS, read_messages, read_tools};
pub use sample::Sample;
pub use table::{Row, Table};
pub use tokenizer::{Tokenizer, TokenizerModelInfo};
pub use tokenizer_files::template_in_config;
