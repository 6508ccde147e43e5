//! Rows from JSONL, JSON, CSV and TSV files, gzipped or not. Each row remembers its place, for messages.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::error::{Error, Result, suggest};
use crate::files::{is_gzip, read_text};

/// A file's rows: at least one.
pub struct Table {
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone)]
pub struct Row {
    pub place: Place,
    fields: Map<String, Value>,
}

#[derive(Debug, Clone)]
pub struct Place {
    file: Arc<Path>,
    line: usize,
    /// In a JSON array, whose rows may all be on one line.
    index: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)?;
        self.index.map_or(Ok(()), |index| write!(f, " (row {})", index + 1))
    }
}

impl Table {
    pub fn read(path: &Path) -> Result<Self> {
        let (text, file) = (read_text(path)?, Arc::<Path>::from(path));
        let unpacked = if is_gzip(path) { path.with_extension("") } else { path.to_owned() };
        let extension = unpacked.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let rows = match (&extension[..], text.trim_start().chars().next()) {
            (_, None) => Vec::new(),
            ("csv" | "tsv", _) => delimited(&text, &file, if extension == "tsv" { b'\t' } else { b',' })?,
            (_, Some('[')) if extension != "jsonl" => json_array(&text, &file)?,
            ("jsonl" | "ndjson" | "json", _) | (_, Some('{')) => json_lines(&text, &file)?,
            _ => {
                let remedy = "save the rows as .jsonl, .json, .csv or .tsv";
                return Err(Error::input(path.display(), "the file's format is not recognised", remedy));
            }
        };
        if rows.is_empty() {
            return Err(Error::input(path.display(), "the file has no rows", "add rows, or give another file"));
        }
        Ok(Self { rows })
    }

    /// The first of `candidates` that is a column. `key` is the setting by which the user can name another.
    pub fn column<'a>(&self, candidates: &[&'a str], key: &str) -> Result<&'a str> {
        let found = candidates.iter().find(|name| self.rows.iter().any(|row| row.get(name).is_some()));
        found.copied().ok_or_else(|| {
            let first = &self.rows[0];
            let columns: Vec<&String> = first.fields.keys().collect();
            let problem = format!("there is no column `{}`", candidates.join("` or `"));
            Error::input(
                &first.place,
                problem,
                format!("name the column with {key}: {}", suggest(candidates[0], &columns)),
            )
        })
    }
}

impl Row {
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// A column by its name, or else by a name that differs only in letter case and surrounding spaces.
    pub fn get(&self, column: &str) -> Option<&Value> {
        let loosely =
            || self.fields.iter().find(|(name, _)| name.trim().to_lowercase() == column.trim().to_lowercase());
        self.fields.get(column).or_else(|| loosely().map(|(_, value)| value))
    }

    /// A column as text, which may be empty. Numbers and booleans count as text.
    pub fn text(&self, column: &str) -> Result<String> {
        let fault = |problem: &str, remedy| Err(Error::input(&self.place, format!("`{column}` {problem}"), remedy));
        match self.get(column) {
            Some(Value::String(text)) => Ok(text.clone()),
            // Tools that have one number type write the label 1 as 1.0.
            Some(Value::Number(number)) if number.is_f64() => Ok(number.as_f64().unwrap_or_default().to_string()),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(value.to_string()),
            Some(Value::Array(_) | Value::Object(_)) => fault("holds a list or an object", "make it text or a number"),
            Some(Value::Null) => fault("is null", "give it a value, or remove the row"),
            None => fault("is missing from this row", "add it, or remove the row"),
        }
    }

    /// A column as text that is not blank.
    pub fn filled(&self, column: &str) -> Result<String> {
        let text = self.text(column)?;
        if text.trim().is_empty() {
            return Err(Error::input(
                &self.place,
                format!("`{column}` is empty"),
                "give it a value, or remove the row",
            ));
        }
        Ok(text)
    }

    fn parse(json: &str, place: Place, remedy: &str) -> Result<Self> {
        match serde_json::from_str(json) {
            Ok(Value::Object(fields)) => Ok(Self { place, fields }),
            Ok(_) => Err(Error::input(place, "the row is not a JSON object", remedy)),
            Err(cause) => {
                let cause = cause.to_string().replace("line 1 column", "column");
                Err(Error::input(place, format!("the row is not valid JSON: {cause}"), remedy))
            }
        }
    }
}

fn json_lines(text: &str, file: &Arc<Path>) -> Result<Vec<Row>> {
    const REMEDY: &str =
        "write one whole object like {\"text\": \"...\"} on each line, or one JSON array of them in a .json file";
    let lines = (1..).zip(text.lines()).filter(|(_, json)| !json.trim().is_empty());
    lines.map(|(line, json)| Row::parse(json, Place { file: Arc::clone(file), line, index: None }, REMEDY)).collect()
}

fn json_array(text: &str, file: &Arc<Path>) -> Result<Vec<Row>> {
    const REMEDY: &str = "write one JSON array of objects like {\"text\": \"...\"}";
    let rows: Vec<&RawValue> = serde_json::from_str(text)
        .map_err(|cause| Error::input(file.display(), format!("it is not valid JSON: {cause}"), REMEDY))?;
    let mut lines = LineCounter::new(text);
    let rows = rows.into_iter().enumerate().map(|(index, row)| {
        let line = lines.at(row.get().as_ptr().addr() - text.as_ptr().addr());
        Row::parse(row.get(), Place { file: Arc::clone(file), line, index: Some(index) }, REMEDY)
    });
    rows.collect()
}

