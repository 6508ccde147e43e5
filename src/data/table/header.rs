//! Finds where a table of cells begins, and whether its first row names the columns.
//!
//! A header is known by the names that the caller expects, or else by being unlike the rows below it: a word above
//! numbers, a short name above sentences, or a value that a column of labels never has again.

use std::collections::HashMap;

use crate::util::text::{fold_name, is_same_name};

/// How many rows with text in them are searched for the header.
const MAX_SEARCHED_ROWS: usize = 30;
/// By how much the votes for a header must outweigh those against it, or the reverse, if there are both.
const DECISIVE_MARGIN: u32 = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Header {
    #[default]
    Present,
    /// Every row is data, and the columns go by number.
    Absent,
    /// The first row is taken as the header, but its values could as well be data.
    Assumed,
}

/// A row of the sample in which the header is looked for.
pub struct SampleRow {
    /// The cells up to the last that has a value, trimmed.
    pub cells: Vec<String>,
    pub follows_blank_row: bool,
}

impl SampleRow {
    fn num_filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn cell(&self, column: usize) -> Option<&str> {
        self.cells.get(column).map(String::as_str).filter(|cell| !cell.is_empty())
    }
}

pub struct TableStart {
    /// The index of the header, or of the first row of data if there is none. The rows before it are a title.
    pub index: usize,
    pub header: Header,
}

/// Returns how many of the `expected_columns` are among the `cells`. Numbers do not count, since data has them too.
pub fn count_expected_names(cells: &[String], expected_columns: &[&str]) -> usize {
    let is_expected = |cell: &str| expected_columns.iter().any(|name| is_same_name(name, cell));
    cells.iter().filter(|cell| !is_number_like(cell) && is_expected(cell)).count()
}

/// Finds the start of a table from its first rows, none of which is blank. `has_header` is what the user says.
pub fn find_start(sample: &[SampleRow], expected_columns: &[&str], has_header: Option<bool>) -> TableStart {
    let index = first_table_row(sample);
    if has_header == Some(false) {
        return TableStart { index, header: Header::Absent };
    }
    if let Some(index) = find_by_names(sample, expected_columns, index) {
        return TableStart { index, header: Header::Present };
    }
    let header = Votes::for_row(sample, index).verdict();
    // A row of names that is narrower than the rows below it is still their header, and they are wrong.
    if header == Header::Absent && index > 0 && sample[index - 1].num_filled() > 1 && !sample[index].follows_blank_row {
        return TableStart { index: index - 1, header: Header::Assumed };
    }
    let expects_numbers = expected_columns.iter().any(|name| is_number_like(name));
    let header = match header {
        _ if has_header == Some(true) => Header::Present,
        Header::Assumed if expects_numbers => Header::Absent,
        header => header,
    };
    TableStart { index, header }
}

/// Returns the first row with the most expected names. Below the `first_table_row`, one name alone may be a value.
fn find_by_names(sample: &[SampleRow], expected_columns: &[&str], first_table_row: usize) -> Option<usize> {
    let mut best = None;
    let mut most_names = 0;
    for (index, row) in sample.iter().enumerate().take(MAX_SEARCHED_ROWS) {
        let mut num_names = count_expected_names(&row.cells, expected_columns);
        if num_names == 1 && (index > first_table_row || Votes::for_row(sample, index).verdict() == Header::Absent) {
            num_names = 0;
        }
        if num_names > most_names {
            best = Some(index);
            most_names = num_names;
        }
    }
    best
}

