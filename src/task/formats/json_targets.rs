//! The targets of a `json` task, and their schema: the one of `task.schema`, or one that is inferred from them.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value, json};

use crate::config::Config;
use crate::data::{BadRows, Row, parse_embedded_json};
use crate::generate::{JsonSchema, normalize_scalar, read_schema};
use crate::task::splits::Splits;
use crate::util::error::{Error, Result, excerpt};

const KEY: &str = "task.schema";

/// An inferred schema has at most this many fields. With more, the keys are likely to be data themselves.
const MAX_INFERRED_FIELDS: usize = 200;

/// Returns the JSON text of a row's object or list, which a table may hold as text.
pub(super) fn read_target(row: &Row, column: &str) -> Result<String> {
    let value = row.get(column).map(parse_embedded_json);
    match value.as_deref() {
        Some(value @ (Value::Object(_) | Value::Array(_))) => Ok(value.to_string()),
        _ => {
            let help = r#"write it as in {"name": "Ada", "age": null}, with double quotes"#;
            Err(Error::input(&row.location, format!("`{column}` holds no JSON object or list"), help))
        }
    }
}

/// Returns the task's schema, and rewrites every target as a reply under it would be written.
///
/// A target that breaks a given schema is a bad row. An inferred one comes from the first split that has rows, so a
/// held-out row may have a field that no reply can have.
pub fn resolve_schema(config: &Config, splits: &mut Splits, bad_rows: &mut BadRows) -> Result<Value> {
    let parse = |target: &str| serde_json::from_str::<Value>(target).unwrap_or_default();
    let path = &config.settings.task.schema;
    let value = match path {
        Some(path) => read_schema(path)?,
        None => {
            let mut shape = Shape::default();
            for example in splits.first_with_rows() {
                shape.add(&parse(&example.target));
            }
            if shape.num_fields() > MAX_INFERRED_FIELDS {
                let problem = format!("the targets have {} different fields", shape.num_fields());
                return Err(config.error(
                    KEY,
                    problem,
                    "give a schema, with `additionalProperties` for keys that vary",
                ));
            }
            shape.to_schema(false)
        }
    };
    let location = path.as_ref().map_or_else(|| config.location(KEY), |path| path.display().to_string());
    let schema = JsonSchema::new(value.clone(), &location)?;
    splits.retain_ok(bad_rows, |example| {
        example.target = schema.format(&parse(&example.target));
        if path.is_some()
            && let Some(offset) = schema.first_violation(&example.target)
        {
            let (valid, rest) = example.target.split_at(example.target.floor_char_boundary(offset));
            let context = &valid[valid.ceil_char_boundary(valid.len().saturating_sub(30))..];
            let problem =
                format!("the target breaks the schema after `{}`, at {}", context.escape_debug(), excerpt(rest));
            return Err(Error::input(
                &example.row.location,
                problem.replace("\\\"", "\""),
                "correct the row or `task.schema`",
            ));
        }
        Ok(())
    })?;
    Ok(value)
}

/// What has been seen at one place within the targets.
#[derive(Default)]
struct Shape {
    types: IndexSet<&'static str>,
    num_values: usize,
    num_objects: usize,
    fields: IndexMap<String, Shape>,
    items: Option<Box<Shape>>,
}

impl Shape {
    fn add(&mut self, value: &Value) {
        self.num_values += 1;
        let type_name = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) if normalize_scalar(value).is_f64() => "number",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(items) => {
                for item in items {
                    self.items.get_or_insert_default().add(item);
                }
                "array"
            }
            Value::Object(fields) => {
                self.num_objects += 1;
                for (key, field) in fields {
                    self.fields.entry(key.clone()).or_default().add(field);
                }
                "object"
            }
        };
        self.types.insert(type_name);
    }

    fn num_fields(&self) -> usize {
        let below: usize = self.fields.values().chain(self.items.as_deref()).map(Self::num_fields).sum();
        self.fields.len() + below
    }

    /// Every field is required, and one that `is_missing` from some objects may be null.
    fn to_schema(&self, is_missing: bool) -> Value {
        let mut types = self.types.clone();
        if types.contains("number") {
            types.shift_remove("integer");
        }
        if types.shift_remove("null") || is_missing {
            types.insert("null");
        }
        let mut schema = json!({ "type": Vec::from_iter(types) });
        if self.num_objects > 0 {
            let mut properties = Map::new();
            for (key, field) in &self.fields {
                properties.insert(key.clone(), field.to_schema(field.num_values < self.num_objects));
            }
            schema["properties"] = properties.into();
            schema["required"] = self.fields.keys().map(String::as_str).collect();
            schema["additionalProperties"] = false.into();
        }
        if let Some(items) = &self.items {
            schema["items"] = items.to_schema(false);
        }
        schema
    }
}
