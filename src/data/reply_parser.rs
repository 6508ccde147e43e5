//! Splits the text of a reply into thoughts, content and tool calls, whole or while it grows.
//!
//! As a reply grows, each part only gains at its end, so a stream adds up to the whole. Nothing is dropped but markup:
//! what looks like a call and is none, because it is malformed, cut off or of an unknown tool, stays in the content.

use serde_json::{Map, Value};

use super::chat_template::tool_call_format::leading_json;
use super::chat_template::{CallSyntax, ToolCallFormat};
use super::thinking::{CLOSE_TAG, OPEN_TAG};
use super::tool_calls::{Tool, normalize_tool_call};

/// Llama may write this before a call, though its template does not.
const PYTHON_TAG: &str = "<|python_tag|>";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ParsedReply {
    pub thoughts: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// This is always an object.
    pub arguments: Value,
}

pub struct ReplyParser {
    /// Whether the prompt has opened a thinking block.
    pub starts_in_thoughts: bool,
    pub tool_calls: Option<ToolCallParser>,
}

pub struct ToolCallParser {
    format: ToolCallFormat,
    tools: Vec<Tool>,
    /// The words that stand around and between calls, the longest first.
    framing: Vec<String>,
}

impl ReplyParser {
    /// Parses a reply. Unless it `is_complete`, whatever may yet turn out to be markup is held back.
    pub fn parse(&self, text: &str, is_complete: bool) -> ParsedReply {
        let mut reply = ParsedReply::default();
        if !is_complete && OPEN_TAG.starts_with(text.trim_start()) {
            return reply;
        }
        let mut answer = text;
        let after_open_tag = text.trim_start().strip_prefix(OPEN_TAG);
        if let Some(rest) = after_open_tag.or(self.starts_in_thoughts.then_some(text)) {
            let unclosed = if is_complete { rest } else { without_partial(CLOSE_TAG, rest) };
            let (thoughts, after_thoughts) = rest.split_once(CLOSE_TAG).unwrap_or((unclosed, ""));
            reply.thoughts = thoughts.trim().to_owned();
            answer = after_thoughts.trim_start();
        }
        match &self.tool_calls {
            Some(parser) => parser.parse(answer, is_complete, &mut reply),
            None => reply.content = answer.to_owned(),
        }
        reply
    }
}

impl ToolCallParser {
    pub fn new(format: ToolCallFormat, tools: Vec<Tool>) -> Self {
        let between_calls = format.between_calls.as_deref().unwrap_or_default();
        let mut framing = Vec::new();
        for piece in [&format.before_calls, between_calls, &format.after_calls, format.marker(), PYTHON_TAG, "[ , ]"] {
            framing.extend(piece.split_whitespace().map(str::to_owned));
        }
        framing.sort_by_key(|word| std::cmp::Reverse(word.len()));
        Self { format, tools, framing }
    }

    /// Returns all text that the format writes apart from names and arguments.
    pub fn markup(&self) -> String {
        match &self.format.syntax {
            CallSyntax::NameThenJson { between } => format!("{} {between}", self.framing.join(" ")),
            CallSyntax::JsonObject { .. } | CallSyntax::Xml => self.framing.join(" "),
        }
    }

