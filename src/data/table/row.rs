//! One row of a table.

use std::path::Path;

use serde_json::{Map, Value};

use super::location::RowLocation;
use crate::util::error::{Error, Result};
use crate::util::text::fold_name;

/// The values of a row by column name, as JSON whatever the file's format was.
#[derive(Debug, Clone)]
pub struct Row {
    pub location: RowLocation,
    pub(super) fields: Map<String, Value>,
}

impl Row {
    /// Creates a row that is in no file. Error messages give `name` as its location.
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub fn new(name: &str, fields: Map<String, Value>) -> Self {
        Self { location: RowLocation { file: Path::new(name).into(), line: None, index: None }, fields }
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// Returns the value in the column with this name, or else in one whose name differs only in letter case and
    /// surrounding spaces.
    pub fn get(&self, column: &str) -> Option<&Value> {
        if let Some(value) = self.fields.get(column) {
            return Some(value);
        }
        let column = fold_name(column);
        self.fields.iter().find(|(name, _)| fold_name(name) == column).map(|(_, value)| value)
    }

    /// Returns a column's value as text, which may be empty. Numbers and booleans count as text.
    pub fn text(&self, column: &str) -> Result<String> {
        match self.get(column) {
            Some(Value::String(text)) => Ok(text.clone()),
            // Tools that have one number type write the label 1 as 1.0, and this turns it back.
            Some(Value::Number(number)) if number.is_f64() => Ok(number.as_f64().unwrap_or_default().to_string()),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(value.to_string()),
            Some(Value::Array(_) | Value::Object(_)) => {
                Err(self.column_error(column, "holds a list or an object", "make it text or a number"))
            }
            Some(Value::Null) => Err(self.column_error(column, "is null", "give it a value, or remove the row")),
            None => Err(self.column_error(column, "is missing from this row", "add it, or remove the row")),
        }
    }

    /// Returns a column's value as text, which must have more than whitespace.
    pub fn non_blank_text(&self, column: &str) -> Result<String> {
        let text = self.text(column)?;
        if text.trim().is_empty() {
            return Err(self.column_error(column, "is empty", "give it a value, or remove the row"));
        }
        Ok(text)
    }

    /// Returns the size of the row's values: the bytes of each string, and 1 for any other scalar.
    pub(super) fn text_bytes(&self) -> u64 {
        self.fields.values().map(text_bytes).sum()
    }

    fn column_error(&self, column: &str, problem: &str, help: &str) -> Error {
        Error::input(&self.location, format!("`{column}` {problem}"), help)
    }
}

fn text_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 1,
    }
}
