//! Gathers the rows that the readers of all formats produce, within the limits on size and memory.

use std::fmt::Display;
use std::path::Path;

use serde_json::{Map, Value};

use super::bad_rows::BadRows;
use super::header::Header;
use super::location::RowLocation;
use super::row::{PackedRow, Row};
use super::rows::Table;
use crate::data::split::Split;
use crate::util::available::{Headroom, headroom};
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::limits;
use crate::util::monitor::Monitor;
use crate::util::text::is_same_name;

// The peak memory of `temper train` from its start to its first step was measured on tables of several shapes. These
// costs lie a little above those of the costliest kind of task for each shape.
const BYTES_PER_ROW: f64 = 650.0;
const BYTES_PER_CONTAINER: f64 = 500.0;
const BYTES_PER_TEXT_BYTE: f64 = 4.0;

/// The help for a table that does not fit in memory.
pub const FEWER_ROWS_HELP: &str = "use a sample of the rows, or leave out columns that are not needed";

/// What the caller knows of a table before it is read.
#[derive(Clone, Copy, Default)]
pub struct ReadOptions<'a> {
    /// The columns that may be asked for. A row that has their names is the header, whatever stands above it.
    pub expected_columns: &'a [&'a str],
    /// Whether a CSV file or a sheet has a header. `None` leaves that to its values.
    pub has_header: Option<bool>,
    /// Whether a `.txt` or `.md` file is paragraphs unless it has a header with an expected name.
    pub expects_prose: bool,
    /// The split to take from a folder, a workbook or a JSON file that has several.
    pub split: Option<Split>,
    /// Whether the labels in a file of `datasets` stay numbers, and do not get their names.
    pub keeps_label_ids: bool,
    /// Whether to read the first sheet or list where there are several and nothing tells which is meant.
    pub takes_any_part: bool,
}

#[derive(Debug, Default, Clone, Copy)]
struct TableSize {
    rows: u64,
    /// The number of objects and lists within the rows.
    containers: u64,
    /// The bytes of the rows as JSON.
    json_bytes: u64,
}

impl TableSize {
    /// Returns the bytes for the rows themselves, and for the examples and tokens that are made of them.
    fn estimated_memory(&self) -> f64 {
        self.rows as f64 * BYTES_PER_ROW
            + self.containers as f64 * BYTES_PER_CONTAINER
            + self.json_bytes as f64 * BYTES_PER_TEXT_BYTE
    }
}

#[derive(Default)]
struct RowSize {
    /// The bytes of each string, and 1 for any other value.
    value_bytes: u64,
    containers: u64,
    depth: usize,
}

impl RowSize {
    fn add(&mut self, value: &Value, depth: usize) {
        self.depth = self.depth.max(depth);
        self.containers += u64::from(value.is_array() || value.is_object());
        match value {
            Value::String(text) => self.value_bytes += text.len() as u64,
            Value::Array(items) => items.iter().for_each(|item| self.add(item, depth + 1)),
            Value::Object(fields) => fields.values().for_each(|field| self.add(field, depth + 1)),
            _ => self.value_bytes += 1,
        }
    }
}

/// The file whose rows are being added.
pub struct CurrentFile {
    pub location: RowLocation,
    /// The sheet or list that the user named after a `#`, until a reader has taken it.
    pub requested_part: Option<String>,
    num_bytes: u64,
    /// The size of the values that it has given so far.
    value_bytes: u64,
}

pub struct TableBuilder<'a> {
    pub options: ReadOptions<'a>,
    pub monitor: &'a dyn Monitor,
    pub bad_rows: &'a mut BadRows,
    pub file: CurrentFile,
    table: Table,
    size: TableSize,
    /// The memory that was available at the start. It is `None` if that is not known, and nothing is then refused.
    headroom: Option<Headroom>,
    /// If set, it takes each row, and the table keeps none.
    sink: Option<&'a mut dyn FnMut(Row) -> Result<()>>,
}

impl<'a> TableBuilder<'a> {
    pub fn new(options: ReadOptions<'a>, bad_rows: &'a mut BadRows, monitor: &'a dyn Monitor) -> Result<Self> {
        let file = CurrentFile { location: RowLocation::new(""), requested_part: None, num_bytes: 0, value_bytes: 0 };
        let headroom = headroom()?;
        Ok(Self {
            options,
            monitor,
            bad_rows,
            file,
            table: Table::default(),
            size: TableSize::default(),
            headroom,
            sink: None,
        })
    }

    /// Has each row handed to `sink`. No number of rows is then too large.
    pub fn streaming_to(self, sink: &'a mut dyn FnMut(Row) -> Result<()>) -> Self {
        Self { sink: Some(sink), headroom: None, ..self }
    }

    /// Begins a file that has `num_bytes` once any gzip is undone.
    pub fn start_file(&mut self, path: &Path, requested_part: Option<String>, num_bytes: usize) {
        let location = RowLocation::new(path.display());
        self.file = CurrentFile { location, requested_part, num_bytes: num_bytes as u64, value_bytes: 0 };
        self.table.files.push(path.to_owned());
    }

