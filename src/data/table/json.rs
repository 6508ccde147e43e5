//! Reads JSON: one array of objects, or objects one after another, usually each on its own line (JSONL).

use std::collections::HashMap;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::location::{LineCounter, RowLocation};
use super::memory::{MemoryBudget, TableSize};
use super::row::Row;
use crate::util::error::{Error, Result};
use crate::util::text::diagnose_paste_artifact;

const HELP: &str = "write one whole object like {\"text\": \"...\"} on each line, or one JSON array of them";
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Returns whether text of no known format is JSON, and not prose that opens with a bracket.
pub fn looks_like_json(text: &str) -> bool {
    let first_two: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    first_two == "{\"" || first_two == "[{"
}

pub fn read_rows(path: &Path, text: &str, budget: &MemoryBudget) -> Result<Vec<Row>> {
    budget.check(measure(text))?;
    let mut line_counter = LineCounter::new(path, text);
    let mut rows = Vec::new();
    let first_line = text.trim_start().lines().next().unwrap_or_default().trim();
    if first_line.starts_with('[') {
        let array: Vec<&RawValue> = serde_json::from_str(text).map_err(|cause| syntax_error(path, text, cause))?;
        for (index, element) in array.into_iter().enumerate() {
            let location = RowLocation { index: Some(index), ..line_counter.location_of(element.get()) };
            rows.push(parse_row(element.get(), location)?);
        }
    } else if first_line == "{" {
        // The objects are pretty-printed, so each spans several lines.
        for object in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
            let json = object.map_err(|cause| syntax_error(path, text, cause))?.get();
            rows.push(parse_row(json, line_counter.location_of(json))?);
        }
    } else {
        for line in text.lines() {
            // Files that were joined end to end may have a byte order mark in the middle.
            let json = line.trim_start_matches(BYTE_ORDER_MARK);
            if !json.trim().is_empty() {
                rows.push(parse_row(json, line_counter.location_of(json))?);
            }
        }
    }
    Ok(rows)
}

/// Measures a table by counting the punctuation outside of strings. Invalid JSON is left for the parser to refuse.
pub fn measure(text: &str) -> TableSize {
    // The depth of nesting at which a bracket opens a row.
    let row_depth = if text.trim_start().starts_with('[') { 1 } else { 0 };
    let mut size = TableSize { text_bytes: text.len() as u64, ..TableSize::default() };
    let mut depth: usize = 0;
    let mut is_in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => {
                let _escaped = bytes.next();
            }
            _ if is_in_string => {}
            b'{' | b'[' => {
                size.rows += u64::from(depth == row_depth);
                size.containers += u64::from(depth > row_depth);
                // This counts the first entry, and the commas count the others.
                size.values += u64::from(depth >= row_depth);
                depth += 1;
            }
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' if depth > row_depth => size.values += 1,
            _ => {}
        }
    }
    size
}

fn parse_row(json: &str, location: RowLocation) -> Result<Row> {
    match serde_json::from_str(json) {
        Ok(Value::Object(mut fields)) => {
            keep_long_integers(json, &mut fields);
            Ok(Row { location, fields })
        }
        Ok(_) => Err(Error::input(location, "the row is not a JSON object", HELP)),
        Err(cause) => {
            let reason = match diagnose_paste_artifact(json) {
                Some(diagnosis) => diagnosis.to_owned(),
                None if json.trim_end().ends_with("},") => "a comma follows it".to_owned(),
                None => cause.to_string().replace("line 1 column", "column"),
            };
            Err(Error::input(location, format!("the row is not valid JSON: {reason}"), HELP))
        }
    }
}

/// Replaces each integer of more than 64 bits by its digits as text, since as a float it would lose the last of them.
fn keep_long_integers(json: &str, fields: &mut Map<String, Value>) {
    let is_huge_float = |value: &Value| value.is_f64() && value.as_f64().is_some_and(|number| number.abs() > 9e18);
    if !fields.values().any(is_huge_float) {
        return;
    }
    let raw_fields: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    for (name, value) in fields {
        if is_huge_float(value)
            && let Some(raw) = raw_fields.get(name)
            && !raw.get().contains(['.', 'e', 'E'])
        {
            *value = raw.get().into();
        }
    }
}

/// Returns the error for a syntax error in a file that is parsed whole.
fn syntax_error(path: &Path, text: &str, cause: serde_json::Error) -> Error {
    let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
    let problem = match diagnose_paste_artifact(line) {
        Some(diagnosis) => diagnosis.to_owned(),
        None => format!("it is not valid JSON: {cause}"),
    };
    Error::input(format!("{}, line {}", path.display(), cause.line()), problem, HELP)
}
