//! Turns of a conversation, as chat templates take them.

use serde_json::{Map, Value, json};

use super::tojson::python_json;

pub(super) const TOOL_CALLS: &str = "tool_calls";

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub(crate) role: String,
    pub(crate) content: String,
    /// Whatever else a template may read, such as `tool_calls` or `name`.
    pub(super) more: Map<String, Value>,
    /// A tool's result that was not text, for templates that write it as JSON themselves.
    pub(super) result: Option<Value>,
    /// Read by the model, but not trained.
    pub(crate) is_masked: bool,
}

impl Message {
    /// A turn by `system`, `user`, `assistant`, or any other role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), more: Map::new(), result: None, is_masked: false }
    }

    /// As a template reads it.
    pub(super) fn to_json(&self) -> Value {
        let named = [("role", &self.role), ("content", &self.content)].map(|(key, text)| (key.to_owned(), json!(text)));
        named.into_iter().chain(self.more.clone()).collect()
    }

    pub(crate) fn masked(self) -> Self {
        Self { is_masked: true, ..self }
    }

    pub(crate) fn is_trained_reply(&self) -> bool {
        self.role == "assistant" && !self.is_masked
    }

    pub(crate) fn calls_tools(&self) -> bool {
        self.more.contains_key(TOOL_CALLS)
    }

    /// Whether its words stand in `text`, which is in lower case. A template may quote them or change their case, so
    /// the longest stretch without punctuation speaks for each part.
    pub(super) fn shows_in(&self, text: &str) -> bool {
        let thoughts = ["reasoning_content", "thinking"].map(|key| self.more.get(key).and_then(Value::as_str));
        let parts = self.content.split("</think>").chain(thoughts.into_iter().flatten());
        let stretches = parts
            .filter_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != ' ').max_by_key(|words| words.len()));
        stretches.map(|words| words.trim().to_lowercase()).all(|words| words == "think" || text.contains(&words))
    }

    /// The content, and then any calls after `marker`, as a JSON list of their names and arguments.
    pub(crate) fn as_text(&self, marker: &str) -> String {
        let Some(calls) = self.more.get(TOOL_CALLS).and_then(Value::as_array) else { return self.content.clone() };
        let functions = calls.iter().map(|call| call.get("function").unwrap_or(call));
        let calls = functions.map(|function| json!({ "name": function["name"], "arguments": function["arguments"] }));
        let gap = if self.content.is_empty() { "" } else { "\n" };
        format!("{}{gap}{marker}{}", self.content, python_json(&calls.collect()))
    }
}

/// Turns, and the tools that the assistant may call in them.
#[derive(Debug, Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Value>,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, tools: None }
    }
}

impl Conversation {
    /// The index of the last reply that is trained.
    pub fn last_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(Message::is_trained_reply)
    }

    /// The user's latest turn.
    pub fn request(&self) -> &str {
        self.messages.iter().rfind(|message| message.role == "user").map_or("", |message| &message.content)
    }

    /// What comes before a turn.
    pub fn before(&self, index: usize) -> Self {
        Self { messages: self.messages[..index].to_vec(), tools: self.tools.clone() }
    }

    /// Opens it with this system turn, unless it has its own.
    pub fn default_system(&mut self, system: Option<&str>) {
        if let Some(system) = system.filter(|_| self.messages.first().is_none_or(|first| first.role != "system")) {
            self.messages.insert(0, Message::new("system", system));
        }
    }
}
