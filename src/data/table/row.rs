//! One row of a table, in the form in which it is read and in the form in which it is kept.

use serde_json::{Map, Value};

use super::location::RowLocation;
use crate::data::python_json;
use crate::util::error::{Error, Result};
use crate::util::text::is_same_name;

/// The values of a row by column name, as JSON whatever the file's format was.
#[derive(Debug, Clone)]
pub struct Row {
    pub location: RowLocation,
    pub(super) fields: Map<String, Value>,
}

/// A row as JSON text, which takes a fraction of the memory of a [`Row`].
#[derive(Debug, Clone)]
pub struct PackedRow {
    pub location: RowLocation,
    json: Box<str>,
}

impl PackedRow {
    /// Packs a row that is nested no deeper than JSON is parsed.
    pub fn new(row: Row) -> Self {
        // The text is copied, because shrinking its buffer would leave a hole in the heap for every row.
        let json = serde_json::to_string(&row.fields).expect("a row is JSON").as_str().into();
        Self { location: row.location, json }
    }

    pub fn unpack(&self) -> Row {
        let fields = serde_json::from_str(&self.json).expect("a packed row is a JSON object");
        Row { location: self.location.clone(), fields }
    }

    /// Returns the row as a JSON object without spaces. Stored runs have a hash of this text.
    pub fn json(&self) -> &str {
        &self.json
    }
}

impl Row {
    /// Creates a row that is in no file. Error messages give `name` as its location.
    pub fn new(name: &str, fields: Map<String, Value>) -> Self {
        Self { location: RowLocation::new(name), fields }
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub fn into_fields(self) -> Map<String, Value> {
        self.fields
    }

    /// Returns the value in the column with this name, or else in one whose name differs only in letter case and
    /// surrounding spaces. A name such as `fields.text` reaches into an object.
    pub fn get(&self, column: &str) -> Option<&Value> {
        get_field(&self.fields, column)
    }

    /// Returns whether the row has a value in `column` that is neither null nor blank text.
    pub fn has_value(&self, column: &str) -> bool {
        self.get(column).is_some_and(|value| !is_blank(value))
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

    /// Returns a column's value as [`Self::text`] does, but a list or an object as JSON text.
    pub fn text_or_json(&self, column: &str) -> Result<String> {
        match self.get(column) {
            Some(value @ (Value::Array(_) | Value::Object(_))) => Ok(python_json::dumps(value)),
            _ => self.text(column),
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

    fn column_error(&self, column: &str, problem: &str, help: &str) -> Error {
        Error::input(&self.location, format!("`{column}` {problem}"), help)
    }
}

fn get_field<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    if let Some(value) = fields.get(name) {
        return Some(value);
    }
    if let Some((_, value)) = fields.iter().find(|(key, _)| is_same_name(key, name)) {
        return Some(value);
    }
    let (outer, inner) = name.split_once('.')?;
    get_field(get_field(fields, outer)?.as_object()?, inner)
}

/// Returns whether a value is null, or text that has nothing but whitespace.
pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        _ => false,
    }
}
