//! What `temper inspect` has found, and its plain output.

use serde_json::{Value, json};

use crate::cli::text::printable;

/// The width of the column of field names.
const NAME_WIDTH: usize = 18;

pub struct Description {
    /// A JSON object, which is the output of `--json`.
    pub fields: Value,
    prose: Option<Prose>,
}

/// Text that the plain output shows at its end, in place of one field.
struct Prose {
    replaced_field: &'static str,
    text: String,
}

impl Description {
    pub fn new(fields: Value) -> Self {
        Self { fields, prose: None }
    }

    /// Has the plain output end with `text`, and leave out `replaced_field`.
    pub fn with_prose(self, replaced_field: &'static str, text: String) -> Self {
        Self { prose: Some(Prose { replaced_field, text }), ..self }
    }

    /// Returns the plain output, with a line for each field that is not null.
    pub fn to_text(&self) -> String {
        let mut text = String::new();
        for (name, value) in self.fields.as_object().expect("the fields are an object") {
            let is_replaced = self.prose.as_ref().is_some_and(|prose| prose.replaced_field == name);
            if !is_replaced && !value.is_null() {
                text += &format!("{:<NAME_WIDTH$}{}\n", name.replace('_', " "), format_value(value));
            }
        }
        if let Some(prose) = &self.prose {
            text += &prose.text;
        }
        text
    }
}

/// Formats a value for the column after the names. An object gets a line for each of its fields that is not empty.
fn format_value(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text).replace('\n', "\\n"),
        Value::Array(items) => items.iter().map(format_value).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let filled = fields.iter().filter(|(_, value)| !is_empty(value));
            let lines: Vec<String> = filled.map(|(name, value)| format!("{name}: {}", format_value(value))).collect();
            lines.join(&format!("\n{:NAME_WIDTH$}", ""))
        }
        Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == "" || *value == json!([])
}
