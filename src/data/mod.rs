//! Users' files, and the way from text to tokens.

mod chat;
mod conversation;
pub mod packing;
mod sample;
mod table;
mod tojson;
mod tokenizer;
mod turns;

pub use chat::ChatTemplate;
pub use conversation::{Conversation, Message};
pub use sample::Sample;
pub use table::{Row, Table};
pub use tokenizer::{Flaws, Tokenizer};
pub use turns::{TURN_COLUMNS, read_tools, read_turns};
