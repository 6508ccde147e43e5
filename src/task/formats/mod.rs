//! The data formats: how the rows of a task's files become examples.
//!
//! `qa` reads rows with an input and a target, `chat` reads conversations and plain text, and `rewards` reads the rated
//! logs that ILQL learns from. `read` picks among them.

mod answer_key;
mod chat;
pub mod code;
mod common;
mod conversation;
pub mod labels;
pub mod multiple_choice;
pub mod qa;
mod read;
mod rewards;

pub use read::read_splits;
