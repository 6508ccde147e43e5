//! CSV and its kin, as spreadsheets and people write them.

use std::collections::HashSet;
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder, StringRecord};

use super::{Allowance, Lines, Row, RowLocation, Size};
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::{diagnose_paste_artifact, fold_name};

/// Of two that do equally well, the later is taken.
const DELIMITERS: [u8; 4] = *b"|\t;,";
/// The header is among the first lines.
const SEARCHED_LINES: usize = 30;

/// Where a table begins, and what divides its fields.
struct Start {
    offset: usize,
    delimiter: u8,
}

/// Whether text of no known format has a header of several columns, one of them `wanted`, and not a sentence with commas.
pub fn begins(text: &str, wanted: &[&str]) -> bool {
    DELIMITERS.into_iter().any(|delimiter| {
        let names = names(text.lines().next().unwrap_or_default(), delimiter);
        let is_terse = delimiter == b'\t' || names.iter().all(|name| !name.contains([' ', '.']));
        is_terse && names.len() > 1 && wanted.iter().any(|wanted| names.contains(&fold_name(wanted)))
    })
}

fn names(line: &str, delimiter: u8) -> Vec<String> {
    let mut is_quoted = false;
    let ends_name = |c: char| {
        is_quoted ^= c == '"';
        !is_quoted && c == char::from(delimiter)
    };
    let names = line.split(ends_name).map(|name| fold_name(name.trim().trim_matches('"')));
    names.filter(|name| !name.is_empty()).collect()
}

/// The first line with the most `wanted` names, or else the first that has anything on it. A single name may be a
/// value in a row, so it displaces only a line with another number of fields.
fn find_header(text: &str, by_name: u8, wanted: &[&str]) -> Start {
    let wanted: HashSet<String> = wanted.iter().map(|name| fold_name(name)).collect();
    let offset = |line: &str| line.as_ptr().addr() - text.as_ptr().addr();
    let mut lines = text.lines().filter(|line| line.contains(char::is_alphanumeric)).take(SEARCHED_LINES).peekable();
    let declared = lines.next_if(|line| line.trim_start_matches('"').to_lowercase().starts_with("sep="));
    let declared = declared.and_then(|line| line.split_once('=')?.1.bytes().next()).filter(u8::is_ascii);
    let delimiters = declared.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter]);

    let candidates = lines.map(|line| {
        let rank = |delimiter: u8| {
            let (names, unquoted) = (names(line, delimiter), line.split('"').step_by(2).collect::<String>());
            let known = wanted.iter().filter(|name| names.contains(name)).count();
            // A header of one column shows no delimiter, so the file's name decides.
            (known, unquoted.matches(char::from(delimiter)).count(), delimiter == by_name)
        };
        let delimiter = delimiters.iter().copied().max_by_key(|&delimiter| rank(delimiter)).unwrap_or(by_name);
        (rank(delimiter).0, names(line, delimiter).len(), Start { offset: offset(line), delimiter })
    });
    let best = candidates
        .reduce(|best, other| if other.0 > best.0 && (other.0 > 1 || other.1 != best.1) { other } else { best });
    best.map_or(Start { offset: text.len(), delimiter: by_name }, |(.., start)| start)
}

/// The text without the spaces around its fields, which the reader would keep and which would hide a quote from it.
/// The reader also passes over a quote that is never closed or has text after it; here that gives its offset.
fn tidy(text: &str, delimiter: char) -> std::result::Result<String, (usize, &'static str)> {
    let (mut tidied, mut rest, ends) = (String::with_capacity(text.len()), text, [delimiter, '\r', '\n']);
    while !rest.is_empty() {
        // More than one space before an unquoted value may be the indentation of code.
        rest = match rest.trim_start_matches(' ') {
            bare if bare.starts_with('"') || rest.len() - bare.len() == 1 => bare,
            _ => rest,
        };
        let (offset, mut quoted) = (text.len() - rest.len(), 0);
        while rest[quoted..].starts_with('"') {
            quoted += 2 + rest[quoted + 1..].find('"').ok_or((offset, "a quote is opened and never closed"))?;
        }
        let end = rest[quoted..].find(ends).map_or(rest.len(), |end| quoted + end);
        let field = rest[..end].trim_end_matches(' ');
        if quoted > 0 && field.len() > quoted {
            return Err((offset, "text follows the quote that closes a value"));
        }
        let next = rest.len().min(end + 1);
        tidied.extend([field, &rest[end..next]]);
        rest = &rest[next..];
    }
    Ok(tidied)
}

/// Whether every line is a whole row of tab-separated fields, though a quote in one is not closed on that line.
fn has_stray_quotes(table: &str) -> bool {
    let lines = || table.lines().filter(|line| !line.trim().is_empty());
    let tabs = HashSet::<usize>::from_iter(lines().map(|line| line.matches('\t').count()));
    tabs.len() == 1 && !tabs.contains(&0) && lines().any(|line| tidy(line, '\t').is_err())
}

