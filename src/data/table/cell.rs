//! A JSON value as a cell of a table that is written.

use std::borrow::Cow;

use serde_json::Value;

/// The narrowest type that holds every value of a column.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum ColumnType {
    /// All values so far are null.
    #[default]
    Empty,
    Bool,
    Integer,
    Float,
    Text,
}

impl ColumnType {
    /// Widens the type to hold `value` too.
    pub fn add(&mut self, value: &Value) {
        let needed = match value {
            Value::Null => return,
            Value::Bool(_) => Self::Bool,
            _ if value.is_i64() => Self::Integer,
            _ if value.is_f64() => Self::Float,
            _ => Self::Text,
        };
        *self = match (*self, needed) {
            (Self::Empty, _) => needed,
            (current, _) if current == needed => needed,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            _ => Self::Text,
        };
    }
}

/// Returns a text as it is, nothing for null, and any other value as JSON.
pub(super) fn cell_text(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Null => "".into(),
        other => other.to_string().into(),
    }
}
