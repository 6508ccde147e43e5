//! Hands a source's rows over one at a time, and keeps none.
//!
//! A large Parquet file is read a row group at a time, and large CSV, TSV or JSONL in UTF-8 a block at a time. Any other
//! file is held whole while its rows are read.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use indexmap::IndexSet;

use super::bad_rows::BadRows;
use super::builder::{ReadOptions, TableBuilder};
use super::read::read_whole_file;
use super::row::Row;
use super::source::{Source, SourceFile, extension};
use super::text_blocks::{BLOCK_BYTES, TextBlocks};
use super::{delimited, json, parquet};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;

/// Calls `visit` with each row of `source`, and returns the names of all columns. The rows that cannot be parsed are
/// added to `bad_rows`.
pub fn stream_rows(
    source: &Source,
    options: ReadOptions,
    bad_rows: &mut BadRows,
    monitor: &dyn Monitor,
    visit: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<IndexSet<String>> {
    let mut builder = TableBuilder::new(options, bad_rows, monitor)?.streaming_to(visit);
    for SourceFile { path, part } in source.files(options.split, monitor)? {
        let metadata = path.metadata().map_err(|cause| Error::reading(&path, &cause))?;
        if !metadata.is_file() {
            let problem = "it is a pipe or a device, and the rows must be read twice";
            return Err(Error::input(path.display(), problem, "save them to a file"));
        }
        if part.is_some() || metadata.len() <= BLOCK_BYTES || !read_in_parts(&path, metadata.len(), &mut builder)? {
            read_whole_file(&path, part, &mut builder)?;
        }
    }
    Ok(builder.finish().columns)
}

/// Reads a file in parts. Returns `false`, with nothing read, if its format or its encoding does not allow that.
fn read_in_parts(path: &Path, num_bytes: u64, builder: &mut TableBuilder) -> Result<bool> {
    let file = File::open(path).map_err(|cause| Error::reading(path, &cause))?;
    let extension = extension(path);
    let is_gzip = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    if extension == "parquet" && !is_gzip {
        builder.start_file(path, None, num_bytes as usize);
        let read = catch_panic(|| parquet::read_from(file, builder));
        return read.unwrap_or_else(|| Err(builder.unreadable_error("Parquet", "it is damaged"))).map(|()| true);
    }
    if !["csv", "tsv", "jsonl", "ndjson"].contains(&extension.as_str()) {
        return Ok(false);
    }
    let open = || -> std::io::Result<Box<dyn BufRead>> {
        let file = File::open(path)?;
        Ok(if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(BufReader::new(file)) })
    };
    let open = || open().map_err(|cause| Error::reading(path, &cause));
    if !is_plain_utf8(path, open()?) {
        return Ok(false);
    }
    let mut blocks = TextBlocks::new(path, open()?)?;
    let first_line = blocks.text().trim_start().lines().next().unwrap_or_default().trim();
    let has_object_per_line = first_line.starts_with('{') && first_line.ends_with('}');
    if !extension.ends_with("sv") && !has_object_per_line {
        return Ok(false);
    }
    builder.start_file(path, None, num_bytes as usize);
    match extension.as_str() {
        "csv" => delimited::read_blocks(&mut blocks, b',', builder)?,
        "tsv" => delimited::read_blocks(&mut blocks, b'\t', builder)?,
        _ => json::read_blocks(&mut blocks, builder)?,
    }
    Ok(true)
}

/// Returns whether a whole file is UTF-8 whose lines end in LF or CRLF.
fn is_plain_utf8(path: &Path, reader: impl BufRead) -> bool {
    let Ok(mut blocks) = TextBlocks::new(path, reader) else { return false };
    if blocks.text().contains('\0') || blocks.text().matches('\r').count() > 2 * blocks.text().matches('\n').count() {
        return false;
    }
    while !blocks.is_last() {
        if blocks.advance(blocks.text().len()).is_err() {
            return false;
        }
    }
    true
}
