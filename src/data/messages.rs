//! Parses a row's list of messages and tools, in the formats of OpenAI, Hugging Face and ShareGPT.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::conversation::{Message, TOOL_CALLS};
use super::python_json;
use super::table::Row;
use crate::util::error::{Error, Result};
use crate::util::text::fold_name;

/// The usual names of the column that holds the messages.
pub const MESSAGE_COLUMNS: [&str; 3] = ["messages", "conversations", "conversation"];

const FORMAT_HELP: &str = "write the turns as [{\"role\": \"user\", \"content\": \"...\"}]";

/// The error says what is wrong with a turn, in words that go on from "turn 3 ".
type ParseResult<T> = std::result::Result<T, &'static str>;

/// Parses the messages in a row's `column`. There must be at least one.
pub fn read_messages(row: &Row, column: &str) -> Result<Vec<Message>> {
    let column_error = |problem: &str| Error::input(&row.location, format!("`{column}` {problem}"), FORMAT_HELP);
    let value = row.get(column).map(parse_embedded_json).unwrap_or_default();
    let Some(turns) = value.as_array() else { return Err(column_error("cannot be read: it is no JSON list")) };
    if turns.is_empty() {
        return Err(column_error("is empty"));
    }
    let mut messages = Vec::with_capacity(turns.len());
    for (index, turn) in turns.iter().enumerate() {
        match parse_message(turn) {
            Ok(message) => messages.push(message),
            Err(problem) => return Err(column_error(&format!("cannot be read: turn {} {problem}", index + 1))),
        }
    }
    Ok(messages)
}

/// Returns the list of schemas in a row's `tools` or `functions`, or `None` if it is absent or empty.
pub fn read_tools(row: &Row) -> Result<Option<Value>> {
    let Some(value) = row.get("tools").or(row.get("functions")) else { return Ok(None) };
    match parse_embedded_json(value).into_owned() {
        Value::Null => Ok(None),
        Value::String(text) if text.trim().is_empty() => Ok(None),
        Value::Array(tools) if tools.is_empty() => Ok(None),
        Value::Array(tools) => Ok(Some(Value::Array(tools))),
        _ => Err(Error::input(&row.location, "`tools` is no JSON list", "list the tools' schemas, or remove it")),
    }
}

/// Parses a string that holds a JSON list or object, as a cell of a CSV file must. Returns any other value as it is.
fn parse_embedded_json(value: &Value) -> Cow<'_, Value> {
    if let Some(text) = value.as_str()
        && let Ok(parsed @ (Value::Array(_) | Value::Object(_))) = serde_json::from_str(text)
    {
        return Cow::Owned(parsed);
    }
    Cow::Borrowed(value)
}

fn parse_message(turn: &Value) -> ParseResult<Message> {
    let mut fields = Map::new();
    for (name, value) in turn.as_object().ok_or("is not an object")? {
        if !value.is_null() {
            fields.insert(fold_name(name), value.clone());
        }
    }

    let Some(Value::String(role)) = take_field(&mut fields, &["role", "from"]) else { return Err("has no `role`") };
    let role = fold_name(&role);
    let mut content = take_field(&mut fields, &["content", "value", "text"]);
    let mut tool_calls = take_field(&mut fields, &[TOOL_CALLS, "function_call"]);
    // ShareGPT gives a call a role of its own, and puts it in the content.
    if role == "function_call" || role == "tool_call" {
        tool_calls = content.take();
    }
    let role = standard_role(&role);
    let is_masked = take_flag(&mut fields, &["mask"])? == Some(true)
        || take_flag(&mut fields, &["weight", "train"])? == Some(false);
    let tool_calls = match tool_calls {
        Some(tool_calls) => parse_tool_calls(&tool_calls)?,
        None => Vec::new(),
    };

    let mut message = Message { is_masked, ..Message::new(role, "") };
    match content {
        None if tool_calls.is_empty() => return Err("has no `content`"),
        None => {}
        Some(result) if role == "tool" && !is_text_content(&result) => {
            message.content = python_json::dumps(&result);
            message.structured_result = Some(result);
        }
        Some(content) => message.content = parse_content(content)?,
    }
    if !tool_calls.is_empty() {
        fields.insert(TOOL_CALLS.to_owned(), Value::Array(tool_calls));
    }
    message.extra_fields = fields;
    Ok(message)
}

