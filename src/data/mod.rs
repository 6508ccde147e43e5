//! Reads users' data files, and turns text and conversations into token ids.
//!
//! A [`Table`] holds a file's rows, and [`read_messages`] parses the messages of a [`Conversation`] from a row. The
//! [`Tokenizer`] renders that with the model's chat template and encodes it as a [`Sample`]: token ids with a loss
//! mask. [`packing`] joins samples into rows of about equal length.

mod chat_template;
mod conversation;
mod messages;
pub mod packing;
pub mod python_json;
#[cfg(any(test, feature = "serve"))]
mod reply_parser;
mod row_template;
mod sample;
mod split;
mod table;
#[cfg(test)]
mod tests;
pub mod thinking;
mod tokenizer;
mod tool_calls;

pub use chat_template::{CallSyntax, PLACEHOLDER, ToolCallFormat, template_variables};
pub use conversation::{Conversation, Message, THOUGHT_FIELDS};
pub use messages::{
    MASK_FLAGS, MESSAGE_COLUMNS, TRAIN_FLAGS, conversation_with_tools, holds_turns, parse_flag, read_messages,
};
#[cfg(feature = "serve")]
pub use reply_parser::{ParsedReply, ReplyParser, ToolCall, ToolCallParser};
pub use row_template::{ParsedTemplate, RowTemplate, TemplatePart};
pub use sample::Sample;
pub use split::Split;
pub use table::{
    BadRows, ColumnType, Header, OutputFormat, PackedRow, ReadOptions, Row, RowLocation, Source, Table, TableWriter,
    read_rows, shard_set_of, splits_in_folder, stream_rows,
};
pub use tokenizer::{TemplateIssues, Tokenizer, TokenizerModelInfo, template_in_config};
pub use tool_calls::Tool;
pub use tool_calls::parse_embedded_json;
