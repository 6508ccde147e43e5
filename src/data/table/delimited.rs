//! Reads CSV, TSV and other delimited text, as spreadsheets and people write it.

use std::collections::HashSet;
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder, StringRecord};
use serde_json::Value;

use super::csv_header::{HeaderPosition, find_header};
use super::csv_quotes::{QuoteError, is_tsv_with_stray_quotes, trim_fields};
use super::location::{LineCounter, RowLocation};
use super::memory::{MemoryBudget, TableSize};
use super::row::Row;
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::{diagnose_paste_artifact, fold_name};

/// The text of a table from its header on, ready for the `csv` crate.
struct PreparedTable {
    text: String,
    /// Whether quotes enclose values. If not, they are ordinary text.
    uses_quoting: bool,
}

/// Reads the rows below the header. `default_delimiter` is used where the header does not show one.
pub fn read_rows(
    path: &Path,
    text: &str,
    default_delimiter: u8,
    expected_columns: &[&str],
    budget: &MemoryBudget,
    monitor: &dyn Monitor,
) -> Result<Vec<Row>> {
    let HeaderPosition { offset: header_offset, delimiter } = find_header(text, default_delimiter, expected_columns);
    let (preamble, table_text) = text.split_at(header_offset);
    let table = prepare_table(table_text, delimiter).map_err(|error| {
        let location = LineCounter::new(path, text).location_at(header_offset + error.offset);
        Error::input(location, error.problem, "put the whole value in quotes, and write a quote within it as \"\"")
    })?;

    // Trimming moves no line, so lines are counted in the text to which the reader's offsets refer.
    let whole_text = format!("{preamble}{}", table.text);
    let mut line_counter = LineCounter::new(path, &whole_text);
    if let Some(title) = find_title(preamble) {
        let location = line_counter.location_at(header_offset);
        monitor.warning(&format!("{location}: this is taken as the header; {} above it is left out", excerpt(title)));
    }

    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).quoting(table.uses_quoting).has_headers(false).flexible(true);
    budget.check(measure(&builder, &table.text))?;

    let mut header: Option<StringRecord> = None;
    let mut rows = Vec::new();
    for record in builder.from_reader(table.text.as_bytes()).into_records() {
        let record = record.map_err(|cause| Error::input(path.display(), cause, "save the file as CSV again"))?;
        if record.iter().all(is_blank) {
            continue;
        }
        // The reader's position is before any empty lines that precede the record.
        let position = record.position().map_or(0, |position| position.byte() as usize);
        let text_from_record = table.text[position..].trim_start_matches(['\r', '\n']);
        let location = line_counter.location_at(whole_text.len() - text_from_record.len());
        match &header {
            None => {
                check_unique_names(&record, &location)?;
                header = Some(record);
            }
            Some(header) if repeats_header(&record, header) => {
                monitor.warning(&format!("{location}: the header is repeated, and left out"));
            }
            Some(header) => rows.push(build_row(header, &record, location, delimiter)?),
        }
    }
    check_no_totals_row(&rows)?;
    Ok(rows)
}

fn prepare_table(text: &str, delimiter: u8) -> std::result::Result<PreparedTable, QuoteError> {
    // Many programs write tabs between fields and no quoting at all, so a broken quote in such a file is just text.
    let is_tsv = delimiter == b'\t';
    let without_quoting = || PreparedTable { text: text.to_owned(), uses_quoting: false };
    if is_tsv && is_tsv_with_stray_quotes(text) {
        return Ok(without_quoting());
    }
    match trim_fields(text, char::from(delimiter)) {
        Ok(trimmed) => Ok(PreparedTable { text: trimmed, uses_quoting: true }),
        Err(_) if is_tsv => Ok(without_quoting()),
        Err(error) => Err(error),
    }
}

/// Returns the first line above the header that has text on it, other than Excel's `sep=`.
fn find_title(preamble: &str) -> Option<&str> {
    preamble.lines().find(|line| line.contains(char::is_alphanumeric) && !fold_name(line).contains("sep="))
}