fn delimited(text: &str, file: &Arc<Path>, by_name: u8) -> Result<Vec<Row>> {
    // The reader lets an unclosed quote swallow the rest of the file. It then swallows this last record too.
    const END: &str = "\u{1}end of file";
    let first_line = text.trim_start().lines().next().unwrap_or_default();
    let unquoted: String = first_line.split('"').step_by(2).collect();
    let delimiter = [b'\t', b';', b','].into_iter().max_by_key(|&mark| unquoted.matches(char::from(mark)).count());
    // A header of one column shows no delimiter, so the file's name decides.
    let delimiter = delimiter.filter(|&mark| unquoted.contains(char::from(mark))).unwrap_or(by_name);

    let text = format!("{text}\n{END}");
    let reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut lines, mut header, mut rows) = (LineCounter::new(&text), None::<csv::StringRecord>, Vec::new());
    for record in reader.into_records() {
        let record = record.map_err(|cause| Error::input(file.display(), cause, "save the file as CSV again"))?;
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        let place = Place { file: Arc::clone(file), line: lines.at(start), index: None };
        match record.iter().next_back() {
            Some(END) => break,
            Some(last) if last.ends_with(END) => {
                return Err(Error::input(
                    place,
                    "a quote is opened and never closed",
                    "close it, and write a quote within a value as \"\"",
                ));
            }
            _ if record.iter().all(|field| field.trim().is_empty()) => continue,
            _ => {}
        }
        let Some(header) = &header else {
            let names: Vec<&str> = record.iter().map(str::trim).filter(|name| !name.is_empty()).collect();
            if let Some((_, name)) = names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
                return Err(Error::input(
                    place,
                    format!("the header names `{name}` twice"),
                    "give each column its own name",
                ));
            }
            header = Some(record);
            continue;
        };
        if record.len() != header.len() {
            let problem = format!("the row has {} fields, but the header has {}", record.len(), header.len());
            let remedy = format!(
                "put quotes around a value that holds {:?}, and keep the header on the first line",
                char::from(delimiter)
            );
            return Err(Error::input(place, problem, remedy));
        }
        let fields = header
            .iter()
            .zip(&record)
            .map(|(name, value)| (name.trim().to_owned(), value.replace("\r\n", "\n").into()));
        rows.push(Row { place, fields: fields.collect() });
    }
    Ok(rows)
}

/// Turns ascending byte offsets into line numbers in one pass.
struct LineCounter<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl<'a> LineCounter<'a> {
    fn new(text: &'a str) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: 1 }
    }

    fn at(&mut self, offset: usize) -> usize {
        self.line += self.text[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = offset;
        self.line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, content: &str) -> Result<Vec<(String, String)>> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), content).unwrap();
        let table = Table::read(&folder.path().join(name))?;
        table.rows.iter().map(|row| Ok((row.filled("text")?, row.filled("label")?))).collect()
    }

    #[test]
    fn every_format_gives_the_same_rows() {
        for (name, content) in [
            ("a.jsonl", "{\"text\": \"a, \\\"b\\\"\\nc\", \"label\": 1}\r\n\r\n{\"label\": 2.0, \"text\": \"é\"}"),
            (
                "a.json",
                "\u{feff} [{\"text\": \"a, \\\"b\\\"\\nc\", \"label\": \"1\"},\n{\"Text \": \"é\", \"label\": 2}]",
            ),
            ("a.csv", "text,label\r\n\"a, \"\"b\"\"\r\nc\",1\r\n,\r\né,2\r\n"),
            ("a.CSV", "\u{feff}Label ; Text\n1;\"a, \"\"b\"\"\nc\"\n\n2;é"),
            ("a.tsv", "text\tlabel\n\"a, \"\"b\"\"\nc\"\t1\né\t2\n"),
        ] {
            let expected = [("a, \"b\"\nc".to_owned(), "1".to_owned()), ("é".to_owned(), "2".to_owned())];
            assert_eq!(read(name, content).unwrap(), expected, "{name}");
        }
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        for (name, content, expected) in [
            ("a.jsonl", "{\"text\": \"a\", \"label\": 1}\n\n{\"text\": ", "line 3: the row is not valid JSON"),
            ("a.jsonl", "{\"text\": \"a\", \"label\": 1}\n[1]", "line 2: the row is not a JSON object"),
            ("a.json", "[\n{\"text\": \"a\", \"label\": 1},\n{\"text\": \"b\"}]", "line 3 (row 2): `label` is missing"),
            ("a.csv", "text,label\r\na,1\r\n\r\nb,c,2\r\n", "line 4: the row has 3 fields"),
            ("a.csv", "label,text\n1,a\n2,\"b\n3,c\n", "line 3: a quote is opened and never closed"),
            ("a.csv", "text,label\na, \n", "line 2: `label` is empty"),
            ("a.csv", "text,label,text\na,1,b\n", "line 1: the header names `text` twice"),
            ("a.csv", "text,label\n", "the file has no rows"),
            ("a.xlsx", "PK", "format is not recognised"),
        ] {
            let message = read(name, content).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(expected), "{message}");
        }
    }
}