    /// Adds a row, or records it as bad. An error means that the whole file is refused.
    pub fn push(&mut self, location: RowLocation, fields: Map<String, Value>) -> Result<()> {
        let mut row_size = RowSize::default();
        fields.values().for_each(|value| row_size.add(value, 1));
        // One shared string or dictionary entry can stand for far more text than its file has.
        self.count_unpacked_bytes(row_size.value_bytes + 1)?;
        if self.bad_rows.keep_ok(check_row_size(&row_size, &location)).is_none() {
            return Ok(());
        }
        for name in fields.keys() {
            if !self.table.columns.contains(name) {
                self.table.columns.insert(name.clone());
            }
        }
        if let Some(sink) = &mut self.sink {
            return sink(Row { location, fields });
        }
        let row = PackedRow::new(Row { location, fields });
        self.size.rows += 1;
        self.size.containers += row_size.containers;
        self.size.json_bytes += row.json().len() as u64;
        // Rows that would not fit are only counted, so that the refusal can say how much they need.
        if self.headroom.as_ref().is_none_or(|headroom| self.size.estimated_memory() <= headroom.bytes) {
            self.table.rows.push(row);
        }
        Ok(())
    }

    /// Counts bytes towards the limit on what the current file may unpack to.
    pub fn count_unpacked_bytes(&mut self, num_bytes: u64) -> Result<()> {
        self.file.value_bytes = self.file.value_bytes.saturating_add(num_bytes);
        self.check_unpacked_bytes(self.file.value_bytes)
    }

    /// Refuses the current file if it unpacks to more bytes than its size allows.
    pub fn check_unpacked_bytes(&self, num_bytes: u64) -> Result<()> {
        limits::check_decompressed(&self.file.location, num_bytes, self.file.num_bytes)
    }

    /// Refuses the current file before it is read, if the rows that it declares could not fit in memory.
    pub fn check_declared_size(&self, rows: u64, text_bytes: u64) -> Result<()> {
        self.check_memory(TableSize { rows, containers: 0, json_bytes: text_bytes })
    }

    /// Refuses the rows so far if they do not fit in memory.
    pub fn check_rows_fit(&self) -> Result<()> {
        self.check_memory(self.size)
    }

    fn check_memory(&self, size: TableSize) -> Result<()> {
        let needed_bytes = size.estimated_memory();
        if let Some(headroom) = &self.headroom
            && needed_bytes > headroom.bytes
        {
            let work = format!("loading {} rows", size.rows);
            return Err(headroom.out_of_memory_error(&self.file.location, work, needed_bytes, FEWER_ROWS_HELP));
        }
        Ok(())
    }

    /// Returns the error for a file that the library for its `format` refuses.
    pub fn unreadable_error(&self, format: &str, cause: impl Display) -> Error {
        let help = "fetch or copy it again, or save the columns that you need as CSV or JSONL";
        Error::input(&self.file.location, format!("it cannot be read as {format}: {cause}"), help)
    }

    pub fn set_header(&mut self, header: Header) {
        self.table.header = header;
    }

    /// Returns the index of the sheet or list to read, among the `names` of those that have rows.
    ///
    /// It is the one that the user named, or the one that is named like the split, or the first with a `usual` name.
    pub fn choose_part(&mut self, names: &[String], usual: &[&str]) -> Result<usize> {
        let file = &self.file.location;
        let index_of = |wanted: &str| names.iter().position(|name| is_same_name(name, wanted));
        if let Some(requested) = self.file.requested_part.take() {
            let problem = format!("it has no sheet or list `{requested}` with rows");
            return index_of(&requested).ok_or_else(|| Error::input(file, problem, did_you_mean(&requested, names)));
        }
        if names.len() == 1 {
            return Ok(0);
        }
        let by_split = self.options.split.and_then(|split| split.position_in(names));
        let chosen = by_split.or_else(|| usual.iter().find_map(|name| index_of(name)));
        self.table.parts = names.to_vec();
        self.table.chosen_part = chosen.map(|index| names[index].clone());
        let list = names.join("`, `");
        match chosen {
            Some(index) => {
                self.monitor.note(&format!("{file}: of `{list}`, only `{}` is read here", names[index]));
                Ok(index)
            }
            None if self.options.takes_any_part => Ok(0),
            None => {
                let help = format!("name one after a `#`, as in \"{file}#{}\"", names[0]);
                Err(Error::input(file, format!("it has several tables: `{list}`"), help))
            }
        }
    }

    pub fn finish(self) -> Table {
        self.table
    }
}

fn check_row_size(size: &RowSize, location: &RowLocation) -> Result<()> {
    if size.depth > limits::MAX_ROW_DEPTH {
        return Err(Error::input(location, "the row's nesting is over the limit", "flatten it"));
    }
    let help = "cut it into shorter rows; in a table, look for an unclosed quote";
    limits::check(location, "the row", size.value_bytes, limits::MAX_ROW_BYTES, help)
}
