//! Reads CSV, TSV and other delimited text, as spreadsheets and people write it.

use std::collections::HashMap;

use csv_core::{ReadFieldResult, ReaderBuilder};
use serde_json::Value;

use super::builder::{ReadOptions, TableBuilder};
use super::grid::{GridReader, Record};
use super::header::count_expected_names;
use super::location::LineCounter;
use super::text_blocks::TextBlocks;
use crate::util::error::Result;
use crate::util::limits;

/// The delimiters that are tried. Of two that fit equally well, the later wins.
const DELIMITERS: [u8; 4] = *b"|,;\t";
/// How many records each delimiter is tried on.
const SAMPLE_RECORDS: usize = 100;
/// How many lines at the top of a table may be a title, with blank ones among them.
const MAX_TITLE_LINES: usize = 4;

/// Reads a table. `default_delimiter` is used where the text does not show one.
pub fn read_rows(text: &str, default_delimiter: u8, builder: &mut TableBuilder) -> Result<()> {
    let mut line_counter = LineCounter::new(&builder.file.location, text);
    let (delimiter, table_text) = match strip_sep_line(text) {
        Some(declared) => declared,
        None => (detect_delimiter(text, default_delimiter, builder.options.expected_columns), text),
    };
    let uses_quoting = delimiter != b'\t' || tsv_uses_quoting(table_text);
    let mut grid = GridReader::new(Some(char::from(delimiter)), builder);
    for ParsedRecord { text, fields, quote_problem } in Records::new(table_text, delimiter, uses_quoting) {
        let cells = fields.into_iter().map(Value::String).collect();
        grid.push(Record { location: line_counter.location_of(text), cells, quote_problem })?;
    }
    grid.finish()
}

/// Reads a large table as [`read_rows`] does. Its first block tells the dialect.
pub fn read_blocks(blocks: &mut TextBlocks, default_delimiter: u8, builder: &mut TableBuilder) -> Result<()> {
    let first_block = blocks.text();
    let (delimiter, table_text) = match strip_sep_line(first_block) {
        Some(declared) => declared,
        None => (detect_delimiter(first_block, default_delimiter, builder.options.expected_columns), first_block),
    };
    // The block may end within a quoted value, so the records of its first half decide.
    let record_ends = Records::new(table_text, delimiter, true).map(|record| end_of(record.text, table_text));
    let half = record_ends.take_while(|&end| end <= table_text.len() / 2).last().unwrap_or(table_text.len());
    let uses_quoting = delimiter != b'\t' || tsv_uses_quoting(&table_text[..half]);
    let mut start = first_block.len() - table_text.len();

    let file = builder.file.location.clone();
    let mut grid = GridReader::new(Some(char::from(delimiter)), builder);
    loop {
        let block = blocks.text();
        let mut line_counter = LineCounter::new(&file, block).after_lines(blocks.first_line());
        let mut num_consumed = block.len();
        for ParsedRecord { text, fields, quote_problem } in Records::new(&block[start..], delimiter, uses_quoting) {
            // A quote that is still open may be closed in the next block.
            let record_start = end_of(text, block) - text.len();
            let may_go_on = !blocks.is_last() && ((block.len() - record_start) as u64) < limits::MAX_ROW_BYTES;
            if quote_problem.is_some() && may_go_on {
                num_consumed = record_start;
                break;
            }
            let cells = fields.into_iter().map(Value::String).collect();
            grid.push(Record { location: line_counter.location_of(text), cells, quote_problem })?;
        }
        if blocks.is_last() {
            return grid.finish();
        }
        blocks.advance(num_consumed)?;
        start = 0;
    }
}

/// Returns the offset in `text` at which its `slice` ends.
fn end_of(slice: &str, text: &str) -> usize {
    slice.as_ptr().addr() - text.as_ptr().addr() + slice.len()
}

/// Returns whether text of no known format is a table. If it `may_be_prose`, regular commas or tabs are not enough.
pub fn looks_like_table(text: &str, may_be_prose: bool, options: ReadOptions) -> bool {
    let expected_columns = options.expected_columns;
    let delimiter = detect_delimiter(text, b'\t', expected_columns);
    let sample = sample_records(text, delimiter);
    let Some(first) = sample.first() else { return false };
    let fit = DelimiterFit::new(&sample, delimiter, expected_columns, true);
    let are_plain_names = first.fields.iter().all(|name| delimiter == b'\t' || !name.contains([' ', '.']));
    if first.fields.len() > 1 && are_plain_names && count_expected_names(&first.fields, expected_columns) > 0 {
        return true;
    }
    if !may_be_prose {
        return fit.num_regular > 1;
    }
    if options.expects_prose {
        return false;
    }
    // Prose has a space after each comma, blank lines between its paragraphs, and tabs only as indentation.
    let is_prose = |record: &&ParsedRecord| record.is_punctuated_by(delimiter) || record.fields[0].is_empty();
    let num_table_records = sample.len() - sample.iter().filter(is_prose).count();
    let mut lines_below_title = text.trim_end().lines().take(SAMPLE_RECORDS).skip(MAX_TITLE_LINES);
    let has_paragraphs = lines_below_title.any(|line| line.trim().is_empty());
    sample.len() > 1 && 5 * fit.num_regular.min(num_table_records) >= 4 * sample.len() && !has_paragraphs
}

