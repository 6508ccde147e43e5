//! Finds the header of a CSV or TSV file, which may have a title above it, and the delimiter that it uses.

use std::collections::HashSet;

use super::location::offset_within;
use crate::util::text::fold_name;

/// The delimiters that are tried. Of two that fit equally well, the later wins.
const DELIMITERS: [u8; 4] = *b"|\t;,";

/// How many lines with text on them are searched for the header.
const MAX_SEARCHED_LINES: usize = 30;

/// Where a table begins, and what separates its fields.
pub struct HeaderPosition {
    /// The byte at which the header's line begins.
    pub offset: usize,
    pub delimiter: u8,
}

/// A line that may be the header, with the delimiter that fits it best.
struct Candidate {
    position: HeaderPosition,
    num_expected_names: usize,
    num_names: usize,
}

impl Candidate {
    /// Returns whether this line is a better header than an `earlier` one.
    ///
    /// It must have more expected names. A single one may be a value in a row, so that only counts against a line with
    /// another number of fields.
    fn beats(&self, earlier: &Self) -> bool {
        self.num_expected_names > earlier.num_expected_names
            && (self.num_expected_names > 1 || self.num_names != earlier.num_names)
    }
}

/// How well a delimiter fits a line. The fields are compared in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DelimiterFit {
    num_expected_names: usize,
    num_unquoted_occurrences: usize,
    /// A header of one column shows no delimiter, so the file's extension decides.
    is_default: bool,
}

/// Returns whether text of no known format begins with a header of several columns, one of them expected, and not with
/// a sentence that has commas.
pub fn starts_with_header(text: &str, expected_columns: &[&str]) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    DELIMITERS.into_iter().any(|delimiter| {
        let names = split_names(first_line, delimiter);
        let is_prose = delimiter != b'\t' && names.iter().any(|name| name.contains([' ', '.']));
        !is_prose && names.len() > 1 && expected_columns.iter().any(|column| names.contains(&fold_name(column)))
    })
}

/// Finds the first line with the most `expected_columns`, or else the first that has any text on it.
pub fn find_header(text: &str, default_delimiter: u8, expected_columns: &[&str]) -> HeaderPosition {
    let expected: HashSet<String> = expected_columns.iter().map(|name| fold_name(name)).collect();
    let mut lines =
        text.lines().filter(|line| line.contains(char::is_alphanumeric)).take(MAX_SEARCHED_LINES).peekable();
    let delimiters = match lines.next_if(|line| is_sep_line(line)).and_then(declared_delimiter) {
        Some(delimiter) => vec![delimiter],
        None => DELIMITERS.to_vec(),
    };

    let mut best: Option<Candidate> = None;
    for line in lines {
        let unquoted_text: String = line.split('"').step_by(2).collect();
        let fit = |delimiter: u8| {
            let names = split_names(line, delimiter);
            DelimiterFit {
                num_expected_names: expected.iter().filter(|name| names.contains(name)).count(),
                num_unquoted_occurrences: unquoted_text.matches(char::from(delimiter)).count(),
                is_default: delimiter == default_delimiter,
            }
        };
        let delimiter = delimiters.iter().copied().max_by_key(|&delimiter| fit(delimiter)).unwrap_or(default_delimiter);
        let candidate = Candidate {
            position: HeaderPosition { offset: offset_within(text, line), delimiter },
            num_expected_names: fit(delimiter).num_expected_names,
            num_names: split_names(line, delimiter).len(),
        };
        if best.as_ref().is_none_or(|earlier| candidate.beats(earlier)) {
            best = Some(candidate);
        }
    }
    match best {
        Some(candidate) => candidate.position,
        None => HeaderPosition { offset: text.len(), delimiter: default_delimiter },
    }
}

/// Returns whether this is a line like `sep=;`, with which a file tells Excel its delimiter.
fn is_sep_line(line: &str) -> bool {
    line.trim_start_matches('"').to_lowercase().starts_with("sep=")
}

fn declared_delimiter(sep_line: &str) -> Option<u8> {
    let (_, value) = sep_line.split_once('=')?;
    value.bytes().next().filter(u8::is_ascii)
}

/// Splits a line at the delimiters outside of quotes, and returns its non-empty fields as folded names.
fn split_names(line: &str, delimiter: u8) -> Vec<String> {
    let mut is_in_quotes = false;
    let fields = line.split(|character: char| {
        if character == '"' {
            is_in_quotes = !is_in_quotes;
        }
        !is_in_quotes && character == char::from(delimiter)
    });
    fields.map(|field| fold_name(field.trim().trim_matches('"'))).filter(|name| !name.is_empty()).collect()
}
