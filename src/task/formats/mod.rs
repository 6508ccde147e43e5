//! The data formats: how the rows of a task's files become examples.
//!
//! `qa` reads rows with an input and a target, `chat` reads conversations and plain text, and `rewards` reads the rated
//! logs that ILQL learns from. `read` picks among them.

mod answer_key;
mod chat;
pub mod code;
mod common;
mod conversation;
pub mod json_targets;
pub mod label_lists;
pub mod labels;
mod marked_rows;
pub mod multiple_choice;
pub mod pairs;
pub mod qa;
mod read;
mod rewards;
mod user_prompt;

pub use chat::PROMPT_COLUMNS;
pub use conversation::{CONTEXT_COLUMNS, SYSTEM_COLUMNS};
pub use marked_rows::mark_columns;
pub use read::{TaskRows, read_splits};
pub use user_prompt::{PASSAGE_COLUMNS, UserPrompt};
