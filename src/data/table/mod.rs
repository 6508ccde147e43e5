//! Rows from a user's file, in any of the usual formats. Each row remembers its place, for messages.

mod delimited;
mod json;
mod parquet;
mod size;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use size::{Allowance, FEWER_ROWS, Size};

use crate::util::available;
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::limits;
use crate::util::monitor::Monitor;
use crate::util::text::{decode, fold_name, read_decompressed};

/// A file's rows: at least one.
pub struct Table {
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone)]
pub struct Row {
    pub location: RowLocation,
    fields: Map<String, Value>,
}

#[derive(Debug, Clone)]
pub struct RowLocation {
    file: Arc<Path>,
    /// `None` in a file that is not text.
    line: Option<usize>,
    /// Where rows have no line of their own.
    index: Option<usize>,
}

impl fmt::Display for RowLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        match (self.line, self.index) {
            (Some(line), Some(index)) => write!(f, ", line {line} (row {})", index + 1),
            (Some(line), None) => write!(f, ", line {line}"),
            (None, index) => index.map_or(Ok(()), |index| write!(f, ", row {}", index + 1)),
        }
    }
}

/// A file's text, which gives the places of ascending byte offsets in one pass.
struct Lines<'a> {
    file: Arc<Path>,
    text: &'a str,
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    fn new(path: &Path, text: &'a str) -> Self {
        Self { file: path.into(), text, offset: 0, line: 1 }
    }

    fn place(&mut self, offset: usize) -> RowLocation {
        self.line += self.text.as_bytes()[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = offset;
        RowLocation { file: Arc::clone(&self.file), line: Some(self.line), index: None }
    }

    /// That of a slice of the text.
    fn place_of(&mut self, part: &str) -> RowLocation {
        self.place(part.as_ptr().addr() - self.text.as_ptr().addr())
    }
}

/// Each paragraph of plain text, as a row with `text`.
fn paragraphs(path: &Path, text: &str, allowance: &Allowance) -> Result<Vec<Row>> {
    let is_blank = |line: &&str| line.trim().is_empty();
    let mut count = 0;
    let mut follows_blank = true;
    for line in text.lines() {
        count += u64::from(follows_blank && !is_blank(&line));
        follows_blank = is_blank(&line);
    }
    allowance.check(Size { rows: count, containers: 0, values: count, text_bytes: text.len() as u64 })?;

    let mut places = Lines::new(path, text);
    let mut lines = text.lines();
    let mut rows = Vec::new();
    while let Some(first) = lines.find(|line| !is_blank(line)) {
        let mut paragraph = first.to_owned();
        for line in lines.by_ref().take_while(|line| !is_blank(line)) {
            paragraph.extend(["\n", line]);
        }
        let fields = Map::from_iter([("text".to_owned(), paragraph.into())]);
        rows.push(Row { location: places.place_of(first), fields });
    }
    Ok(rows)
}

fn text_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 1,
    }
}

impl Table {
    /// `wanted` are the columns that the caller may ask for. They tell a table's header from any title above it.
    pub fn read(path: &Path, wanted: &[&str], monitor: &dyn Monitor) -> Result<Self> {
        Self::read_for_setting(None, path, wanted, monitor)
    }

    /// As [`Self::read`], for the file that the setting `key` names.
    pub fn read_for_setting(key: Option<&str>, path: &Path, wanted: &[&str], monitor: &dyn Monitor) -> Result<Self> {
        const FORMATS: &str = "save the rows as .jsonl, .json, .csv, .tsv or .parquet";
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let extension = name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default();
        let allowance = &Allowance::new(path, key)?;
        let bytes = read_decompressed(path)?;
        let rows = if bytes.starts_with(b"PAR1") || (extension == "parquet" && !bytes.is_empty()) {
            parquet::read(path, bytes, allowance)?
        } else if bytes.starts_with(b"PK\x03\x04") {
            return Err(Error::input(path.display(), "this is a workbook or a ZIP archive", FORMATS));
        } else {
            // Decoding the text and tidying a CSV file each copy it, before its rows can be counted.
            available::check(path.display(), "reading its text", 3.0 * bytes.len() as f64, FEWER_ROWS)?;
            let (text, guess) = decode(path, bytes)?;
            guess.iter().for_each(|guess| monitor.warning(guess));
            match (extension, text.trim_start().chars().next()) {
                (_, None) => Vec::new(),
                ("csv", _) => delimited::read(path, &text, b',', wanted, allowance, monitor)?,
                ("tsv", _) => delimited::read(path, &text, b'\t', wanted, allowance, monitor)?,
                ("jsonl" | "ndjson" | "json", _) => json::read(path, &text, allowance)?,
                _ if json::begins(&text) => json::read(path, &text, allowance)?,
                _ if delimited::begins(&text, wanted) => {
                    delimited::read(path, &text, b'\t', wanted, allowance, monitor)?
                }
                ("txt" | "md", _) => paragraphs(path, &text, allowance)?,
                _ => return Err(Error::input(path.display(), "the file's format is not recognised", FORMATS)),
            }
        };
        if rows.is_empty() {
            return Err(Error::input(path.display(), "the file has no rows", "add rows, or give another file"));
        }
        for row in &rows {
            let remedy = "cut it into shorter rows; in a table, look for an unclosed quote";
            limits::check(&row.location, "the row", row.bytes(), limits::MAX_ROW_BYTES, remedy)?;
        }
        Ok(Self { rows })
    }

    /// The first of `candidates` that is a column. `key` is the setting by which the user can name another.
    pub fn find_column<'a>(&self, candidates: &[&'a str], key: &str) -> Result<&'a str> {
        let found = candidates.iter().find(|name| self.rows.iter().any(|row| row.get(name).is_some()));
        found.copied().ok_or_else(|| {
            let first = &self.rows[0];
            let columns: Vec<&String> = first.fields.keys().collect();
            let problem = format!("there is no column `{}`", candidates.join("` or `"));
            Error::input(
                &first.location,
                problem,
                format!("name the column with {key}: {}", did_you_mean(candidates[0], &columns)),
            )
        })
    }
}

impl Row {
    /// One that is in no file. `name` stands for its place.
    pub fn new(name: &str, fields: Map<String, Value>) -> Self {
        Self { location: RowLocation { file: Path::new(name).into(), line: None, index: None }, fields }
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    fn bytes(&self) -> u64 {
        self.fields.values().map(text_bytes).sum()
    }

    /// A column by its name, or else by a name that differs only in letter case and surrounding spaces.
    pub fn get(&self, column: &str) -> Option<&Value> {
        let loosely = || {
            let column = fold_name(column);
            self.fields.iter().find(|(name, _)| fold_name(name) == column)
        };
        self.fields.get(column).or_else(|| loosely().map(|(_, value)| value))
    }

    /// A column as text, which may be empty. Numbers and booleans count as text.
    pub fn text(&self, column: &str) -> Result<String> {
        let fault = |problem: &str, remedy| Err(Error::input(&self.location, format!("`{column}` {problem}"), remedy));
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
    pub fn non_blank_text(&self, column: &str) -> Result<String> {
        let text = self.text(column)?;
        if text.trim().is_empty() {
            return Err(Error::input(
                &self.location,
                format!("`{column}` is empty"),
                "give it a value, or remove the row",
            ));
        }
        Ok(text)
    }
}
