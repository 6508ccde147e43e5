//! Writes rows to a file as they come, in the format that its extension names.
//!
//! The file appears whole or not at all. In a format of cells, a list or an object becomes its JSON text.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use indexmap::IndexMap;
use rust_xlsxwriter::{Workbook, XlsxError};
use serde_json::{Map, Value};

use super::cell::{ColumnType, cell_text};
use super::write_parquet::ParquetRows;
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;

/// What a sheet of Excel can hold.
const MAX_SHEET_ROWS: u64 = 1_048_575;
const MAX_SHEET_COLUMNS: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OutputFormat {
    JsonLines,
    JsonArray,
    Delimited(u8),
    Workbook,
    Parquet,
}

impl OutputFormat {
    pub fn of(path: &Path) -> Result<Self> {
        Ok(match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "jsonl" | "ndjson" => Self::JsonLines,
            "json" => Self::JsonArray,
            "csv" => Self::Delimited(b','),
            "tsv" => Self::Delimited(b'\t'),
            "xlsx" => Self::Workbook,
            "parquet" => Self::Parquet,
            _ => {
                let help = "end its name in .csv, .tsv, .jsonl, .json, .xlsx or .parquet";
                return Err(Error::input(path.display(), "rows cannot be written in this format", help));
            }
        })
    }
}

pub struct TableWriter {
    file: AtomicFile,
    columns: Vec<String>,
    sink: Sink,
    num_rows: u32,
}

enum Sink {
    JsonLines(BufWriter<File>),
    JsonArray(BufWriter<File>),
    Delimited(Box<csv::Writer<File>>),
    Workbook(Box<Workbook>),
    Parquet(Box<ParquetRows>),
}

impl TableWriter {
    /// Begins a file that will have these columns and this many rows.
    pub fn new(path: &Path, columns: &IndexMap<String, ColumnType>, num_rows: u64) -> Result<Self> {
        let format = OutputFormat::of(path)?;
        if format == OutputFormat::Workbook && (num_rows > MAX_SHEET_ROWS || columns.len() > MAX_SHEET_COLUMNS) {
            return Err(Error::input(
                path.display(),
                "the table is too large for a sheet",
                "write it as .csv or .parquet",
            ));
        }
        let file = AtomicFile::new(path)?;
        let names: Vec<String> = columns.keys().cloned().collect();
        let open = || -> io::Result<Sink> {
            let handle = file.file().try_clone()?;
            Ok(match format {
                OutputFormat::JsonLines => Sink::JsonLines(BufWriter::new(handle)),
                OutputFormat::JsonArray => Sink::JsonArray(BufWriter::new(handle)),
                OutputFormat::Delimited(delimiter) => {
                    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(handle);
                    writer.write_record(names.iter().map(|name| as_inert_text(name).into_owned()))?;
                    Sink::Delimited(Box::new(writer))
                }
                OutputFormat::Workbook => {
                    let mut workbook = Workbook::new();
                    let sheet = workbook.add_worksheet_with_constant_memory().map_err(io::Error::other)?;
                    sheet.write_row(0, 0, &names).map_err(io::Error::other)?;
                    Sink::Workbook(Box::new(workbook))
                }
                OutputFormat::Parquet => Sink::Parquet(Box::new(ParquetRows::new(handle, columns)?)),
            })
        };
        let sink = open().map_err(|cause| Error::writing(path, &cause))?;
        Ok(Self { file, columns: names, sink, num_rows: 0 })
    }

    pub fn write(&mut self, row: &Map<String, Value>) -> Result<()> {
        self.num_rows += 1;
        self.write_to_sink(row).map_err(|cause| match cause.downcast::<XlsxError>() {
            Ok(XlsxError::MaxStringLengthExceeded) => {
                let location = format!("{}, row {}", self.file.path().display(), self.num_rows);
                Error::input(location, "a text is too long for a cell of Excel", "write the rows as .csv or .jsonl")
            }
            Ok(other) => Error::writing(self.file.path(), &io::Error::other(other)),
            Err(cause) => Error::writing(self.file.path(), &cause),
        })
    }

    fn write_to_sink(&mut self, row: &Map<String, Value>) -> io::Result<()> {
        let cells = self.columns.iter().map(|column| row.get(column).unwrap_or(&Value::Null));
        match &mut self.sink {
            Sink::JsonLines(writer) => {
                serde_json::to_writer(&mut *writer, row)?;
                writer.write_all(b"\n")
            }
            Sink::JsonArray(writer) => {
                writer.write_all(if self.num_rows == 1 { b"[\n" } else { b",\n" })?;
                Ok(serde_json::to_writer(writer, row)?)
            }
            Sink::Delimited(writer) => {
                Ok(writer.write_record(cells.map(|cell| as_inert_text(&cell_text(cell)).into_owned()))?)
            }
            Sink::Workbook(workbook) => write_sheet_row(workbook, self.num_rows, cells).map_err(io::Error::other),
            Sink::Parquet(writer) => writer.push(cells),
        }
    }

    pub fn finish(self) -> Result<()> {
        let finished = match self.sink {
            Sink::JsonLines(mut writer) => writer.flush(),
            Sink::JsonArray(mut writer) => {
                let end: &[u8] = if self.num_rows == 0 { b"[]\n" } else { b"\n]\n" };
                writer.write_all(end).and_then(|()| writer.flush())
            }
            Sink::Delimited(mut writer) => writer.flush(),
            Sink::Workbook(mut workbook) => workbook.save_to_writer(self.file.file()).map_err(io::Error::other),
            Sink::Parquet(writer) => writer.finish(),
        };
        finished.map_err(|cause| Error::writing(self.file.path(), &cause))?;
        self.file.commit()
    }
}

/// Every text goes into a cell of the type string, which is never evaluated.
fn write_sheet_row<'a>(
    workbook: &mut Workbook,
    row: u32,
    cells: impl Iterator<Item = &'a Value>,
) -> std::result::Result<(), XlsxError> {
    /// Excel keeps fifteen digits, so a longer identifier stays text.
    const MAX_EXACT: f64 = 1e15;
    let sheet = workbook.worksheet_from_index(0)?;
    for (column, cell) in (0..).zip(cells) {
        match (cell, cell.as_f64()) {
            (Value::Bool(flag), _) => sheet.write_boolean(row, column, *flag)?,
            (_, Some(number)) if number.abs() < MAX_EXACT => sheet.write_number(row, column, number)?,
            _ => sheet.write_string(row, column, cell_text(cell))?,
        };
    }
    Ok(())
}

/// Puts an apostrophe before a text that a spreadsheet would run as a formula. A plain number stays as it is.
fn as_inert_text(text: &str) -> Cow<'_, str> {
    let may_be_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    if may_be_formula && !is_number { format!("'{text}").into() } else { text.into() }
}
