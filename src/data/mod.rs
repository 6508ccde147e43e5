//! Reads users' data files, and turns text and conversations into token ids.
//!
//! A [`Table`] holds a file's rows, and [`read_messages`] parses the messages of a [`Conversation`] from a row. The
//! [`Tokenizer`] renders that with the model's chat template and encodes it as a [`Sample`]: token ids with a loss
//! mask. [`packing`] joins samples into rows of about equal length.

mod chat_template;
mod conversation;
mod messages;
pub mod packing;
mod python_json;
mod sample;
mod table;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use conversation::{Conversation, Message};
pub use messages::{MESSAGE_COLUMNS, read_messages, read_tools};
pub use sample::Sample;
pub use table::{Row, Table};
pub use tokenizer::{TemplateIssues, Tokenizer, TokenizerModelInfo, template_in_config};
