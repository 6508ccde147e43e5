//! A row's list of turns, in the spellings of OpenAI, Hugging Face and ShareGPT.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::conversation::TOOL_CALLS;
use super::{Message, Row};
use crate::util::error::{Error, Result};
use crate::util::text::fold_name;

/// The usual names of the column.
pub const MESSAGE_COLUMNS: [&str; 3] = ["messages", "conversations", "conversation"];
const SHAPE: &str = "write the turns as [{\"role\": \"user\", \"content\": \"...\"}]";

type Parsed<T> = std::result::Result<T, &'static str>;

/// A cell of a table can hold a list or an object only as JSON text.
fn unwrapped(value: &Value) -> Cow<'_, Value> {
    let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    parsed.filter(|parsed: &Value| parsed.is_array() || parsed.is_object()).map_or(Cow::Borrowed(value), Cow::Owned)
}

pub fn read_messages(row: &Row, column: &str) -> Result<Vec<Message>> {
    let turns = row.get(column).map(unwrapped).unwrap_or_default();
    let turns = match turns.as_array() {
        Some(turns) if !turns.is_empty() => turns,
        Some(_) => return Err(Error::input(&row.location, format!("`{column}` is empty"), SHAPE)),
        None => {
            return Err(Error::input(&row.location, format!("`{column}` cannot be read: it is no JSON list"), SHAPE));
        }
    };
    let fault = |number, problem| {
        Error::input(&row.location, format!("`{column}` cannot be read: turn {number} {problem}"), SHAPE)
    };
    (1..).zip(turns).map(|(number, turn)| read_turn(turn).map_err(|problem| fault(number, problem))).collect()
}

pub fn read_tools(row: &Row) -> Result<Option<Value>> {
    match row.get("tools").or(row.get("functions")).map(unwrapped).unwrap_or_default().into_owned() {
        Value::Null => Ok(None),
        Value::String(text) if text.trim().is_empty() => Ok(None),
        Value::Array(tools) => Ok((!tools.is_empty()).then(|| tools.into())),
        _ => Err(Error::input(&row.location, "`tools` is no JSON list", "list the tools' schemas, or remove it")),
    }
}

fn read_turn(turn: &Value) -> Parsed<Message> {
    let fields = turn.as_object().ok_or("is not an object")?.iter().filter(|(_, value)| !value.is_null());
    let mut more: Map<String, Value> = fields.map(|(name, value)| (fold_name(name), value.clone())).collect();
    let mut take = |names: &[&str]| names.iter().find_map(|name| more.shift_remove(*name));

    let role = fold_name(take(&["role", "from"]).as_ref().and_then(Value::as_str).ok_or("has no `role`")?);
    let (mut content, mut calls) = (take(&["content", "value", "text"]), take(&[TOOL_CALLS, "function_call"]));
    let is_masked = flag(take(&["mask"]))? == Some(true) || flag(take(&["weight", "train"]))? == Some(false);
    let role = match &role[..] {
        "human" | "prompter" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "ai" => "assistant",
        "developer" => "system",
        "observation" | "function" | "function_response" => "tool",
        "function_call" | "tool_call" => {
            calls = content.take();
            "assistant"
        }
        role => role,
    };
    let calls = calls.map(|calls| read_calls(&calls)).transpose()?.unwrap_or_default();
    let result = content.clone().filter(|result| role == "tool" && !result.is_string() && result[0]["text"].is_null());
    let content = match content {
        None if calls.is_empty() => return Err("has no `content`"),
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(value) if result.is_some() => super::tojson::python_json(&value),
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part.as_str().or(part["text"].as_str()));
            texts.collect::<Option<_>>().ok_or("has a part that is not text, such as an image")?
        }
        Some(Value::Object(_)) => return Err("has an object as its `content`"),
        Some(other) => other.to_string(),
    };
    more.extend((!calls.is_empty()).then(|| (TOOL_CALLS.to_owned(), calls.into())));
    Ok(Message { role: role.to_owned(), content, more, result, is_masked, is_default_system: false })
}

fn flag(value: Option<Value>) -> Parsed<Option<bool>> {
    let read = |value: Value| match &fold_name(value.to_string().trim_matches('"'))[..] {
        "1" | "1.0" | "true" => Ok(true),
        "0" | "0.0" | "false" => Ok(false),
        _ => Err("has a `mask` or `weight` that is neither 0 nor 1"),
    };
    value.map(read).transpose()
}

/// One call or several, in the form that templates expect: each under `function`, with its arguments as an object.
fn read_calls(calls: &Value) -> Parsed<Vec<Value>> {
    let calls = unwrapped(calls);
    let read = |call: &Value| {
        let mut call =
            if call["function"].is_object() { call.clone() } else { json!({ "type": "function", "function": call }) };
        call["function"]["name"].as_str().ok_or("has a tool call that is not JSON with a `name`")?;
        call["function"]["arguments"] = match &call["function"]["arguments"] {
            Value::Null => json!({}),
            arguments => unwrapped(arguments).into_owned(),
        };
        Ok(call)
    };
    calls.as_array().map_or(std::slice::from_ref(&*calls), Vec::as_slice).iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_turn() {
        for turn in [
            json!({ "From ": " Human", "value": "Hi", "tool_calls": null }),
            json!({ "role": "USER", "content": [{ "type": "text", "text": "H" }, "i"], "tool_calls": [], "mask": 0 }),
        ] {
            assert_eq!(read_turn(&turn), Ok(Message::new("user", "Hi")));
        }
        let function = json!({ "name": "f", "arguments": "{\"x\": 1}" });
        for turn in [
            json!({ "from": "function_call", "value": function.to_string() }),
            json!({ "role": "assistant", "content": null, "tool_calls": [{ "type": "function", "function": function }] }),
            json!({ "role": "assistant", "function_call": function }),
        ] {
            let calls = json!([{ "type": "function", "function": { "name": "f", "arguments": { "x": 1 } } }]);
            assert_eq!(
                read_turn(&turn).unwrap().to_json(),
                json!({ "role": "assistant", "content": "", "tool_calls": calls })
            );
        }
    }

    #[test]
    fn a_mask_or_a_weight_of_zero_leaves_a_reply_untrained() {
        let is_masked = |key: &str, value: Value| {
            Ok::<_, &str>(read_turn(&json!({ "role": "gpt", "content": "a", key: value }))?.is_masked)
        };
        assert_eq!(
            [is_masked("mask", json!(1)), is_masked("mask", json!("True")), is_masked("weight", json!(0))],
            [Ok(true); 3]
        );
        assert_eq!(is_masked("weight", json!(1.0)), Ok(false));
        assert!(is_masked("weight", json!(0.5)).is_err());
    }
}
