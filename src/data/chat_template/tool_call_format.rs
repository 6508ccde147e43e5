//! How a model writes tool calls. It is learned from its chat template, by rendering calls and looking at the text.
#![cfg_attr(not(feature = "serve"), allow(dead_code))]

use std::ops::Range;

use serde_json::{Value, json};

use super::template::{ChatTemplate, PLACEHOLDER, example_tools};
use crate::data::conversation::{Conversation, Message};

const PROBE_NAME: &str = "zq7tool";

/// A reply with calls is `before_calls`, the calls with `between_calls` between any two, and `after_calls`.
#[derive(Debug, Clone, PartialEq)]
pub struct ToolCallFormat {
    pub before_calls: String,
    /// It is `None` if the template takes only one call in a turn.
    pub between_calls: Option<String>,
    pub after_calls: String,
    pub syntax: CallSyntax,
}

/// How one call is written.
#[derive(Debug, Clone, PartialEq)]
pub enum CallSyntax {
    /// As in `{"name": "f", "arguments": {"x": 1}}`, which Qwen, Granite, Llama and Mistral write.
    JsonObject { arguments_key: String },
    /// As in `f[ARGS]{"x": 1}`, which later Mistral models write.
    NameThenJson { between: String },
    /// As in `<function=f><parameter=x>1</parameter></function>`, which Qwen3-Coder and Qwen3.5 write.
    Xml,
}

impl ToolCallFormat {
    /// Returns the text at which the calls of a reply begin. If that is empty, only a reply's start can be a call.
    pub fn marker(&self) -> &str {
        self.before_calls.trim().trim_end_matches('[').trim_end()
    }
}

impl ChatTemplate {
    /// Returns `None` if the template writes calls in a way that Temper cannot read back.
    pub fn tool_call_format(&self) -> Option<ToolCallFormat> {
        let one_call = self.render_calls(1)?;
        let (call, syntax) = find_call(&one_call)?;
        let between_calls = self.render_calls(2).and_then(|two_calls| {
            let (first, _) = find_call(&two_calls)?;
            let rest = &two_calls[first.end..];
            let (second, _) = find_call(rest)?;
            Some(rest[..second.start].to_owned())
        });
        let before_calls = one_call[..call.start].to_owned();
        Some(ToolCallFormat { before_calls, between_calls, after_calls: one_call[call.end..].to_owned(), syntax })
    }

    /// Returns what the template writes for this many calls, where it would write the content of a reply.
    fn render_calls(&self, num_calls: usize) -> Option<String> {
        let render = |reply: Message| {
            let messages = vec![Message::new("user", "a"), reply];
            let conversation = Conversation { tools: Some(example_tools(PROBE_NAME)), ..messages.into() };
            self.render(&conversation, false, &"").ok()
        };
        let with_text = render(Message::new("assistant", PLACEHOLDER))?;
        let (before, after) = with_text.split_once(PLACEHOLDER)?;

        // Mistral's templates insist on ids of nine characters.
        let function = json!({ "name": PROBE_NAME, "arguments": probe_arguments() });
        let call = json!({ "id": "call00000", "type": "function", "function": function });
        let with_calls = render(Message::new("assistant", "").with_tool_calls(vec![call; num_calls]))?;
        let calls = with_calls.strip_prefix(before.trim_end())?.trim_end().strip_suffix(after.trim())?;
        Some(calls.to_owned())
    }
}

fn probe_arguments() -> Value {
    json!({ "x": "y" })
}

/// Returns the JSON value at the start of `text`, and its length.
pub(in crate::data) fn leading_json(text: &str) -> Option<(Value, usize)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let value = values.next()?.ok()?;
    Some((value, values.byte_offset()))
}

/// Finds the first probe call in `text`.
fn find_call(text: &str) -> Option<(Range<usize>, CallSyntax)> {
    const XML_END: &str = "</function>";
    let name_start = text.find(PROBE_NAME)?;
    let name_end = name_start + PROBE_NAME.len();
    if let Some(before) = text[..name_start].strip_suffix("<function=") {
        return Some((before.len()..text.find(XML_END)? + XML_END.len(), CallSyntax::Xml));
    }
    for (start, _) in text[..name_start].rmatch_indices('{') {
        if let Some((Value::Object(call), len)) = leading_json(&text[start..])
            && call.get("name").is_some_and(|name| name == PROBE_NAME)
        {
            let (arguments_key, _) = call.iter().find(|(_, value)| **value == probe_arguments())?;
            return Some((start..start + len, CallSyntax::JsonObject { arguments_key: arguments_key.clone() }));
        }
    }
    let arguments_start = name_end + text[name_end..].find('{')?;
    let (arguments, len) = leading_json(&text[arguments_start..])?;
    let between = text[name_end..arguments_start].to_owned();
    let is_readable = arguments == probe_arguments() && !between.trim().is_empty();
    is_readable.then_some((name_start..arguments_start + len, CallSyntax::NameThenJson { between }))
}
