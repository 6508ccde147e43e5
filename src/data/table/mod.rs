//! Reads the rows of a user's file: JSON, JSONL, CSV, TSV, Parquet or plain text, which may be compressed.
//!
//! Each row remembers its location in the file, for error messages.

mod csv_header;
mod csv_quotes;
mod delimited;
mod json;
mod location;
mod memory;
mod parquet;
mod plain_text;
mod read;
mod row;
#[cfg(test)]
mod tests;

pub use read::Table;
pub use row::Row;
