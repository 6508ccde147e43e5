//! Reads the rows of a user's files: JSON, JSONL, CSV, TSV, workbooks, Parquet, Arrow or plain text.
//!
//! | To find | Look in |
//! |---|---|
//! | which files a folder, a glob or a shard's name stands for | `source` |
//! | how a file's format is told | `read` |
//! | titles, headers and totals, in CSV files and workbooks alike | `grid`, `header` |
//! | the limits on size and memory | `builder` |
//! | reading a file of any size, and writing one | `stream`, `write` |
//! | how bad rows are reported together | `bad_rows` |
//!
//! Each row remembers its location in its file, for error messages.

mod arrow;
mod bad_rows;
mod builder;
mod cell;
mod class_labels;
mod delimited;
mod grid;
mod header;
mod json;
mod json_document;
mod location;
mod parquet;
mod plain_text;
mod read;
mod row;
mod rows;
mod source;
mod stream;
#[cfg(test)]
mod tests;
mod text_blocks;
mod workbook;
mod workbook_size;
mod write;
mod write_parquet;

pub use bad_rows::BadRows;
pub use builder::ReadOptions;
pub use cell::ColumnType;
pub use header::Header;
pub use location::RowLocation;
pub use read::read_rows;
pub use row::{PackedRow, Row};
pub use rows::Table;
pub use source::{Source, shard_set_of, splits_in_folder};
pub use stream::stream_rows;
pub use write::{OutputFormat, TableWriter};