fn size(reader: &ReaderBuilder, table: &str) -> Size {
    let mut reader = reader.from_reader(table.as_bytes());
    let mut record = ByteRecord::new();
    let mut size = Size { text_bytes: table.len() as u64, ..Size::default() };
    let mut header_bytes = None;
    // Any error comes again when the rows are read.
    while reader.read_byte_record(&mut record).unwrap_or(false) {
        match header_bytes {
            _ if record.as_slice().is_empty() => {}
            None => header_bytes = Some(record.as_slice().len() as u64),
            Some(header_bytes) => {
                size.rows += 1;
                size.values += record.len() as u64;
                size.text_bytes += header_bytes;
            }
        }
    }
    size
}

pub fn read(
    path: &Path,
    text: &str,
    by_name: u8,
    wanted: &[&str],
    allowance: &Allowance,
    monitor: &dyn Monitor,
) -> Result<Vec<Row>> {
    let Start { offset, delimiter } = find_header(text, by_name, wanted);
    let (above, table) = text.split_at(offset);
    let (table, quoting) = match tidy(table, delimiter.into()) {
        _ if delimiter == b'\t' && has_stray_quotes(table) => (table.to_owned(), false),
        Ok(tidied) => (tidied, true),
        // Many programs write tabs between fields and no quoting at all, so a quote is then just text.
        Err(_) if delimiter == b'\t' => (table.to_owned(), false),
        Err((at, problem)) => {
            let remedy = "put the whole value in quotes, and write a quote within it as \"\"";
            return Err(Error::input(Lines::new(path, text).place(offset + at), problem, remedy));
        }
    };
    let whole = format!("{above}{table}");
    let mut lines = Lines::new(path, &whole);
    if let Some(title) =
        above.lines().find(|line| line.contains(char::is_alphanumeric) && !fold_name(line).contains("sep="))
    {
        let place = lines.place(offset);
        monitor.warning(&format!("{place}: this is taken as the header; {} above it is left out", excerpt(title)));
    }

    let mut reader = ReaderBuilder::new();
    reader.delimiter(delimiter).quoting(quoting).has_headers(false).flexible(true);
    allowance.check(size(&reader, &table))?;
    let (mut header, mut rows) = (None::<StringRecord>, Vec::new());
    for record in reader.from_reader(table.as_bytes()).into_records() {
        let record = record.map_err(|cause| Error::input(path.display(), cause, "save the file as CSV again"))?;
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let place = lines.place(whole.len() - table[start..].trim_start_matches(['\r', '\n']).len());
        match &header {
            _ if record.iter().all(|field| field.trim().is_empty()) => {}
            None => header = Some(check_header(record, &place)?),
            Some(header) if record.iter().map(|name| name.trim_matches(['\u{feff}', '"'])).eq(header) => {
                monitor.warning(&format!("{place}: the header is repeated, and left out"))
            }
            Some(header) => rows.push(row(header, &record, place, delimiter)?),
        }
    }
    check_no_total(&rows).map(|()| rows)
}

fn check_header(header: StringRecord, place: &RowLocation) -> Result<StringRecord> {
    let mut seen = HashSet::new();
    match header.iter().map(str::trim).find(|name| !name.is_empty() && !seen.insert(*name)) {
        Some(name) => {
            Err(Error::input(place, format!("the header names `{name}` twice"), "give each column its own name"))
        }
        None => Ok(header),
    }
}

/// Empty fields at the end, of the header or of the row, need not match.
fn row(header: &StringRecord, record: &StringRecord, place: RowLocation, delimiter: u8) -> Result<Row> {
    let is_spare = |of: &StringRecord, from: usize| of.iter().skip(from).all(|field| field.trim().is_empty());
    let named = (0..header.len()).rfind(|&column| !header[column].trim().is_empty()).map_or(0, |last| last + 1);
    if record.len() < named || !is_spare(record, named) {
        if let Some(mark) =
            diagnose_paste_artifact(&record[0]).filter(|_| record.len() == 1 && record[0].starts_with('`'))
        {
            return Err(Error::input(place, mark, "remove it"));
        }
        let problem = format!("the row has {} fields, but the header has {named}", record.len());
        let remedy = format!("name every column, and put quotes around a value that holds {:?}", char::from(delimiter));
        return Err(Error::input(place, problem, remedy));
    }
    let fields = header.iter().zip(record).take(named);
    let fields = fields.map(|(name, value)| (name.trim().to_owned(), value.replace("\r\n", "\n").into()));
    Ok(Row { location: place, fields: fields.collect() })
}

/// Refuses a last row that only adds up the others, since it would pass for an example.
fn check_no_total(rows: &[Row]) -> Result<()> {
    let [others @ .., last] = rows else { return Ok(()) };
    let number = |row: &Row, column: &str| row.fields[column].as_str()?.parse::<f64>().ok();
    let is_sum = |column: &String| {
        let sum: Option<f64> = others.iter().map(|row| number(row, column)).sum();
        sum.zip(number(last, column))
            .is_some_and(|(sum, own)| others.len() > 1 && (sum - own).abs() <= 1e-6 * sum.abs())
    };
    let is_called_total =
        |text: &str| ["total", "totals", "sum", "grand total"].contains(&fold_name(text).trim_end_matches(':'));
    if last.fields.values().filter_map(|value| value.as_str()).any(is_called_total) && last.fields.keys().any(is_sum) {
        return Err(Error::input(&last.location, "this is a row of totals, not an example", "remove it"));
    }
    Ok(())
}