/// Measures a table without building its rows.
fn measure(builder: &ReaderBuilder, text: &str) -> TableSize {
    let mut reader = builder.from_reader(text.as_bytes());
    let mut record = ByteRecord::new();
    let mut size = TableSize { text_bytes: text.len() as u64, ..TableSize::default() };
    let mut header_bytes = None;
    // Any error comes again when the rows are read.
    while reader.read_byte_record(&mut record).unwrap_or(false) {
        let record_bytes = record.as_slice().len() as u64;
        if record_bytes == 0 {
            continue;
        }
        match header_bytes {
            None => header_bytes = Some(record_bytes),
            Some(header_bytes) => {
                size.rows += 1;
                size.values += record.len() as u64;
                // Each row gets its own copy of the column names.
                size.text_bytes += header_bytes;
            }
        }
    }
    size
}

fn is_blank(field: &str) -> bool {
    field.trim().is_empty()
}

fn check_unique_names(header: &StringRecord, location: &RowLocation) -> Result<()> {
    let mut seen = HashSet::new();
    for name in header.iter().map(str::trim) {
        if !name.is_empty() && !seen.insert(name) {
            let problem = format!("the header names `{name}` twice");
            return Err(Error::input(location, problem, "give each column its own name"));
        }
    }
    Ok(())
}

/// Files that were joined end to end repeat the header, perhaps after a byte order mark that hides its first quote.
fn repeats_header(record: &StringRecord, header: &StringRecord) -> bool {
    record.iter().map(|field| field.trim_matches(['\u{feff}', '"'])).eq(header)
}

/// Pairs a record's fields with the header's names. Blank fields at the end of either need no partner.
fn build_row(header: &StringRecord, record: &StringRecord, location: RowLocation, delimiter: u8) -> Result<Row> {
    let num_columns = header.len() - header.iter().rev().take_while(|name| is_blank(name)).count();
    let has_extra_values = !record.iter().skip(num_columns).all(is_blank);
    if record.len() < num_columns || has_extra_values {
        let may_be_code_fence = record.len() == 1 && record[0].starts_with('`');
        if may_be_code_fence && let Some(diagnosis) = diagnose_paste_artifact(&record[0]) {
            return Err(Error::input(location, diagnosis, "remove it"));
        }
        let problem = format!("the row has {} fields, but the header has {num_columns}", record.len());
        let help = format!("name every column, and put quotes around a value that holds {:?}", char::from(delimiter));
        return Err(Error::input(location, problem, help));
    }
    let columns = header.iter().zip(record).take(num_columns);
    let fields = columns.map(|(name, value)| (name.trim().to_owned(), value.replace("\r\n", "\n").into())).collect();
    Ok(Row { location, fields })
}

/// Refuses a last row that only adds up the others, since it would pass for an example.
fn check_no_totals_row(rows: &[Row]) -> Result<()> {
    const TOTALS_LABELS: [&str; 4] = ["total", "totals", "sum", "grand total"];
    let Some((last, others)) = rows.split_last() else { return Ok(()) };
    let is_totals_label = |text: &str| TOTALS_LABELS.contains(&fold_name(text).trim_end_matches(':'));
    let has_totals_label = last.fields.values().filter_map(Value::as_str).any(is_totals_label);
    if has_totals_label && others.len() > 1 && last.fields.keys().any(|column| is_sum_of(last, others, column)) {
        return Err(Error::input(&last.location, "this is a row of totals, not an example", "remove it"));
    }
    Ok(())
}

/// Returns whether `row` has, in this `column`, the sum of the numbers that all `others` have there.
fn is_sum_of(row: &Row, others: &[Row], column: &str) -> bool {
    let number_in = |row: &Row| row.fields[column].as_str()?.parse::<f64>().ok();
    let Some(value) = number_in(row) else { return false };
    let Some(sum) = others.iter().map(number_in).sum::<Option<f64>>() else { return false };
    (sum - value).abs() <= 1e-6 * sum.abs()
}
