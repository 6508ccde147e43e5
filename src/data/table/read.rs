//! Tells each file's format, and reads a source as a [`Table`].

use std::path::Path;

use super::bad_rows::BadRows;
use super::builder::{FEWER_ROWS_HELP, ReadOptions, TableBuilder};
use super::row::{PackedRow, Row};
use super::rows::Table;
use super::source::{Source, SourceFile, extension};
use super::{arrow, delimited, json, parquet, plain_text, workbook};
use crate::util::available;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;
use crate::util::text::{DecodedText, decode, read_decompressed};

const FORMATS_HELP: &str = "save the rows as .jsonl, .json, .csv, .tsv, .xlsx, .ods or .parquet";

type BinaryReader = fn(Vec<u8>, &mut TableBuilder) -> Result<()>;

/// Reads all the rows at `path`, none of which may be bad. `expected_columns` are those that the caller may ask for.
pub fn read_rows(path: &Path, expected_columns: &[&str], monitor: &dyn Monitor) -> Result<Vec<Row>> {
    let mut bad_rows = BadRows::default();
    let options = ReadOptions { expected_columns, ..ReadOptions::default() };
    let table = Table::read(&Source::One(path.to_owned()), options, &mut bad_rows, monitor)?;
    bad_rows.refuse(None)?;
    Ok(table.rows.iter().map(PackedRow::unpack).collect())
}

impl Table {
    /// Reads the files of `source` in order. The rows that cannot be parsed are added to `bad_rows`.
    pub fn read(source: &Source, options: ReadOptions, bad_rows: &mut BadRows, monitor: &dyn Monitor) -> Result<Self> {
        let num_bad_before = bad_rows.count();
        let mut builder = TableBuilder::new(options, bad_rows, monitor)?;
        for SourceFile { path, part } in source.files(options.split, monitor)? {
            read_whole_file(&path, part, &mut builder)?;
            builder.check_rows_fit()?;
        }
        let table = builder.finish();
        if table.rows.is_empty() {
            if bad_rows.count() > num_bad_before {
                bad_rows.refuse(None)?;
            }
            return Err(Error::input(source, "the file has no rows", "add rows, or give another file"));
        }
        Ok(table)
    }
}

/// Reads a file, or the sheet or list of it that is called `part`.
pub(super) fn read_whole_file(path: &Path, part: Option<String>, builder: &mut TableBuilder) -> Result<()> {
    let bytes = read_decompressed(path)?;
    builder.start_file(path, part, bytes.len());
    read_file(path, bytes, builder)?;
    if let Some(part) = &builder.file.requested_part {
        let problem = format!("it has no sheets or named lists, so `#{part}` means nothing");
        return Err(Error::input(path.display(), problem, "leave that out"));
    }
    Ok(())
}

fn read_file(path: &Path, bytes: Vec<u8>, builder: &mut TableBuilder) -> Result<()> {
    const LFS_POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/";
    if bytes.starts_with(LFS_POINTER_START) {
        let help = "run `git lfs pull` in its repository, or download the file itself";
        return Err(Error::input(path.display(), "this is a Git LFS pointer, and not the data", help));
    }
    let extension = extension(path);
    let has_extension = |names: &[&str]| names.contains(&extension.as_str()) && !bytes.is_empty();
    let (format, read): (&str, BinaryReader) = if bytes.starts_with(parquet::MAGIC) || has_extension(&["parquet"]) {
        ("Parquet", parquet::read_rows)
    } else if arrow::has_magic(&bytes) || has_extension(&["arrow"]) {
        ("Arrow", arrow::read_rows)
    } else if workbook::has_magic(&bytes) {
        ("a workbook", workbook::read_rows)
    } else {
        return read_text_file(path, bytes, &extension, builder);
    };
    // The libraries for these formats panic on some input.
    catch_panic(|| read(bytes, builder)).unwrap_or_else(|| Err(builder.unreadable_error(format, "it is damaged")))
}

fn read_text_file(path: &Path, bytes: Vec<u8>, extension: &str, builder: &mut TableBuilder) -> Result<()> {
    // Decoding may copy the text, and so may the removal of `NaN`.
    available::check(path.display(), "reading its text", 3.0 * bytes.len() as f64, FEWER_ROWS_HELP)?;
    let DecodedText { text, warning: encoding_warning } = decode(path, bytes)?;
    if let Some(warning) = encoding_warning {
        builder.monitor.warning(&warning);
    }
    let start = text.trim_start();
    if start.is_empty() {
        return Ok(());
    }
    let is_prose_file = matches!(extension, "txt" | "md");
    if !is_prose_file && start.get(..14).is_some_and(|start| start.eq_ignore_ascii_case("<!doctype html")) {
        return Err(Error::input(path.display(), "this is a web page, and not the data", "download the raw file"));
    }
    match extension {
        "csv" => delimited::read_rows(&text, b',', builder),
        "tsv" => delimited::read_rows(&text, b'\t', builder),
        "jsonl" | "ndjson" => json::read_rows(&text, json::Layout::Lines, builder),
        "json" => json::read_rows(&text, json::Layout::Any, builder),
        _ if json::looks_like_json(&text) => json::read_rows(&text, json::Layout::Any, builder),
        _ if delimited::looks_like_table(&text, is_prose_file, builder.options) => {
            delimited::read_rows(&text, b'\t', builder)
        }
        _ if is_prose_file => plain_text::read_paragraphs(&text, builder),
        _ => Err(Error::input(path.display(), "the file's format is not recognised", FORMATS_HELP)),
    }
}
