//! A JSON schema, compiled by `llguidance`, and the one way in which Temper writes a value under it.
//!
//! That way is Python's `json.dumps`, with an object's keys in the order of the schema's `properties`.

use std::fmt::Display;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use crate::data::python_json;
use crate::util::error::{Error, Result};
use crate::util::limits;
use crate::util::panics::catch_panic;
use crate::util::text::{decode, read_decompressed, to_nfc};

/// How many references and alternatives within each other are followed.
const MAX_INDIRECTIONS: usize = 6;

/// A schema that texts can be checked against, with no need of a model.
pub struct JsonSchema {
    value: Value,
    /// A matcher whose tokens are the 256 bytes.
    byte_matcher: Mutex<Matcher>,
}

impl JsonSchema {
    pub fn new(value: Value, location: &dyn Display) -> Result<Self> {
        let mut factory =
            ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).expect("bytes are a valid vocabulary");
        factory.quiet();
        let grammar = format!("start: {}", lark_json(&value, UnknownKeywords::Refuse, location)?);
        let byte_matcher = Mutex::new(compile(grammar, &factory, location)?);
        Ok(Self { value, byte_matcher })
    }

    /// Returns `value` as a model is trained and constrained to write it.
    pub fn format(&self, value: &Value) -> String {
        python_json::dumps(&self.arrange(value, &self.value))
    }

    /// Returns the byte offset at which a [formatted](Self::format) text breaks the schema, or `None` if it is valid.
    pub fn first_violation(&self, text: &str) -> Option<usize> {
        let mut matcher = self.byte_matcher.lock().unwrap_or_else(PoisonError::into_inner).deep_clone();
        let bytes: Vec<u32> = text.bytes().map(u32::from).collect();
        let num_accepted = matcher.try_consume_tokens(&bytes).unwrap_or(0);
        let is_valid = num_accepted == bytes.len() && matcher.is_accepting().unwrap_or(false);
        if is_valid { None } else { Some(num_accepted) }
    }

    /// Puts the keys of each object in the schema's order, and undoes what tables do to JSON: they drop a null, add
    /// one for a key that only other rows have, and write a whole number as a float.
    fn arrange(&self, value: &Value, schema: &Value) -> Value {
        let alternatives = self.alternatives(schema, MAX_INDIRECTIONS);
        match value {
            Value::Object(fields) => {
                let mut with_properties = alternatives.iter().filter(|schema| schema["properties"].is_object());
                let first = with_properties.clone().next();
                let has_all_keys = |schema: &&&Value| fields.keys().all(|key| schema["properties"].get(key).is_some());
                self.arrange_object(fields, with_properties.find(has_all_keys).or(first).unwrap_or(&&Value::Null))
            }
            Value::Array(items) => {
                let item_schema = alternatives.iter().find_map(|schema| schema.get("items")).unwrap_or(&Value::Null);
                items.iter().map(|item| self.arrange(item, item_schema)).collect()
            }
            scalar => normalize_scalar(scalar),
        }
    }

    fn arrange_object(&self, fields: &Map<String, Value>, schema: &Value) -> Value {
        let mut arranged = Map::new();
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let is_required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|other| other == key));
            let value = fields.get(key).unwrap_or(&Value::Null);
            if !value.is_null() || is_required || (fields.contains_key(key) && self.allows_null(property)) {
                arranged.insert(key.clone(), self.arrange(value, property));
            }
        }
        for (key, value) in fields {
            if schema["properties"].get(key).is_none() {
                arranged.insert(key.clone(), self.arrange(value, &schema["additionalProperties"]));
            }
        }
        Value::Object(arranged)
    }

    fn allows_null(&self, schema: &Value) -> bool {
        let is_null_type =
            |types: &Value| types == "null" || types.as_array().is_some_and(|list| list.contains(&json!("null")));
        self.alternatives(schema, MAX_INDIRECTIONS).iter().any(|schema| is_null_type(&schema["type"]))
    }

    /// Returns `schema`, and those that it refers to or offers as alternatives.
    fn alternatives<'a>(&'a self, schema: &'a Value, max_indirections: usize) -> Vec<&'a Value> {
        let mut found = vec![schema];
        if max_indirections > 0 {
            let referred = schema["$ref"].as_str().and_then(|path| self.value.pointer(path.strip_prefix('#')?));
            let listed = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
            for inner in referred.into_iter().chain(listed) {
                found.extend(self.alternatives(inner, max_indirections - 1));
            }
        }
        found
    }
}

/// Reads a user's file with a JSON schema.
pub fn read_schema(path: &Path) -> Result<Value> {
    let bytes = read_decompressed(path)?;
    limits::check(path.display(), "the schema", bytes.len() as u64, limits::MAX_CONFIG_BYTES, "simplify it")?;
    serde_json::from_str(&decode(path, bytes)?.text)
        .map_err(|cause| Error::input(path.display(), format!("it is not valid JSON: {cause}"), "correct it"))
}

/// Brings a text to NFC, and makes a whole number an integer. Values that are equal then have the same JSON.
pub fn normalize_scalar(value: &Value) -> Value {
    if let Some(text) = value.as_str() {
        return to_nfc(text).into();
    }
    match value.as_f64() {
        Some(number) if value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).into(),
        _ => value.clone(),
    }
}

const SCHEMA_HELP: &str =
    "correct or simplify the schema; docs/reference/graders.md lists the keywords that it may use";

/// What becomes of a schema's keywords that no grammar can enforce, such as `uniqueItems`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum UnknownKeywords {
    Refuse,
    Ignore,
}

/// Returns the right-hand side of a Lark rule for a value under `schema`.
pub(super) fn lark_json(schema: &Value, unknown_keywords: UnknownKeywords, location: &dyn Display) -> Result<String> {
    let Value::Object(mut schema) = schema.clone() else {
        return Err(Error::input(location, "the schema is no JSON object", SCHEMA_HELP));
    };
    let lenient = unknown_keywords == UnknownKeywords::Ignore;
    let options =
        json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": lenient });
    schema.insert("x-guidance".into(), options);
    Ok(format!("%json {}", json!(schema)))
}

/// Returns `text` as a string of a Lark grammar. An empty text stays empty, since Lark has no empty strings.
pub(super) fn lark_string(text: &str) -> String {
    if text.is_empty() { String::new() } else { json!(text).to_string() }
}

/// Returns a matcher for a `grammar` in `llguidance`'s dialect of Lark.
pub(super) fn compile(grammar: String, factory: &ParserFactory, location: &dyn Display) -> Result<Matcher> {
    let refuse = |cause: &str| Error::input(location, format!("the schema cannot be used: {cause}"), SCHEMA_HELP);
    let parser = catch_panic(|| factory.create_parser(TopLevelGrammar::from_lark(grammar)))
        .ok_or_else(|| refuse("it is malformed"))?;
    if let Err(cause) = &parser {
        // The first line has the cause, after a place in the grammar that the user never saw.
        let message = cause.to_string();
        let first_line = message.lines().next().unwrap_or_default();
        return Err(refuse(first_line.split_once("): ").map_or(first_line, |(_, cause)| cause)));
    }
    Ok(Matcher::new(parser))
}
