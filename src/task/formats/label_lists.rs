//! Reads the target of a `multi_label` task: a list, or text that lists labels as spreadsheets and pandas do.

use serde_json::Value;

use super::common::scalar_text;
use crate::data::{Row, Table, parse_embedded_json, python_json};
use crate::util::error::{Error, Result};
use crate::util::text::to_nfc;

/// The characters that may part the labels in a cell. The first that a column has is its separator.
const SEPARATORS: [char; 3] = ['|', ';', ','];

/// Returns the character that parts the labels in the texts of a column.
pub fn find_separator<'a>(texts: impl Iterator<Item = &'a str> + Clone) -> Option<char> {
    SEPARATORS
        .into_iter()
        .find(|&separator| texts.clone().any(|text| !text.starts_with('[') && text.contains(separator)))
}

pub fn separator_in(table: &Table, column: &str) -> Option<char> {
    let texts: Vec<String> = table.rows.iter().filter_map(|row| row.unpack().text(column).ok()).collect();
    find_separator(texts.iter().map(|text| text.trim()))
}

/// Returns the labels in a value, or `None` if it is no list of texts or numbers.
pub fn parse_label_list(value: &Value, separator: Option<char>) -> Option<Vec<String>> {
    let mut labels: Vec<String> = match &*parse_embedded_json(value) {
        Value::Array(items) => items.iter().map(scalar_text).collect::<Option<_>>()?,
        // Python writes a list with single quotes, which makes it a TOML array.
        Value::String(text) if text.trim_start().starts_with('[') => {
            let list: toml::Value = text.trim().parse().ok()?;
            list.as_array()?.iter().map(|label| Some(label.as_str()?.to_owned())).collect::<Option<_>>()?
        }
        Value::String(text) => text.split(separator.as_slice()).map(str::to_owned).collect(),
        other => vec![scalar_text(other)?],
    };
    labels = labels.iter().map(|label| to_nfc(label.trim())).filter(|label| !label.is_empty()).collect();
    Some(labels)
}

/// Returns a row's labels as a JSON list.
pub(super) fn read_target(row: &Row, column: &str, separator: Option<char>) -> Result<String> {
    let refuse = |problem: &str, help: &str| Err(Error::input(&row.location, format!("`{column}` {problem}"), help));
    let Some(value) = row.get(column).filter(|value| !value.is_null()) else {
        return refuse("has no value", "list the row's labels, or write [] if it has none");
    };
    let Some(labels) = parse_label_list(value, separator) else {
        return refuse("is no list of labels", r#"write it as in ["billing", "urgent"], or as in billing|urgent"#);
    };
    let is_flag = |label: &String| ["0", "1", "0.0", "1.0", "true", "false"].contains(&label.as_str());
    if labels.len() > 2 && labels.iter().all(is_flag) {
        return refuse("has a flag for each label", "list the names or the numbers of the labels that the row has");
    }
    Ok(format_labels(&labels))
}

pub fn format_labels(labels: &[impl AsRef<str>]) -> String {
    python_json::dumps(&labels.iter().map(AsRef::as_ref).collect())
}

/// Returns the labels of a target or a reply that is a JSON list. Any other text has none.
pub fn parse_labels(text: &str) -> Vec<String> {
    serde_json::from_str(text).unwrap_or_default()
}
