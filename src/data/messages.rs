//! Parses a row's list of messages and tools, in the formats of OpenAI, Hugging Face and ShareGPT.

use serde_json::{Map, Value};

use super::conversation::{Conversation, Message, THOUGHT_FIELDS, TOOL_CALLS};
use super::python_json;
use super::table::Row;
use super::tool_calls::{parse_embedded_json, parse_tool_calls, remove_padding};
use crate::util::error::{Error, Result};
use crate::util::text::fold_name;

/// The usual names of the column that holds the messages.
pub const MESSAGE_COLUMNS: [&str; 3] = ["messages", "conversations", "conversation"];

/// The fields by which false or 0 marks a turn as not to be trained.
pub const TRAIN_FLAGS: [&str; 9] =
    ["weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"];
/// The fields by which true or 1 does.
pub const MASK_FLAGS: [&str; 2] = ["mask", "masked"];

const FORMAT_HELP: &str = "write the turns as [{\"role\": \"user\", \"content\": \"...\"}]";

/// The error says what is wrong with a turn, in words that go on from "turn 3 ".
type ParseResult<T> = std::result::Result<T, &'static str>;

/// Parses the messages in a row's `column`. There must be at least one.
pub fn read_messages(row: &Row, column: &str) -> Result<Vec<Message>> {
    let column_error = |problem: &str| Error::input(&row.location, format!("`{column}` {problem}"), FORMAT_HELP);
    let value = row.get(column).map(parse_embedded_json).unwrap_or_default();
    if value.as_str().is_some_and(|text| text.trim_start().starts_with("[{'")) {
        let help = "write it with `json.dumps`, or save the table as JSONL";
        return Err(Error::input(
            &row.location,
            format!("`{column}` is a list as Python prints it, and not JSON"),
            help,
        ));
    }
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

/// Returns whether a value is a list of turns, and not of other objects.
pub fn holds_turns(value: &Value) -> bool {
    let Some(first) = value[0].as_object() else { return false };
    let has = |name: &str| first.keys().any(|key| fold_name(key) == name);
    (has("role") && (has("content") || has("text") || has("value") || has(TOOL_CALLS))) || (has("from") && has("value"))
}

/// Returns the conversation of a row's `messages` and its `tools` or `functions`.
pub fn conversation_with_tools(row: &Row, messages: Vec<Message>) -> Result<Conversation> {
    let mut conversation = Conversation { messages, tools: read_tools(row)?, ..Conversation::default() };
    if conversation.tools.is_some() || conversation.messages.iter().any(Message::calls_tools) {
        let mut turns = row.fields().values().filter_map(Value::as_array).flatten();
        remove_padding(&mut conversation, turns.any(|turn| turn.get(TOOL_CALLS).is_some_and(Value::is_null)));
    }
    Ok(conversation)
}

/// Returns the list of a row's tools, or `None` if it is absent or empty.
fn read_tools(row: &Row) -> Result<Option<Value>> {
    let Some(value) = row.get("tools").or(row.get("functions")) else { return Ok(None) };
    match &*parse_embedded_json(value) {
        Value::Null => Ok(None),
        Value::String(text) if text.trim().is_empty() => Ok(None),
        Value::Array(tools) if tools.is_empty() => Ok(None),
        Value::Array(tools) => Ok(Some(tools.iter().map(|tool| parse_embedded_json(tool).into_owned()).collect())),
        _ => Err(Error::input(&row.location, "`tools` is no JSON list", "list the tools' schemas, or remove it")),
    }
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
        (content, tool_calls) = split_thoughts_from_call(content);
    }
    let role = standard_role(&role);
    let is_masked = take_flags(&mut fields)?;
    let tool_calls = match tool_calls {
        Some(tool_calls) => parse_tool_calls(&tool_calls).ok_or("has a tool call that is not JSON with a `name`")?,
        None => Vec::new(),
    };
    if let Some(Value::Array(parts)) = &mut content
        && let Some(thoughts) = take_thinking_parts(parts)
    {
        fields.insert(THOUGHT_FIELDS[0].to_owned(), thoughts.into());
    }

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

/// Removes the fields that say whether a turn is trained, and returns whether any says that it is not.
fn take_flags(fields: &mut Map<String, Value>) -> ParseResult<bool> {
    let mut is_masked = false;
    for name in TRAIN_FLAGS.into_iter().chain(MASK_FLAGS) {
        let Some(value) = fields.shift_remove(name) else { continue };
        match parse_flag(&value) {
            Some(flag) => is_masked |= flag == MASK_FLAGS.contains(&name),
            None if ["mask", "weight", "train"].contains(&name) => {
                return Err("has a `mask`, `weight` or `train` that is neither 0 nor 1");
            }
            // A log may record the loss that a turn had, for example.
            None => {}
        }
    }
    Ok(is_masked)
}

/// Parses a boolean, 0 or 1, yes or no, or the text of one of these.
pub fn parse_flag(value: &Value) -> Option<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), fold_name);
    match text.as_str() {
        "1" | "1.0" | "true" | "yes" => Some(true),
        "0" | "0.0" | "false" | "no" => Some(false),
        _ => None,
    }
}

/// Splits the content of a call in ShareGPT's layout into the `<think>` block before it, if any, and the call.
fn split_thoughts_from_call(content: Option<Value>) -> (Option<Value>, Option<Value>) {
    const CLOSE_TAG: &str = "</think>";
    if let Some(Value::String(text)) = &content
        && text.trim_start().starts_with("<think>")
        && let Some((thoughts, call)) = text.split_once(CLOSE_TAG)
    {
        return (Some(format!("{thoughts}{CLOSE_TAG}").into()), Some(call.into()));
    }
    (None, content)
}

/// Removes the parts like `{"type": "thinking", "thinking": "..."}` from a content, and returns their text.
fn take_thinking_parts(parts: &mut Vec<Value>) -> Option<String> {
    let is_thinking = |part: &mut Value| part["type"] == "thinking" || part["type"] == "reasoning";
    let text_of = |part: Value| part["thinking"].as_str().or(part["text"].as_str()).unwrap_or_default().to_owned();
    let texts: Vec<String> = parts.extract_if(.., is_thinking).map(text_of).collect();
    if texts.is_empty() { None } else { Some(texts.join("\n")) }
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

#[cfg(test)]
mod tests {
    use serde_json::json;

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