    /// Sets the content and the calls of `reply`.
    fn parse(&self, text: &str, is_complete: bool, reply: &mut ParsedReply) {
        let marker = self.format.marker();
        let calls_start = if marker.is_empty() {
            let start = text.trim_start();
            (start.starts_with(['{', '[']) || start.starts_with(PYTHON_TAG) || PYTHON_TAG.starts_with(start))
                .then_some(0)
        } else {
            text.find(marker)
        };
        let Some(calls_start) = calls_start else {
            reply.content = if is_complete { text } else { without_partial(marker, text).trim_end() }.to_owned();
            return;
        };

        let (before_calls, mut rest) = text.split_at(calls_start);
        let mut texts = vec![before_calls.trim_end()];
        while !rest.is_empty() {
            if let Some((call, after_call)) = self.parse_call(self.skip_framing(rest)) {
                reply.tool_calls.push(call);
                rest = after_call;
                continue;
            }
            // What follows is text up to the next marker. An unfinished reply may instead be in the middle of a call.
            if !is_complete {
                break;
            }
            rest = self.skip_closing_framing(rest);
            let next_marker = rest.match_indices(marker).find(|&(offset, _)| offset > 0 && !marker.is_empty());
            let (other_text, from_marker) = rest.split_at(next_marker.map_or(rest.len(), |(offset, _)| offset));
            texts.push(other_text.trim());
            rest = from_marker;
        }
        texts.retain(|text| !text.is_empty());
        reply.content = if is_complete && reply.tool_calls.is_empty() { text.to_owned() } else { texts.join("\n") };
    }

    fn skip_framing<'a>(&self, mut text: &'a str) -> &'a str {
        while let Some(rest) = self.framing.iter().find_map(|word| text.trim_start().strip_prefix(word.as_str())) {
            text = rest;
        }
        text.trim_start()
    }

    /// Skips what closes a call, and not what opens another.
    fn skip_closing_framing<'a>(&self, mut text: &'a str) -> &'a str {
        for word in self.format.after_calls.split_whitespace() {
            text = text.trim_start().strip_prefix(word).unwrap_or(text);
        }
        text.trim_start()
    }

    /// Returns the call at the start of `text`, and the text after it.
    fn parse_call<'a>(&self, text: &'a str) -> Option<(ToolCall, &'a str)> {
        let find_tool = |name: &str| self.tools.iter().find(|tool| tool.name == name.trim());
        let (tool, arguments, rest) = match &self.format.syntax {
            CallSyntax::JsonObject { .. } => {
                let (call, len) = leading_json(text)?;
                let mut function = normalize_tool_call(&call)?["function"].take();
                (find_tool(function["name"].as_str()?)?, function["arguments"].take(), &text[len..])
            }
            CallSyntax::NameThenJson { between } => {
                let (name, rest) = text.split_once(between.trim())?;
                let (arguments, len) = leading_json(rest)?;
                (find_tool(name)?, arguments, &rest[len..])
            }
            CallSyntax::Xml => {
                let (name, rest) = text.strip_prefix("<function=")?.split_once('>')?;
                let tool = find_tool(name)?;
                let (arguments, rest) = parse_xml_parameters(tool, rest)?;
                (tool, arguments, rest)
            }
        };
        arguments.is_object().then(|| (ToolCall { name: tool.name.clone(), arguments }, rest))
    }
}

/// Returns the arguments of a call in XML, and the text after its closing tag.
fn parse_xml_parameters<'a>(tool: &Tool, mut text: &'a str) -> Option<(Value, &'a str)> {
    let mut arguments = Map::new();
    while let Some(parameter) = text.trim_start().strip_prefix("<parameter=") {
        let (name, rest) = parameter.split_once('>')?;
        let (written, rest) = rest.split_once("</parameter>")?;
        let written = written.strip_prefix('\n').unwrap_or(written);
        let written = written.strip_suffix('\n').unwrap_or(written);
        // The templates write a number, a truth value or nothing as Python prints it.
        let value = match written.trim() {
            _ if tool.takes_string(name) => written.into(),
            "True" => true.into(),
            "False" => false.into(),
            "None" => Value::Null,
            json => serde_json::from_str(json).unwrap_or_else(|_| written.into()),
        };
        arguments.insert(name.to_owned(), value);
        text = rest;
    }
    Some((arguments.into(), text.trim_start().strip_prefix("</function>")?))
}

/// Returns `text` without an end that is the start of `markup`.
fn without_partial<'a>(markup: &str, text: &'a str) -> &'a str {
    markup.char_indices().rev().find_map(|(offset, _)| text.strip_suffix(&markup[..offset])).unwrap_or(text)
}

#[cfg(test)]
mod tests;