/// Parses a first line like `sep=;`, with which a file tells Excel its delimiter, and returns the text after it too.
fn strip_sep_line(text: &str) -> Option<(u8, &str)> {
    let (line, rest) = text.trim_start().split_once('\n')?;
    let (key, value) = line.trim_start_matches('"').split_once('=')?;
    let delimiter = value.bytes().next().filter(u8::is_ascii)?;
    key.eq_ignore_ascii_case("sep").then_some((delimiter, rest))
}

/// How well a delimiter fits a table. The fields are compared in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DelimiterFit {
    /// The most expected names of columns that one record has.
    num_expected_names: usize,
    /// How many records have the commonest number of fields, if that is several and most records have it.
    num_regular: usize,
    /// Whether the delimiter is seldom used within a value, as a comma in a sentence is, or a bar in a list of tags.
    is_unmistakable: bool,
    /// The commonest number of fields.
    num_fields: usize,
    /// A table of one column shows no delimiter, so the file's extension decides.
    is_default_for_one_column: bool,
}

impl DelimiterFit {
    fn new(sample: &[ParsedRecord], delimiter: u8, expected_columns: &[&str], is_default: bool) -> Self {
        let mut records_by_num_fields: HashMap<usize, usize> = HashMap::new();
        for record in sample {
            *records_by_num_fields.entry(record.fields.len()).or_default() += 1;
        }
        let is_regular = |&(num_fields, num_records): &(usize, usize)| num_fields > 1 && 2 * num_records > sample.len();
        let (mut num_fields, mut num_regular) = records_by_num_fields.into_iter().find(is_regular).unwrap_or_default();
        let count_names = |record: &ParsedRecord| count_expected_names(&record.fields, expected_columns);
        // A row may list such words too, so only a header counts: the first record, or one as wide as the table.
        let names_in_table = sample.iter().filter(|record| record.fields.len() == num_fields).map(count_names).max();
        let names_in_first = sample.first().map_or(0, count_names);

        // Below the header of a single column, the texts may all have a semicolon.
        let is_punctuation = sample.iter().all(|record| record.is_punctuated_by(delimiter));
        let has_one_name = sample.first().is_some_and(|first| first.fields.len() == 1);
        if has_one_name && !is_default && names_in_table.unwrap_or(0) == 0 && (is_punctuation || names_in_first == 1) {
            (num_fields, num_regular) = (0, 0);
        }
        Self {
            num_expected_names: names_in_first.max(names_in_table.unwrap_or(0)),
            num_regular,
            is_unmistakable: num_regular > 0 && !is_punctuation && delimiter != b'|',
            num_fields,
            is_default_for_one_column: is_default && num_regular == 0,
        }
    }
}

fn detect_delimiter(text: &str, default: u8, expected_columns: &[&str]) -> u8 {
    let fit = |&delimiter: &u8| {
        DelimiterFit::new(&sample_records(text, delimiter), delimiter, expected_columns, delimiter == default)
    };
    DELIMITERS.into_iter().max_by_key(fit).unwrap_or(default)
}

fn sample_records(text: &str, delimiter: u8) -> Vec<ParsedRecord<'_>> {
    let sample: Vec<_> = Records::new(text, delimiter, true).take(SAMPLE_RECORDS).collect();
    if delimiter == b'\t' && sample.iter().any(|record| record.quote_problem.is_some()) {
        return Records::new(text, delimiter, false).take(SAMPLE_RECORDS).collect();
    }
    sample
}

/// Returns whether the quotes of a TSV file enclose values. Many programs write tabs and no quoting at all.
///
/// They are ordinary text if one is broken, or if one would join lines that are each a whole row.
fn tsv_uses_quoting(text: &str) -> bool {
    let mut joins_lines = false;
    if text.contains('"') {
        for record in Records::new(text, b'\t', true) {
            if record.quote_problem.is_some() {
                return false;
            }
            joins_lines |= record.text.trim_end().contains('\n');
        }
    }
    let mut tab_counts = text.lines().filter(|line| !line.trim().is_empty()).map(|line| line.matches('\t').count());
    let first_count = tab_counts.next().unwrap_or(0);
    !(joins_lines && first_count > 0 && tab_counts.all(|count| count == first_count))
}

struct ParsedRecord<'a> {
    /// The record as the file has it.
    text: &'a str,
    fields: Vec<String>,
    /// What is wrong with a quote. The fields are then those before it.
    quote_problem: Option<&'static str>,
}

