//! JSON as Python's `json.dumps` writes it. Models were trained on that, down to its spaces.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State};
use serde_json::Value;

/// Twice what a row may have, since a call's arguments are JSON within JSON.
const MOST_LEVELS: usize = 256;

struct Style {
    indent: Option<usize>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Style {
    fn new(indent: Option<usize>) -> Self {
        let separators = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
        Self { indent, separators, sort_keys: false, ensure_ascii: false }
    }

    /// Takes the fuel for a value before any of it is written. A list can hold another many times over at no cost.
    fn charge(&self, state: &State, value: &minijinja::Value, depth: usize) -> Result<(), Error> {
        if depth > MOST_LEVELS {
            return Err(Error::new(ErrorKind::InvalidOperation, "a value's nesting is over the limit"));
        }
        let around = self.separators.iter().map(String::len).sum::<usize>() + self.indent.unwrap_or(0) * depth;
        state.consume_fuel(8 + (value.as_str().map_or(0, str::len) + around) as u64 / 4)?;
        let charge = |inner: &minijinja::Value| self.charge(state, inner, depth + 1);
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.try_for_each(|item| charge(&item)),
            ValueKind::Map => {
                value.try_iter()?.try_for_each(|key| charge(&key).and_then(|()| charge(&value.get_item(&key)?)))
            }
            _ => Ok(()),
        }
    }

    fn write(&self, value: &Value, depth: usize) -> String {
        let (brackets, items): (_, Vec<String>) = match value {
            Value::Array(items) => (['[', ']'], items.iter().map(|item| self.write(item, depth + 1)).collect()),
            Value::Object(fields) => {
                let mut fields = Vec::from_iter(fields);
                fields.sort_by_key(|(key, _)| self.sort_keys.then_some(*key));
                let field = |(key, value): (&String, _)| {
                    self.write(&key.clone().into(), 0) + &self.separators[1] + &self.write(value, depth + 1)
                };
                (['{', '}'], fields.into_iter().map(field).collect())
            }
            Value::Number(number) if number.is_f64() => return float(number.as_f64().unwrap_or_default()),
            _ if self.ensure_ascii => return value.to_string().encode_utf16().map(escaped).collect(),
            _ => return value.to_string(),
        };
        let line = |depth: usize| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let between = self.separators[0].clone() + &line(depth + 1);
        format!("{}{}{}{}{}", brackets[0], line(depth + 1), items.join(&between), line(depth), brackets[1])
    }
}

fn escaped(unit: u16) -> String {
    u8::try_from(unit)
        .ok()
        .filter(u8::is_ascii)
        .map_or_else(|| format!("\\u{unit:04x}"), |byte| char::from(byte).into())
}

/// Rust turns to an exponent at the same sizes as Python, but writes it without a plus or a leading zero.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, power)| format!("{digits}e{power:+03}"))
}

pub fn python_json(value: &Value) -> String {
    Style::new(None).write(value, 0)
}

/// The `tojson` of `transformers`, which unlike Jinja's own leaves `<`, `>`, `&` and `'` alone.
pub fn filter(state: &State, value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut style = Style::new(options.get::<Option<u8>>("indent")?.map(usize::from));
    style.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    style.ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    if let Some(Ok(separators)) = options.get::<Option<Vec<String>>>("separators")?.map(<[String; 2]>::try_from) {
        style.separators = separators;
    }
    style.charge(state, &value, 0)?;
    let value =
        serde_json::to_value(value).map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    Ok(style.write(&value, 0))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spaces_numbers_and_escapes_are_those_of_python() {
        let value = json!({ "b": [1, 2.0, 1e-5, 1e16, null], "a": { "<é'>": [] } });
        assert_eq!(python_json(&value), r#"{"b": [1, 2.0, 1e-05, 1e+16, null], "a": {"<é'>": []}}"#);
        let style = Style { sort_keys: true, ensure_ascii: true, ..Style::new(Some(2)) };
        let value = json!({ "b": ["😀"], "a": {} });
        assert_eq!(style.write(&value, 0), "{\n  \"a\": {},\n  \"b\": [\n    \"\\ud83d\\ude00\"\n  ]\n}");
    }
}