/// Removes and returns the first of the fields with these `names` that is present.
fn take_field(fields: &mut Map<String, Value>, names: &[&str]) -> Option<Value> {
    names.iter().find_map(|name| fields.shift_remove(*name))
}

/// Removes a field that holds a boolean, 0 or 1, or the text of one of these.
fn take_flag(fields: &mut Map<String, Value>, names: &[&str]) -> ParseResult<Option<bool>> {
    let Some(value) = take_field(fields, names) else { return Ok(None) };
    match fold_name(value.to_string().trim_matches('"')).as_str() {
        "1" | "1.0" | "true" => Ok(Some(true)),
        "0" | "0.0" | "false" => Ok(Some(false)),
        _ => Err("has a `mask` or `weight` that is neither 0 nor 1"),
    }
}

/// Maps the synonyms that data sets use to the roles that chat templates know. An unknown role stays as it is.
fn standard_role(role: &str) -> &str {
    match role {
        "human" | "prompter" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "ai" | "function_call" | "tool_call" => "assistant",
        "developer" => "system",
        "observation" | "function" | "function_response" => "tool",
        other => other,
    }
}

/// Returns whether `content` is a string or a list of parts like `{"type": "text", "text": "..."}`.
fn is_text_content(content: &Value) -> bool {
    content.is_string() || !content[0]["text"].is_null()
}

fn parse_content(content: Value) -> ParseResult<String> {
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            let text: Option<String> = parts.iter().map(|part| part.as_str().or(part["text"].as_str())).collect();
            text.ok_or("has a part that is not text, such as an image")
        }
        Value::Object(_) => Err("has an object as its `content`"),
        scalar => Ok(scalar.to_string()),
    }
}

/// Parses one tool call or a list of them.
fn parse_tool_calls(tool_calls: &Value) -> ParseResult<Vec<Value>> {
    match &*parse_embedded_json(tool_calls) {
        Value::Array(calls) => calls.iter().map(normalize_tool_call).collect(),
        call => Ok(vec![normalize_tool_call(call)?]),
    }
}

/// Returns a call in the form that templates expect: under `function`, and with its arguments as an object.
fn normalize_tool_call(call: &Value) -> ParseResult<Value> {
    let mut call =
        if call["function"].is_object() { call.clone() } else { json!({ "type": "function", "function": call }) };
    let function = &mut call["function"];
    if !function.get("name").is_some_and(Value::is_string) {
        return Err("has a tool call that is not JSON with a `name`");
    }
    function["arguments"] = match &function["arguments"] {
        Value::Null => json!({}),
        arguments => parse_embedded_json(arguments).into_owned(),
    };
    Ok(call)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_gives_the_same_message() {
        for turn in [
            json!({ "From ": " Human", "value": "Hi", "tool_calls": null }),
            json!({ "role": "USER", "content": [{ "type": "text", "text": "H" }, "i"], "tool_calls": [], "mask": 0 }),
        ] {
            assert_eq!(parse_message(&turn), Ok(Message::new("user", "Hi")));
        }
    }

    #[test]
    fn every_format_gives_the_same_tool_call() {
        let function = json!({ "name": "f", "arguments": "{\"x\": 1}" });
        let tool_calls = json!([{ "type": "function", "function": { "name": "f", "arguments": { "x": 1 } } }]);
        let expected = json!({ "role": "assistant", "content": "", "tool_calls": tool_calls });
        for turn in [
            json!({ "from": "function_call", "value": function.to_string() }),
            json!({ "role": "assistant", "content": null, "tool_calls": [{ "type": "function", "function": function }] }),
            json!({ "role": "assistant", "function_call": function }),
        ] {
            assert_eq!(parse_message(&turn).unwrap().to_json(), expected);
        }
    }

    #[test]
    fn a_mask_or_a_weight_of_zero_leaves_a_reply_out_of_the_loss() {
        let is_masked = |key: &str, value: Value| {
            parse_message(&json!({ "role": "gpt", "content": "a", key: value })).map(|message| message.is_masked)
        };
        assert_eq!(is_masked("mask", json!(1)), Ok(true));
        assert_eq!(is_masked("mask", json!("True")), Ok(true));
        assert_eq!(is_masked("weight", json!(0)), Ok(true));
        assert_eq!(is_masked("weight", json!(1.0)), Ok(false));
        assert!(is_masked("weight", json!(0.5)).is_err());
    }
}
