//! Brings tool calls and the tools' schemas into the form that chat templates expect.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::conversation::{Conversation, TOOL_CALLS};

/// A function that the model may call.
#[derive(Debug, Clone)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of the object of its arguments.
    pub parameters: Value,
    /// Whether the caller relies on arguments that keep to that schema.
    pub is_strict: bool,
}

impl Tool {
    /// Returns whether the parameter with this name may be a string.
    pub fn takes_string(&self, parameter: &str) -> bool {
        let schema = &self.parameters["properties"][parameter];
        let alternatives = schema["anyOf"].as_array().into_iter().flatten();
        std::iter::once(schema).chain(alternatives).any(|schema| {
            schema["type"] == "string"
                || schema["type"].as_array().is_some_and(|types| types.contains(&json!("string")))
        })
    }
}

/// Parses a string that holds a JSON list or object, as a cell of a CSV file must, even if it was encoded twice.
/// Returns any other value as it is.
pub fn parse_embedded_json(value: &Value) -> Cow<'_, Value> {
    let parse = |value: &Value| serde_json::from_str::<Value>(value.as_str()?).ok();
    let parsed = parse(value).map(|once| parse(&once).unwrap_or(once));
    match parsed {
        Some(parsed @ (Value::Array(_) | Value::Object(_))) => Cow::Owned(parsed),
        _ => Cow::Borrowed(value),
    }
}

/// Parses one tool call or a list of them. Returns `None` if one is not JSON with a `name`.
pub fn parse_tool_calls(tool_calls: &Value) -> Option<Vec<Value>> {
    match &*parse_embedded_json(tool_calls) {
        Value::Array(calls) => calls.iter().map(normalize_tool_call).collect(),
        // Some data sets write each call as Qwen's template does.
        Value::String(text) if text.trim_start().starts_with("<tool_call>") => {
            let calls = text.split("<tool_call>").skip(1).map(|call| call.trim().trim_end_matches("</tool_call>"));
            calls.map(|call| normalize_tool_call(&call.into())).collect()
        }
        call => Some(vec![normalize_tool_call(call)?]),
    }
}

/// Returns a call under `function`, and with its arguments as an object.
pub(super) fn normalize_tool_call(call: &Value) -> Option<Value> {
    let call = parse_embedded_json(call).into_owned();
    let mut call = if call["function"].is_object() { call } else { json!({ "type": "function", "function": call }) };
    let function = &mut call["function"];
    function.get("name")?.as_str()?;
    // Llama, LangChain and Anthropic each have their own name for the arguments.
    let names = ["arguments", "parameters", "args", "input"];
    let name =
        names.into_iter().find(|&name| function.get(name).is_some_and(|value| !value.is_null())).unwrap_or(names[0]);
    function["arguments"] = match function.get(name).unwrap_or(&Value::Null) {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        arguments => parse_embedded_json(arguments).into_owned(),
    };
    if name != names[0] {
        function.as_object_mut()?.shift_remove(name);
    }
    Some(call)
}

/// Removes the nulls with which `datasets` pads each call and each schema to the keys of all the others.
///
/// A null can also be meant, so those of the arguments go only if the row shows that it is padded: by a null in a
/// schema, by a null argument that its tool does not have, or, without tools, by `has_null_tool_calls` in a turn.
pub fn remove_padding(conversation: &mut Conversation, has_null_tool_calls: bool) {
    let Conversation { messages, tools, .. } = conversation;
    let mut is_padded = match tools {
        Some(tools) => remove_nulls(tools, &["default", "const"]),
        None => has_null_tool_calls,
    };
    let mut calls: Vec<&mut Value> = Vec::new();
    for message in messages {
        if let Some(Value::Array(message_calls)) = message.extra_fields.get_mut(TOOL_CALLS) {
            calls.extend(message_calls);
        }
    }
    for call in &calls {
        let function = &call["function"];
        if let Some(parameters) = parameters_of(tools.as_ref(), &function["name"])
            && let Some(arguments) = function["arguments"].as_object()
        {
            is_padded |=
                arguments.iter().any(|(name, value)| value.is_null() && parameters["properties"][name].is_null());
        }
    }
    if !is_padded {
        return;
    }
    for call in calls {
        let parameters = parameters_of(tools.as_ref(), &call["function"]["name"]);
        let required = parameters.and_then(|parameters| parameters["required"].as_array());
        let required: Vec<&str> = required.into_iter().flatten().filter_map(Value::as_str).collect();
        remove_nulls(call, &required);
    }
}

/// Returns the schema of the parameters of the tool with this name.
fn parameters_of<'a>(tools: Option<&'a Value>, name: &Value) -> Option<&'a Value> {
    let mut functions = tools?.as_array()?.iter().map(|tool| tool.get("function").unwrap_or(tool));
    functions.find(|function| function["name"] == *name).map(|function| &function["parameters"])
}

/// Removes the null fields at any depth, other than those with a `kept` name. Returns whether there were any.
fn remove_nulls(value: &mut Value, kept: &[&str]) -> bool {
    let mut has_removed = false;
    match value {
        Value::Array(items) => {
            for item in items {
                has_removed |= remove_nulls(item, kept);
            }
        }
        Value::Object(fields) => fields.retain(|name, field| {
            let is_padding = field.is_null() && !kept.contains(&name.as_str());
            has_removed |= is_padding || remove_nulls(field, kept);
            !is_padding
        }),
        _ => {}
    }
    has_removed
}