/// Returns the index of the first row that is no title, note or row of group names.
fn first_table_row(sample: &[SampleRow]) -> usize {
    let usual_width = median(sample.iter().map(|row| row.cells.len()));
    let usual_filled = median(sample.iter().map(SampleRow::num_filled));
    for (index, row) in sample.iter().enumerate().take(MAX_SEARCHED_ROWS) {
        let is_full = row.cells.len() >= usual_width && 2 * (row.num_filled() + 1) > usual_filled + 1;
        if !is_full {
            // A row of data may lack its last values.
            if row.num_filled() > 1 && Votes::for_row(sample, index).verdict() == Header::Absent {
                return index;
            }
            continue;
        }
        let Some(next) = sample.get(index + 1) else { return index };
        let is_note = row.cells[0].starts_with("# ") || row.cells[0].ends_with(':');
        let may_be_title = is_note || next.follows_blank_row || row.num_filled() < next.num_filled();
        if !may_be_title || Votes::for_row(sample, index + 1).verdict() != Header::Present {
            return index;
        }
    }
    0
}

/// The evidence that a row is a header, and that it is data.
#[derive(Default)]
struct Votes {
    header: u32,
    data: u32,
}

impl Votes {
    /// Compares each cell of a row with the cells below it.
    fn for_row(sample: &[SampleRow], index: usize) -> Self {
        let row = &sample[index];
        // Pandas names the columns 0, 1 and so on if they have no names.
        if row.cells.len() > 1 && row.cells.iter().enumerate().all(|(column, cell)| *cell == column.to_string()) {
            return Self { header: 1, data: 0 };
        }
        // Files that were joined end to end repeat their header.
        let rows_below = || sample[index + 1..].iter().filter(|other| other.cells != row.cells);
        let mut votes = Self::default();
        for column in 0..row.cells.len() {
            if let Some(cell) = row.cell(column) {
                votes.add_column(cell, &rows_below().filter_map(|other| other.cell(column)).collect::<Vec<_>>());
            }
        }
        votes
    }

    fn add_column(&mut self, cell: &str, values: &[&str]) {
        let mostly = |predicate: &dyn Fn(&str) -> bool| {
            !values.is_empty() && 10 * values.iter().filter(|value| predicate(value)).count() >= 9 * values.len()
        };
        let mut counts: HashMap<String, usize> = HashMap::new();
        for value in values {
            *counts.entry(fold_name(value)).or_default() += 1;
        }
        let has_digit = |text: &str| text.contains(|character: char| character.is_ascii_digit());
        let is_sentence = |text: &str| {
            let is_long = text.split_whitespace().filter(|word| word.contains(char::is_alphabetic)).count() >= 5
                || text.chars().count() > 40;
            let has_full_stop = |text: &str| text.ends_with(['.', '!']);
            is_long
                || (has_full_stop(text)
                    && 4 * values.iter().filter(|value| has_full_stop(value)).count() > values.len())
        };
        let is_name_like = |text: &str| text.split_whitespace().count() <= 2 && text.chars().count() <= 20;

        if mostly(&is_number_like) {
            if is_number_like(cell) { self.data += 2 } else { self.header += 3 }
        } else if counts.contains_key(&fold_name(cell)) {
            self.data += 3;
        } else if mostly(&|value| counts[&fold_name(value)] > 1 && !value.ends_with(['.', '!', '?'])) {
            self.header += 2;
        } else if is_sentence(cell) {
            // A form has its questions for a header.
            let is_lone_question = cell.ends_with('?') && mostly(&|value| !value.ends_with('?'));
            self.data += if is_lone_question { 0 } else { 2 };
        } else if (is_name_like(cell) && mostly(&|value| !is_name_like(value)))
            || (!has_digit(cell) && mostly(&has_digit))
        {
            self.header += 2;
        }
    }

    fn verdict(&self) -> Header {
        let Self { header, data } = *self;
        if header > 0 && (data == 0 || header >= data + DECISIVE_MARGIN) {
            Header::Present
        } else if data > 0 && (header == 0 || data >= header + DECISIVE_MARGIN) {
            Header::Absent
        } else {
            Header::Assumed
        }
    }
}

/// Returns whether a cell is a number, a date, a time or a code of digits.
fn is_number_like(cell: &str) -> bool {
    cell.contains(|character: char| character.is_ascii_digit()) && !cell.contains(char::is_alphabetic)
}

fn median(values: impl Iterator<Item = usize>) -> usize {
    let mut values: Vec<usize> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or(0)
}
