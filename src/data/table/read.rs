//! Detects a file's format and reads it as a [`Table`].

use std::path::Path;

use super::memory::{FEWER_ROWS_HELP, MemoryBudget};
use super::row::Row;
use super::{csv_header, delimited, json, parquet, plain_text};
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::monitor::Monitor;
use crate::util::text::{DecodedText, decode, read_decompressed};
use crate::util::{available, limits};

const PARQUET_MAGIC: &[u8] = b"PAR1";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const FORMATS_HELP: &str = "save the rows as .jsonl, .json, .csv, .tsv or .parquet";

/// The rows of a file. There is at least one.
pub struct Table {
    pub rows: Vec<Row>,
}

enum TextFormat {
    /// CSV or TSV. The header may show another delimiter than the default.
    Delimited {
        default_delimiter: u8,
    },
    Json,
    Paragraphs,
}

impl Table {
    /// Reads a file. `expected_columns` are those that the caller may ask for, by which the header of a CSV file is
    /// told from any title above it.
    pub fn read(path: &Path, expected_columns: &[&str], monitor: &dyn Monitor) -> Result<Self> {
        Self::read_for_setting(None, path, expected_columns, monitor)
    }

    /// Reads a file as [`Self::read`] does. If it would not fit in memory, the error names the `setting` that gave
    /// `path`.
    pub fn read_for_setting(
        setting: Option<&str>,
        path: &Path,
        expected_columns: &[&str],
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let budget = MemoryBudget::new(path, setting)?;
        let bytes = read_decompressed(path)?;
        let rows = if bytes.starts_with(PARQUET_MAGIC) || (extension(path) == "parquet" && !bytes.is_empty()) {
            parquet::read_rows(path, bytes, &budget)?
        } else if bytes.starts_with(ZIP_MAGIC) {
            return Err(Error::input(path.display(), "this is a workbook or a ZIP archive", FORMATS_HELP));
        } else {
            read_text_rows(path, bytes, expected_columns, &budget, monitor)?
        };
        if rows.is_empty() {
            return Err(Error::input(path.display(), "the file has no rows", "add rows, or give another file"));
        }
        for row in &rows {
            let help = "cut it into shorter rows; in a table, look for an unclosed quote";
            limits::check(&row.location, "the row", row.text_bytes(), limits::MAX_ROW_BYTES, help)?;
        }
        Ok(Self { rows })
    }

    /// Returns the first of the `candidates` that any row has as a column. If there is none, the error says that the
    /// user can name the column with `setting`.
    pub fn find_column<'a>(&self, candidates: &[&'a str], setting: &str) -> Result<&'a str> {
        for &candidate in candidates {
            if self.rows.iter().any(|row| row.get(candidate).is_some()) {
                return Ok(candidate);
            }
        }
        let first_row = &self.rows[0];
        let columns: Vec<&String> = first_row.fields.keys().collect();
        let problem = format!("there is no column `{}`", candidates.join("` or `"));
        let help = format!("name the column with {setting}: {}", did_you_mean(candidates[0], &columns));
        Err(Error::input(&first_row.location, problem, help))
    }
}

fn read_text_rows(
    path: &Path,
    bytes: Vec<u8>,
    expected_columns: &[&str],
    budget: &MemoryBudget,
    monitor: &dyn Monitor,
) -> Result<Vec<Row>> {
    // Decoding the text and trimming the fields of a CSV file each copy it, before its rows can be counted.
    available::check(path.display(), "reading its text", 3.0 * bytes.len() as f64, FEWER_ROWS_HELP)?;
    let DecodedText { text, warning: encoding_warning } = decode(path, bytes)?;
    if let Some(warning) = encoding_warning {
        monitor.warning(&warning);
    }
    if text.trim_start().is_empty() {
        return Ok(Vec::new());
    }
    match detect_text_format(path, &text, expected_columns) {
        Some(TextFormat::Delimited { default_delimiter }) => {
            delimited::read_rows(path, &text, default_delimiter, expected_columns, budget, monitor)
        }
        Some(TextFormat::Json) => json::read_rows(path, &text, budget),
        Some(TextFormat::Paragraphs) => plain_text::read_paragraphs(path, &text, budget),
        None => Err(Error::input(path.display(), "the file's format is not recognised", FORMATS_HELP)),
    }
}

/// Tells the format from the extension of a table format, or else from the text itself.
fn detect_text_format(path: &Path, text: &str, expected_columns: &[&str]) -> Option<TextFormat> {
    match extension(path).as_str() {
        "csv" => Some(TextFormat::Delimited { default_delimiter: b',' }),
        "tsv" => Some(TextFormat::Delimited { default_delimiter: b'\t' }),
        "jsonl" | "ndjson" | "json" => Some(TextFormat::Json),
        _ if json::looks_like_json(text) => Some(TextFormat::Json),
        _ if csv_header::starts_with_header(text, expected_columns) => {
            Some(TextFormat::Delimited { default_delimiter: b'\t' })
        }
        "txt" | "md" => Some(TextFormat::Paragraphs),
        _ => None,
    }
}

/// Returns a file's extension in lower case, ignoring a final `.gz`.
fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default().to_owned()
}
