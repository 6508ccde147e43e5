//! JSON: one array of objects, or objects one after another, usually each on its line.

use std::collections::HashMap;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Allowance, Lines, Row, RowLocation, Size};
use crate::util::error::{Error, Result};
use crate::util::text::diagnose_paste_artifact;

const REMEDY: &str = "write one whole object like {\"text\": \"...\"} on each line, or one JSON array of them";

/// Whether text of no known format is JSON, and not prose that opens with a bracket.
pub fn begins(text: &str) -> bool {
    let marks: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    marks == "{\"" || marks == "[{"
}

/// Counts the punctuation outside of strings. Text that is not valid JSON is left for the parser to refuse.
pub fn size(text: &str) -> Size {
    let row_depth = usize::from(text.trim_start().starts_with('['));
    let mut size = Size { text_bytes: text.len() as u64, ..Size::default() };
    let mut depth = 0usize;
    let mut is_in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => _ = bytes.next(),
            _ if is_in_string => {}
            b'{' | b'[' => {
                size.rows += u64::from(depth == row_depth);
                size.containers += u64::from(depth > row_depth);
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

pub fn read(path: &Path, text: &str, allowance: &Allowance) -> Result<Vec<Row>> {
    allowance.check(size(text))?;
    let (mut lines, first) = (Lines::new(path, text), text.trim_start().lines().next().unwrap_or_default().trim());
    let invalid = |cause: serde_json::Error| {
        let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
        let problem =
            diagnose_paste_artifact(line).map_or_else(|| format!("it is not valid JSON: {cause}"), str::to_owned);
        Error::input(format!("{}, line {}", path.display(), cause.line()), problem, REMEDY)
    };
    if first.starts_with('[') {
        let rows: Vec<&RawValue> = serde_json::from_str(text).map_err(invalid)?;
        let rows = rows.into_iter().map(RawValue::get).enumerate();
        rows.map(|(index, json)| parse(json, RowLocation { index: Some(index), ..lines.place_of(json) })).collect()
    } else if first == "{" {
        let rows = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        rows.map(|row| row.map(RawValue::get).map_err(invalid).and_then(|json| parse(json, lines.place_of(json))))
            .collect()
    } else {
        // Files that were joined end to end may have a byte order mark in the middle.
        let rows = text.lines().map(|line| line.trim_start_matches('\u{feff}')).filter(|line| !line.trim().is_empty());
        rows.map(|json| parse(json, lines.place_of(json))).collect()
    }
}

/// Turns an integer of more than 64 bits into text, where a float would lose its last digits.
fn keep_long_integers(json: &str, fields: &mut Map<String, Value>) {
    let is_long = |value: &Value| value.is_f64() && value.as_f64().is_some_and(|number| number.abs() > 9e18);
    if !fields.values().any(is_long) {
        return;
    }
    let written: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    for (name, value) in fields.iter_mut().filter(|(_, value)| is_long(value)) {
        if let Some(digits) = written.get(name).map(|raw| raw.get()).filter(|text| !text.contains(['.', 'e', 'E'])) {
            *value = digits.into();
        }
    }
}

fn parse(json: &str, place: RowLocation) -> Result<Row> {
    let problem = match (serde_json::from_str(json), diagnose_paste_artifact(json)) {
        (Ok(Value::Object(mut fields)), _) => {
            keep_long_integers(json, &mut fields);
            return Ok(Row { location: place, fields });
        }
        (Ok(_), _) => "the row is not a JSON object".into(),
        (Err(_), Some(mark)) => format!("the row is not valid JSON: {mark}"),
        (Err(_), None) if json.trim_end().ends_with("},") => "the row is not valid JSON: a comma follows it".into(),
        (Err(cause), None) => format!("the row is not valid JSON: {cause}").replace("line 1 column", "column"),
    };
    Err(Error::input(place, problem, REMEDY))
}
