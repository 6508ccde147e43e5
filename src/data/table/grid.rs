//! Turns the records of a CSV file, a sheet or a JSON list of lists into rows with named columns.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::builder::TableBuilder;
use super::header::{Header, SampleRow, TableStart, find_start};
use super::location::RowLocation;
use super::row::is_blank;
use crate::util::error::{Error, Result, excerpt};
use crate::util::text::{diagnose_paste_artifact, fold_name, is_same_name};

/// How many records the header is judged by.
const SAMPLE_RECORDS: usize = 200;

/// The cells of one line or row.
pub struct Record {
    pub location: RowLocation,
    pub cells: Vec<Value>,
    /// What is wrong with a quote in delimited text.
    pub quote_problem: Option<&'static str>,
}

impl Record {
    /// Returns the number of cells up to the last that has a value.
    fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !is_blank(cell)).map_or(0, |last| last + 1)
    }

    /// Returns those cells as trimmed text.
    fn texts(&self) -> Vec<String> {
        let to_text = |cell: &Value| match cell {
            Value::String(text) => text.trim().to_owned(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        self.cells[..self.width()].iter().map(to_text).collect()
    }
}

/// Takes a table's records in order, and adds its rows to a [`TableBuilder`].
pub struct GridReader<'a, 'b> {
    builder: &'a mut TableBuilder<'b>,
    /// The delimiter of delimited text, in which every row must have the same number of fields.
    delimiter: Option<char>,
    /// The first records, until there are enough to find the header by.
    sample: Vec<Record>,
    /// It is `None` until the header has been found.
    columns: Option<Columns>,
    /// The latest record. It waits for the next, since the last of all may be a row of totals.
    pending: Option<Record>,
    /// For each column, the sum of the rows so far, while they are all numbers.
    sums: Vec<Option<f64>>,
    num_rows: usize,
}

struct Columns {
    names: Vec<String>,
    /// The header as it is written, which is empty if there is none.
    header: Vec<String>,
}

impl<'a, 'b> GridReader<'a, 'b> {
    pub fn new(delimiter: Option<char>, builder: &'a mut TableBuilder<'b>) -> Self {
        Self { builder, delimiter, sample: Vec::new(), columns: None, pending: None, sums: Vec::new(), num_rows: 0 }
    }

    /// Returns a reader of records whose columns are named elsewhere.
    pub fn with_names(names: Vec<String>, builder: &'a mut TableBuilder<'b>) -> Self {
        Self { columns: Some(Columns { names, header: Vec::new() }), ..Self::new(None, builder) }
    }

    pub fn push(&mut self, record: Record) -> Result<()> {
        // One cell far to the right makes a row of thousands of empty ones.
        self.builder.count_unpacked_bytes(record.cells.len() as u64)?;
        if record.width() == 0 && record.quote_problem.is_none() {
            return Ok(());
        }
        if self.columns.is_some() {
            return self.push_data(record);
        }
        self.sample.push(record);
        if self.sample.len() == SAMPLE_RECORDS { self.read_sample() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<()> {
        self.read_sample()?;
        let Some(last) = self.pending.take() else { return Ok(()) };
        if self.is_totals_row(&last) {
            let error = Error::input(&last.location, "this is a row of totals, not an example", "remove it");
            self.builder.bad_rows.push(error);
            return Ok(());
        }
        self.add_row(last)
    }

    /// Finds the header in the sample, and goes on with the records below it.
    fn read_sample(&mut self) -> Result<()> {
        let mut records = std::mem::take(&mut self.sample);
        if records.is_empty() {
            return Ok(());
        }
        let mut sample = Vec::new();
        for (index, record) in records.iter().enumerate() {
            let follows_blank_row = index > 0 && record.location.leaves_gap_after(&records[index - 1].location);
            sample.push(SampleRow { cells: record.texts(), follows_blank_row });
        }
        let options = self.builder.options;
        let TableStart { index, header } = find_start(&sample, options.expected_columns, options.has_header);
        self.builder.set_header(header);
        if index > 0 {
            let role = if header == Header::Absent { "the first row" } else { "the header" };
            let title = excerpt(sample[0].cells.join(" ").trim());
            let location = &records[index].location;
            self.builder.monitor.warning(&format!("{location}: this is taken as {role}; {title} above it is left out"));
        }

        let data = records.split_off(if header == Header::Absent { index } else { index + 1 });
        self.columns = Some(match records.get(index) {
            Some(header_record) => named_columns(header_record, options.expected_columns)?,
            None => numbered_columns(&data),
        });
        data.into_iter().try_for_each(|record| self.push_data(record))
    }

    fn push_data(&mut self, record: Record) -> Result<()> {
        let header = self.columns.as_ref().map_or(&[][..], |columns| &columns.header);
        let repeats_header =
            header.iter().zip(&record.cells).all(|(name, cell)| cell.as_str().map(str::trim) == Some(name));
        if !header.is_empty() && repeats_header && record.width() == header.len() {
            self.builder.monitor.warning(&format!("{}: the header is repeated, and left out", record.location));
            return Ok(());
        }
        match self.pending.replace(record) {
            Some(previous) => self.add_row(previous),
            None => Ok(()),
        }
    }

    fn add_row(&mut self, record: Record) -> Result<()> {
        let names = self.columns.as_ref().map_or(&[][..], |columns| &columns.names);
        if let Some(delimiter) = self.delimiter
            && let Err(error) = check_fields(&record, names.len(), delimiter)
        {
            self.builder.bad_rows.push(error);
            return Ok(());
        }
        // A short row gets a cell for every column.
        self.builder.count_unpacked_bytes(names.len().saturating_sub(record.cells.len()) as u64)?;
        self.sums.resize(names.len(), Some(0.0));
        for (column, sum) in self.sums.iter_mut().enumerate() {
            *sum = sum.and_then(|sum| Some(sum + number_in(&record, column)?));
        }
        self.num_rows += 1;

        let mut fields = Map::with_capacity(names.len());
        let mut cells = record.cells.into_iter();
        for name in names {
            fields.insert(name.clone(), cells.next().unwrap_or_else(|| "".into()));
        }
        // A sheet may have values to the right of its header, and their columns go by number.
        for (index, cell) in cells.enumerate().filter(|(_, cell)| !is_blank(cell)) {
            fields.entry((names.len() + index + 1).to_string()).or_insert(cell);
        }
        self.builder.push(record.location, fields)
    }

    /// Returns whether a last record only adds up the others. It would pass for an example.
    fn is_totals_row(&self, record: &Record) -> bool {
        const TOTALS_LABELS: [&str; 4] = ["total", "totals", "sum", "grand total"];
        let is_label = |text: &String| TOTALS_LABELS.contains(&fold_name(text).trim_end_matches(':'));
        let is_sum = |(column, sum): (usize, &Option<f64>)| match (number_in(record, column), *sum) {
            (Some(value), Some(sum)) => (sum - value).abs() <= 1e-6 * sum.abs(),
            _ => false,
        };
        self.num_rows > 1 && record.texts().iter().any(is_label) && self.sums.iter().enumerate().any(is_sum)
    }
}

fn number_in(record: &Record, column: usize) -> Option<f64> {
    record.cells.get(column)?.as_str()?.parse().ok()
}

/// Reads a header. A column goes by its number if an earlier one has its name, unless that name may be asked for.
fn named_columns(record: &Record, expected_columns: &[&str]) -> Result<Columns> {
    if let Some(problem) = record.quote_problem {
        return Err(quote_error(record, problem));
    }
    let header = record.texts();
    let mut names = Vec::new();
    let mut seen = HashSet::new();
    for (index, written) in header.iter().enumerate() {
        let is_expected = expected_columns.iter().any(|name| is_same_name(name, written));
        let name = if seen.contains(written) && !is_expected { (index + 1).to_string() } else { written.clone() };
        if !seen.insert(name.clone()) {
            let problem = format!("the header names `{name}` twice");
            return Err(Error::input(&record.location, problem, "give each column its own name"));
        }
        names.push(name);
    }
    Ok(Columns { names, header })
}

/// Names the columns 1, 2 and so on. There are as many as the middle one of the `records` by length has.
fn numbered_columns(records: &[Record]) -> Columns {
    let mut lengths: Vec<usize> = records.iter().map(|record| record.cells.len()).collect();
    lengths.sort_unstable();
    let num_columns = lengths.get(lengths.len() / 2).copied().unwrap_or(0);
    Columns { names: (1..=num_columns).map(|number| number.to_string()).collect(), header: Vec::new() }
}

fn quote_error(record: &Record, problem: &str) -> Error {
    Error::input(&record.location, problem, "put the whole value in quotes, and write a quote within it as \"\"")
}

/// Checks that a line of delimited text has a field for each column. Blank fields at its end need no column.
fn check_fields(record: &Record, num_columns: usize, delimiter: char) -> Result<()> {
    if let Some(problem) = record.quote_problem {
        return Err(quote_error(record, problem));
    }
    if record.cells.len() >= num_columns && record.width() <= num_columns {
        return Ok(());
    }
    if let [Value::String(line)] = &record.cells[..]
        && line.starts_with('`')
        && let Some(diagnosis) = diagnose_paste_artifact(line)
    {
        return Err(Error::input(&record.location, diagnosis, "remove it"));
    }
    let problem = format!("the row has {} fields, but the table has {num_columns} columns", record.cells.len());
    let help = format!("name every column, and put quotes around a value that holds {delimiter:?}");
    Err(Error::input(&record.location, problem, help))
}
