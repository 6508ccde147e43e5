//! Turns of a conversation, as chat templates take them.

use serde_json::{Map, Value, json};

use super::tojson::python_json;

pub(super) const TOOL_CALLS: &str = "tool_calls";

/// The keys under which a turn holds its calls.
pub(super) const CALL_KEYS: [&str; 4] = [TOOL_CALLS, "function", "name", "arguments"];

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
    /// A system turn that the task or an adapter added, and that is no part of the conversation itself.
    pub(crate) is_default_system: bool,
}

impl Message {
    /// A turn by `system`, `user`, `assistant`, or any other role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            more: Map::new(),
            result: None,
            is_masked: false,
            is_default_system: false,
        }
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

    /// Words that a rendering must have, in lower case and in the order in which templates write them. A template may
    /// quote a turn or change its case, so the longest stretch without punctuation speaks for each part.
    fn telling_words(&self) -> impl Iterator<Item = String> {
        let thoughts = ["reasoning_content", "thinking"].map(|key| self.more.get(key).and_then(Value::as_str));
        let parts = thoughts.into_iter().flatten().chain(self.content.split("</think>"));
        let stretches = parts
            .filter_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != ' ').max_by_key(|words| words.len()));
        stretches.map(|words| words.trim().to_lowercase()).filter(|words| words != "think")
    }

    /// The content, and then any calls after `marker`, as a JSON list of their names and arguments.
    pub(crate) fn content_with_tool_calls(&self, marker: &str) -> String {
        let Some(calls) = self.more.get(TOOL_CALLS).and_then(Value::as_array) else { return self.content.clone() };
        let functions = calls.iter().map(|call| call.get("function").unwrap_or(call));
        let calls = functions.map(|function| json!({ "name": function["name"], "arguments": function["arguments"] }));
        let gap = if self.content.is_empty() { "" } else { "\n" };
        format!("{}{gap}{marker}{}", self.content, python_json(&calls.collect()))
    }
}

/// Turns, and the tools that the assistant may call in them.
#[derive(Debug, Clone, Default, PartialEq)]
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
    pub fn last_trained_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(Message::is_trained_reply)
    }

    /// The user's latest turn.
    pub fn last_user_content(&self) -> &str {
        self.messages.iter().rfind(|message| message.role == "user").map_or("", |message| &message.content)
    }

    /// What comes before a turn.
    pub fn before(&self, index: usize) -> Self {
        Self { messages: self.messages[..index].to_vec(), tools: self.tools.clone() }
    }

    /// Opens it with this system turn, unless it has its own.
    pub fn set_default_system(&mut self, system: Option<&str>) {
        if let Some(system) = system.filter(|_| self.messages.first().is_none_or(|first| first.role != "system")) {
            self.messages.insert(0, Message { is_default_system: true, ..Message::new("system", system) });
        }
    }

    /// The first turn of which some text is missing from the `rendered` conversation.
    pub(super) fn first_unshown(&self, rendered: &str) -> Option<usize> {
        let text = rendered.to_lowercase();
        // Turns mostly come in order, so each search begins where the last one succeeded.
        let mut cursor = 0;
        for (index, message) in self.messages.iter().enumerate() {
            for words in message.telling_words() {
                let ahead = text[cursor..].find(&words).map(|at| cursor + at);
                let Some(at) = ahead.or_else(|| text.find(&words)) else { return Some(index) };
                cursor = at;
            }
        }
        None
    }

    /// With `change` applied to every string that a template can read, except the usual roles.
    pub(super) fn with_texts(&self, change: &dyn Fn(&str) -> String) -> Self {
        let changed = |message: &Message| {
            let is_usual = ["system", "user", "assistant", "tool"].contains(&message.role.as_str());
            Message {
                role: if is_usual { message.role.clone() } else { change(&message.role) },
                content: change(&message.content),
                more: changed_fields(&message.more, change),
                result: message.result.as_ref().map(|result| changed_strings(result, change)),
                is_masked: message.is_masked,
                is_default_system: message.is_default_system,
            }
        };
        let tools = self.tools.as_ref().map(|tools| changed_strings(tools, change));
        Self { messages: self.messages.iter().map(changed).collect(), tools }
    }
}

fn changed_fields(fields: &Map<String, Value>, change: &dyn Fn(&str) -> String) -> Map<String, Value> {
    fields.iter().map(|(key, value)| (change(key), changed_strings(value, change))).collect()
}

fn changed_strings(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| changed_strings(item, change)).collect(),
        Value::Object(fields) => changed_fields(fields, change).into(),
        other => other.clone(),
    }
}
