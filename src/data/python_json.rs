//! Writes JSON exactly as Python's `json.dumps` does. Models were trained on that text, down to its spaces.

use serde_json::{Map, Value};

/// Returns what `json.dumps(value, ensure_ascii=False)` returns.
pub fn dumps(value: &Value) -> String {
    JsonFormat::with_indent(None).dumps(value)
}

/// The keyword arguments of `json.dumps`.
pub struct JsonFormat {
    pub indent: Option<usize>,
    pub item_separator: String,
    pub key_separator: String,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

impl JsonFormat {
    /// Returns the format with Python's default separators for this `indent`, unsorted keys and no ASCII escapes.
    pub fn with_indent(indent: Option<usize>) -> Self {
        Self {
            indent,
            item_separator: if indent.is_some() { "," } else { ", " }.to_owned(),
            key_separator: ": ".to_owned(),
            sort_keys: false,
            ensure_ascii: false,
        }
    }

    pub fn dumps(&self, value: &Value) -> String {
        self.format_value(value, 0)
    }

    fn format_value(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::Array(items) => {
                let items: Vec<String> = items.iter().map(|item| self.format_value(item, depth + 1)).collect();
                format!("[{}]", self.join_items(&items, depth))
            }
            Value::Object(fields) => format!("{{{}}}", self.join_items(&self.format_fields(fields, depth), depth)),
            Value::Number(number) if number.is_f64() => format_float(number.as_f64().unwrap_or_default()),
            scalar if self.ensure_ascii => escape_non_ascii(&scalar.to_string()),
            scalar => scalar.to_string(),
        }
    }

    /// Formats each field of an object at `depth` as `"key": value`.
    fn format_fields(&self, fields: &Map<String, Value>, depth: usize) -> Vec<String> {
        let mut fields: Vec<(&String, &Value)> = fields.iter().collect();
        if self.sort_keys {
            fields.sort_by_key(|&(key, _)| key);
        }
        let mut formatted = Vec::with_capacity(fields.len());
        for (key, value) in fields {
            let key = self.dumps(&Value::String(key.clone()));
            formatted.push(format!("{key}{}{}", self.key_separator, self.format_value(value, depth + 1)));
        }
        formatted
    }

    /// Returns what stands between the brackets of a list or an object at `depth`.
    fn join_items(&self, items: &[String], depth: usize) -> String {
        match self.indent {
            Some(indent) if !items.is_empty() => {
                let item_break = format!("\n{}", " ".repeat(indent * (depth + 1)));
                let closing_break = format!("\n{}", " ".repeat(indent * depth));
                let separator = format!("{}{item_break}", self.item_separator);
                format!("{item_break}{}{closing_break}", items.join(&separator))
            }
            _ => items.join(&self.item_separator),
        }
    }
}

/// Writes each UTF-16 code unit that is not ASCII as `\u` and four digits.
fn escape_non_ascii(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => escaped.push(char::from(byte)),
            _ => escaped.push_str(&format!("\\u{unit:04x}")),
        }
    }
    escaped
}

/// Rust switches to an exponent at the same magnitudes as Python, but writes it without a plus or a leading zero.
fn format_float(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((mantissa, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{mantissa}e{exponent:+03}");
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spaces_numbers_and_escapes_are_those_of_python() {
        let value = json!({ "b": [1, 2.0, 1e-5, 1e16, null], "a": { "<é'>": [] } });
        assert_eq!(dumps(&value), r#"{"b": [1, 2.0, 1e-05, 1e+16, null], "a": {"<é'>": []}}"#);

        let format = JsonFormat { sort_keys: true, ensure_ascii: true, ..JsonFormat::with_indent(Some(2)) };
        let value = json!({ "b": ["😀"], "a": {} });
        assert_eq!(format.dumps(&value), "{\n  \"a\": {},\n  \"b\": [\n    \"\\ud83d\\ude00\"\n  ]\n}");
    }
}