impl ParsedRecord<'_> {
    /// Returns whether each `delimiter` in the record could be punctuation: before a space, or within a number as 1,000.
    fn is_punctuated_by(&self, delimiter: u8) -> bool {
        let is_punctuation = |(offset, _)| {
            let (before, after) = (&self.text[..offset], &self.text[offset + 1..]);
            let num_digits_after = after.bytes().take_while(u8::is_ascii_digit).count();
            let is_in_number =
                delimiter == b',' && num_digits_after == 3 && before.ends_with(|c: char| c.is_ascii_digit());
            after.starts_with(' ') || is_in_number
        };
        delimiter != b'\t' && self.text.match_indices(char::from(delimiter)).all(is_punctuation)
    }
}

struct ParsedField<'a> {
    /// The field as the file has it, without the delimiter or line break after it.
    text: &'a str,
    value: String,
    ends_record: bool,
}

/// The records of a text, from the parser of the `csv` crate.
///
/// The parser is given one field at a time. That lets this skip the spaces before an opening quote, and notice a broken
/// quote, which the parser passes over.
struct Records<'a> {
    rest: &'a str,
    parser: csv_core::Reader,
    uses_quoting: bool,
    buffer: Vec<u8>,
}

impl<'a> Records<'a> {
    fn new(text: &'a str, delimiter: u8, uses_quoting: bool) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter).quoting(uses_quoting).build();
        Self { rest: text, parser, uses_quoting, buffer: vec![0; 1024] }
    }

    /// Moves to the start of the next line that has more than spaces, and past any byte order mark of a joined file.
    fn skip_blank_lines(&mut self) {
        let content = self.rest.trim_start_matches([' ', '\r', '\n', '\u{feff}']);
        let skipped = &self.rest[..self.rest.len() - content.len()];
        let line_start = if content.is_empty() { skipped.len() } else { skipped.trim_end_matches(' ').len() };
        self.rest = &self.rest[line_start..];
    }

    /// Skips the spaces before a quoted field, or a single space before any other. More spaces before an unquoted field
    /// stay, since they may be the indentation of code.
    fn skip_padding(&mut self) {
        let unpadded = self.rest.trim_start_matches(' ');
        if unpadded.starts_with('"') || self.rest.len() - unpadded.len() == 1 {
            self.rest = unpadded;
        }
    }

    fn parse_field(&mut self) -> ParsedField<'a> {
        let mut num_read = 0;
        let mut num_written = 0;
        let (ends_record, terminator_len) = loop {
            let input = &self.rest.as_bytes()[num_read..];
            let (result, read, written) = self.parser.read_field(input, &mut self.buffer[num_written..]);
            num_read += read;
            num_written += written;
            match result {
                ReadFieldResult::InputEmpty => {}
                ReadFieldResult::OutputFull => self.buffer.resize(2 * self.buffer.len(), 0),
                ReadFieldResult::Field { record_end } => break (record_end, usize::from(!input.is_empty())),
                ReadFieldResult::End => break (true, 0),
            }
        };
        let text = &self.rest[..num_read - terminator_len];
        self.rest = &self.rest[num_read..];
        ParsedField { text, value: String::from_utf8_lossy(&self.buffer[..num_written]).into_owned(), ends_record }
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = ParsedRecord<'a>;

    fn next(&mut self) -> Option<ParsedRecord<'a>> {
        self.skip_blank_lines();
        if self.rest.is_empty() {
            return None;
        }
        self.parser.reset();
        let record_start = self.rest;
        let mut fields = Vec::new();
        let mut quote_problem = None;
        loop {
            if self.uses_quoting {
                self.skip_padding();
            }
            let field_start = self.rest;
            let ParsedField { text, mut value, ends_record } = self.parse_field();
            if self.uses_quoting {
                let unpadded = text.trim_end_matches(' ');
                value.truncate(value.len() - (text.len() - unpadded.len()));
                quote_problem = find_quote_problem(unpadded, &value);
            }
            if quote_problem.is_some() {
                // The quote may have swallowed good rows, so the next record begins on the next line.
                self.rest = &field_start[field_start.find('\n').unwrap_or(field_start.len())..];
                fields.push(String::new());
                break;
            }
            fields.push(if value.contains('\r') { value.replace("\r\n", "\n") } else { value });
            if ends_record {
                break;
            }
        }
        Some(ParsedRecord { text: &record_start[..record_start.len() - self.rest.len()], fields, quote_problem })
    }
}

/// Checks that a field whose `text` begins with a quote is just its `value` in quotes, with each quote in it doubled.
fn find_quote_problem(text: &str, value: &str) -> Option<&'static str> {
    if !text.starts_with('"') || (text.ends_with('"') && text.len() == value.len() + value.matches('"').count() + 2) {
        return None;
    }
    let is_closed_on_its_line = text.lines().next().unwrap_or_default().matches('"').count().is_multiple_of(2);
    Some(if is_closed_on_its_line {
        "text follows the quote that closes a value"
    } else {
        "a quote is opened and never closed"
    })
}
