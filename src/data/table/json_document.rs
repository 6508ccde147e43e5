//! Finds the rows in one JSON document: a list, any `orient` of pandas, or the reply of a web service.
//!
//! The document stays text, and only one row at a time is parsed.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::builder::TableBuilder;
use super::grid::{GridReader, Record};
use super::location::{LineCounter, RowLocation};
use crate::data::messages::holds_turns;
use crate::util::error::{Error, Result};
use crate::util::text::{diagnose_paste_artifact, is_same_name};

pub const HELP: &str = "write one whole object like {\"text\": \"...\"} on each line, or one JSON array of them";

/// The names under which services list their rows. They decide only where a document has several lists.
const USUAL_LIST_NAMES: [&str; 8] = ["data", "rows", "records", "results", "items", "examples", "value", "hits.hits"];
/// How many objects may lie around the list of rows.
const MAX_WRAPPER_DEPTH: usize = 3;

/// A key of an object, with its value as JSON text.
struct Entry<'a> {
    name: String,
    json: &'a str,
}

/// Reads the rows of a `document`, which is valid JSON. `is_one_line_of_jsonl` makes a lone object more likely a row.
pub fn read_rows(
    document: &str,
    is_one_line_of_jsonl: bool,
    line_counter: &mut LineCounter,
    builder: &mut TableBuilder,
) -> Result<()> {
    if document.starts_with('[') {
        return read_list(document, None, line_counter, builder);
    }
    let top_level = entries(document);
    let expected_columns = builder.options.expected_columns;
    let is_field_of_row = |entry: &Entry| {
        let is_expected = is_one_line_of_jsonl || expected_columns.iter().any(|name| is_same_name(name, &entry.name));
        (is_expected && is_scalar(entry.json)) || is_list_of_turns(entry.json)
    };
    if !top_level.iter().any(is_field_of_row) {
        if read_pandas_columns(&top_level, builder)? {
            return Ok(());
        }
        let value_of = |name: &str| top_level.iter().find(|entry| entry.name == name).map(|entry| entry.json);
        if let Some(data) = value_of("data").filter(|data| data.starts_with('['))
            && let Some(Value::Array(names)) = value_of("columns").and_then(|names| serde_json::from_str(names).ok())
            && names.iter().all(|name| name.is_string() || name.is_number())
        {
            let names = names.iter().map(|name| name.as_str().map_or_else(|| name.to_string(), str::to_owned));
            return read_list(data, Some(names.collect()), line_counter, builder);
        }
        let lists = find_lists(&top_level, MAX_WRAPPER_DEPTH);
        if !lists.is_empty() {
            let names: Vec<String> = lists.iter().map(|list| list.name.clone()).collect();
            let chosen = builder.choose_part(&names, &USUAL_LIST_NAMES)?;
            return read_list(lists[chosen].json, None, line_counter, builder);
        }
    }
    push_object(document, line_counter.location_of(document), builder)
}

/// Parses an object as a row, or records it as bad.
pub fn push_object(json: &str, location: RowLocation, builder: &mut TableBuilder) -> Result<()> {
    let problem = match serde_json::from_str(json) {
        Ok(Value::Object(mut fields)) => {
            if fields.values().any(is_huge_float) {
                for Entry { name, json } in entries(json) {
                    keep_long_integer(json, &mut fields[&name]);
                }
            }
            return builder.push(location, fields);
        }
        Ok(_) => "the row is not a JSON object".to_owned(),
        Err(cause) => {
            let reason = match diagnose_paste_artifact(json) {
                Some(diagnosis) => diagnosis.to_owned(),
                None if json.trim_end().ends_with("},") => "a comma follows it".to_owned(),
                None => cause.to_string().replace("line 1 column", "column"),
            };
            format!("the row is not valid JSON: {reason}")
        }
    };
    builder.bad_rows.push(Error::input(location, problem, HELP));
    Ok(())
}

fn is_huge_float(value: &Value) -> bool {
    value.is_f64() && value.as_f64().is_some_and(|number| number.abs() > 9e18)
}

/// Replaces an integer of more than 64 bits by its digits as text, since as a float it would lose the last of them.
fn keep_long_integer(json: &str, value: &mut Value) {
    if is_huge_float(value) && !json.contains(['.', 'e', 'E']) {
        *value = json.into();
    }
}

/// Reads a list of objects, of texts, of conversations, or of lists whose columns may have `names`.
fn read_list(
    list: &str,
    names: Option<Vec<String>>,
    line_counter: &mut LineCounter,
    builder: &mut TableBuilder,
) -> Result<()> {
    let items = items(list);
    let first = items.first().copied().unwrap_or_default();
    let mut location_of = |index: usize, json: &str| line_counter.location_of(json).with_row(index);
    if first.starts_with('[') && !is_list_of_turns(first) {
        let mut grid = match names {
            Some(names) => GridReader::with_names(names, builder),
            None => GridReader::new(None, builder),
        };
        for (index, json) in items.into_iter().enumerate() {
            let location = location_of(index, json);
            let cells = serde_json::from_str(json)
                .map_err(|_| Error::input(&location, "the row is not a list, as the first row is", HELP))?;
            grid.push(Record { location, cells, quote_problem: None })?;
        }
        return grid.finish();
    }
    for (index, json) in items.into_iter().enumerate() {
        let location = location_of(index, json);
        match (first.bytes().next(), json.bytes().next()) {
            (Some(b'"'), Some(b'"')) => push_object(&format!("{{\"text\":{json}}}"), location, builder)?,
            (Some(b'['), Some(b'[')) => push_object(&format!("{{\"messages\":{json}}}"), location, builder)?,
            _ => push_object(json, location, builder)?,
        }
    }
    Ok(())
}

