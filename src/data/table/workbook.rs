//! Reads one sheet of an Excel or OpenDocument workbook, with each cell as the text that a CSV file would have.

use std::io::Cursor;

use calamine::{Data, Reader, SheetType, SheetVisible, Sheets, open_workbook_auto_from_rs};
use serde_json::Value;

use super::builder::TableBuilder;
use super::grid::{GridReader, Record};
use super::location::RowLocation;
use super::workbook_size::check_archive;
use crate::util::error::{Error, Result};

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The start of an `.xls` file, and of any workbook that has a password.
const COMPOUND_FILE_MAGIC: &[u8] = &[0xd0, 0xcf, 0x11, 0xe0];
/// The most columns that Excel and LibreOffice allow.
const MAX_COLUMNS: usize = 16_384;

type Workbook<'a> = Sheets<Cursor<&'a [u8]>>;

/// A cell that has a value. Its row and column count from 0.
struct Cell {
    row: usize,
    column: usize,
    data: Data,
}

type Cells<'a> = Box<dyn Iterator<Item = std::result::Result<Cell, calamine::Error>> + 'a>;

pub fn has_magic(bytes: &[u8]) -> bool {
    bytes.starts_with(ZIP_MAGIC) || bytes.starts_with(COMPOUND_FILE_MAGIC)
}

pub fn read_rows(content: Vec<u8>, builder: &mut TableBuilder) -> Result<()> {
    let file = builder.file.location.clone();
    let unreadable = |cause: calamine::Error| {
        let help = "unpack a ZIP archive first; save a workbook again as .xlsx without a password, or as CSV";
        Error::input(&file, format!("it cannot be read as a workbook: {cause}"), help)
    };
    if content.starts_with(ZIP_MAGIC) {
        check_archive(&content, builder)?;
    }
    let mut workbook = open_workbook_auto_from_rs(Cursor::new(&content[..])).map_err(unreadable)?;

    // A hidden sheet is read only if it is asked for.
    let mut names = Vec::new();
    for sheet in workbook.sheets_metadata().to_vec() {
        let is_offered = sheet.visible == SheetVisible::Visible || builder.file.requested_part.is_some();
        if is_offered
            && sheet.typ == SheetType::WorkSheet
            && has_rows(&mut workbook, &sheet.name).map_err(unreadable)?
        {
            names.push(sheet.name);
        }
    }
    if names.is_empty() {
        return Ok(());
    }
    let name = &names[builder.choose_part(&names, &[])?];
    let sheet = RowLocation::new(format!("{file}#{name}"));

    let mut grid = GridReader::new(None, builder);
    let mut current_row = 0;
    let mut cells: Vec<Value> = Vec::new();
    let record = |row: usize, cells| Record { location: sheet.with_row(row), cells, quote_problem: None };
    for cell in cells_of(&mut workbook, name).map_err(unreadable)? {
        let Cell { row, column, data } = cell.map_err(unreadable)?;
        if row != current_row {
            grid.push(record(current_row, std::mem::take(&mut cells)))?;
            current_row = row;
        }
        if column >= MAX_COLUMNS {
            return Err(unreadable("a cell lies beyond the last column".into()));
        }
        cells.resize(cells.len().max(column + 1), "".into());
        cells[column] = to_text(data);
    }
    grid.push(record(current_row, cells))?;
    grid.finish()
}

/// Returns whether a sheet has values in more than one row.
fn has_rows(workbook: &mut Workbook, sheet: &str) -> std::result::Result<bool, calamine::Error> {
    let mut first_row = None;
    for cell in cells_of(workbook, sheet)? {
        let row = cell?.row;
        if *first_row.get_or_insert(row) != row {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns the cells of a sheet that have a value, row by row.
fn cells_of<'a>(workbook: &'a mut Workbook, sheet: &str) -> std::result::Result<Cells<'a>, calamine::Error> {
    let cells: Cells = if let Sheets::Xlsx(xlsx) = workbook {
        // A range would have every empty cell up to the farthest value, so these are streamed.
        let mut reader = xlsx.worksheet_cells_reader(sheet)?;
        Box::new(std::iter::from_fn(move || reader.next_cell().transpose()).map(|cell| {
            let cell = cell?;
            let (row, column) = cell.get_position();
            Ok(Cell { row: row as usize, column: column as usize, data: cell.get_value().clone().into() })
        }))
    } else {
        let range = workbook.worksheet_range(sheet)?;
        let (first_row, first_column) = range.start().unwrap_or_default();
        Box::new((first_row as usize..).zip(range.into_rows()).flat_map(move |(row, values)| {
            (first_column as usize..).zip(values).map(move |(column, data)| Ok(Cell { row, column, data }))
        }))
    };
    Ok(Box::new(cells.filter(|cell| !matches!(cell, Ok(Cell { data: Data::Empty, .. })))))
}

/// Returns a cell as text, with a date as in `2026-01-31 09:30:00`. An error such as `#N/A` is a missing value.
fn to_text(data: Data) -> Value {
    match data {
        Data::Error(_) => Value::Null,
        Data::String(text) => text.replace("\r\n", "\n").into(),
        Data::DateTime(value) if value.is_datetime() => {
            let (year, month, day, hour, minute, second, _) = value.to_ymd_hms_milli();
            let date = format!("{year:04}-{month:02}-{day:02}");
            let time = format!("{hour:02}:{minute:02}:{second:02}");
            match value.as_f64() {
                days if days < 1.0 => time.into(),
                days if days.fract() == 0.0 => date.into(),
                _ => format!("{date} {time}").into(),
            }
        }
        other => other.to_string().into(),
    }
}
