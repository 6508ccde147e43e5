//! JSON: one array of objects, or objects one after another, usually each on its line.

use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use super::{Lines, Place, Row};
use crate::error::{Error, Result};
use crate::text::stray_mark;

const REMEDY: &str = "write one whole object like {\"text\": \"...\"} on each line, or one JSON array of them";

/// Whether text of no known format is JSON, and not prose that opens with a bracket.
pub fn begins(text: &str) -> bool {
    let marks: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    marks == "{\"" || marks == "[{"
}

pub fn read(path: &Path, text: &str) -> Result<Vec<Row>> {
    let (mut lines, first) = (Lines::new(path, text), text.trim_start().lines().next().unwrap_or_default().trim());
    let invalid = |cause: serde_json::Error| {
        let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
        let problem = stray_mark(line).map_or_else(|| format!("it is not valid JSON: {cause}"), str::to_owned);
        Error::input(format!("{}, line {}", path.display(), cause.line()), problem, REMEDY)
    };
    if first.starts_with('[') {
        let rows: Vec<&RawValue> = serde_json::from_str(text).map_err(invalid)?;
        let rows = rows.into_iter().map(RawValue::get).enumerate();
        rows.map(|(index, json)| parse(json, Place { index: Some(index), ..lines.place_of(json) })).collect()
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

fn parse(json: &str, place: Place) -> Result<Row> {
    let problem = match (serde_json::from_str(json), stray_mark(json)) {
        (Ok(Value::Object(fields)), _) => return Ok(Row { place, fields }),
        (Ok(_), _) => "the row is not a JSON object".into(),
        (Err(_), Some(mark)) => format!("the row is not valid JSON: {mark}"),
        (Err(_), None) if json.trim_end().ends_with("},") => "the row is not valid JSON: a comma follows it".into(),
        (Err(cause), None) => format!("the row is not valid JSON: {cause}").replace("line 1 column", "column"),
    };
    Err(Error::input(place, problem, REMEDY))
}