/// Reads an object of columns that are lists or objects, or of rows by their index. Returns `false` if it is neither.
fn read_pandas_columns(top_level: &[Entry], builder: &mut TableBuilder) -> Result<bool> {
    let is_index = |entries: &[Entry]| entries.iter().all(|entry| entry.name.parse::<i64>().is_ok());
    let Some(first) = top_level.first() else { return Ok(false) };
    let columns: Vec<Vec<&str>>;
    if top_level.iter().all(|entry| entry.json.starts_with('{')) {
        let inner = entries(first.json);
        let has_numbered_keys = is_index(top_level) || is_index(&inner);
        let has_same_keys =
            |entry: &Entry| entries(entry.json).iter().map(|cell| &cell.name).eq(inner.iter().map(|cell| &cell.name));
        // Objects without such keys may just as well lie around a list of rows.
        if !has_numbered_keys && (top_level.len() == 1 || !find_lists(top_level, MAX_WRAPPER_DEPTH).is_empty()) {
            return Ok(false);
        }
        if (!is_index(top_level) || is_index(&inner)) && !top_level.iter().all(has_same_keys) {
            return Ok(false);
        }
        // If the keys do not tell which level is the index, it is the one with more of them.
        let is_by_row =
            if is_index(top_level) == is_index(&inner) { top_level.len() > inner.len() } else { is_index(top_level) };
        if is_by_row {
            for (index, entry) in top_level.iter().enumerate() {
                push_object(entry.json, builder.file.location.with_row(index), builder)?;
            }
            return Ok(true);
        }
        columns =
            top_level.iter().map(|entry| entries(entry.json).into_iter().map(|cell| cell.json).collect()).collect();
    } else if top_level.iter().all(|entry| entry.json.starts_with('[')) && !top_level.iter().all(is_list_of_rows) {
        columns = top_level.iter().map(|entry| items(entry.json)).collect();
        let is_split_orient = top_level.iter().any(|entry| entry.name == "columns");
        if is_split_orient || columns.iter().any(|column| column.len() != columns[0].len()) {
            return Ok(false);
        }
    } else {
        return Ok(false);
    }

    for index in 0..columns[0].len() {
        let location = builder.file.location.with_row(index);
        let parse_cell = |(entry, column): (&Entry, &Vec<&str>)| {
            let mut value = serde_json::from_str(column[index]).map_err(|cause| {
                Error::input(&location, format!("`{}` is not valid JSON: {cause}", entry.name), HELP)
            })?;
            keep_long_integer(column[index], &mut value);
            Ok((entry.name.clone(), value))
        };
        let fields: Result<Map<String, Value>> = top_level.iter().zip(&columns).map(parse_cell).collect();
        if let Some(fields) = builder.bad_rows.keep_ok(fields) {
            builder.push(location, fields)?;
        }
    }
    Ok(true)
}

/// Returns the lists of rows within an object, with names such as `hits.hits`.
fn find_lists<'a>(object: &[Entry<'a>], depth: usize) -> Vec<Entry<'a>> {
    let mut lists = Vec::new();
    for entry in object {
        if is_list_of_rows(entry) {
            lists.push(Entry { name: entry.name.clone(), json: entry.json });
        } else if depth > 1 {
            for Entry { name, json } in find_lists(&entries(entry.json), depth - 1) {
                lists.push(Entry { name: format!("{}.{name}", entry.name), json });
            }
        }
    }
    lists
}

fn is_list_of_rows(entry: &Entry) -> bool {
    entry.json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', '[']))
}

fn is_list_of_turns(json: &str) -> bool {
    let Some(rest) = json.strip_prefix('[') else { return false };
    let first_item = serde_json::Deserializer::from_str(rest).into_iter::<Value>().next();
    matches!(first_item, Some(Ok(item)) if holds_turns(&Value::Array(vec![item.clone()])))
}

fn is_scalar(json: &str) -> bool {
    !json.starts_with(['{', '['])
}

/// Returns the entries of an object in their order, or none if `json` is something else.
fn entries(json: &str) -> Vec<Entry<'_>> {
    let object: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    let mut entries: Vec<Entry> = object.into_iter().map(|(name, value)| Entry { name, json: value.get() }).collect();
    entries.sort_by_key(|entry| entry.json.as_ptr());
    entries
}

/// Returns the items of a list as JSON text.
fn items(json: &str) -> Vec<&str> {
    let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
    items.into_iter().map(RawValue::get).collect()
}
