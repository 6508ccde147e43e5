//! Conversations and their messages, in the form that chat templates take.

use serde_json::{Map, Value, json};

use super::python_json;

/// The key under which a message holds its tool calls.
pub(super) const TOOL_CALLS: &str = "tool_calls";

/// The keys that lead from a message to the name and arguments of a tool call.
pub(super) const TOOL_CALL_KEYS: [&str; 4] = [TOOL_CALLS, "function", "name", "arguments"];

/// The names under which data sets and chat templates keep the thoughts before a reply.
pub const THOUGHT_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

const STANDARD_ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// The tag that opens a tool call in the format of Hermes and Qwen.
pub(super) const TOOL_CALL_TAG: &str = "<tool_call>";

/// How tool calls are written into a turn's content, for a template that does not write them itself.
#[derive(Clone, Copy)]
pub(super) enum InlineCalls {
    /// They are one JSON list after a marker, which may be empty.
    List { marker: &'static str },
    /// Each is a JSON object in a `<tool_call>` element.
    Tagged,
}

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub(crate) role: String,
    pub(crate) content: String,
    /// Any other fields that a template may read, such as `tool_calls` or `name`.
    pub(super) extra_fields: Map<String, Value>,
    /// A tool's result that was not text, for templates that write it as JSON themselves.
    pub(super) structured_result: Option<Value>,
    /// Whether the turn is left out of the loss. The model still reads it.
    pub(crate) is_masked: bool,
    /// Whether this is a system turn that the task or an adapter added, and so no part of the conversation itself.
    pub(crate) is_default_system: bool,
}

impl Message {
    /// Creates a turn by `system`, `user`, `assistant`, or any other role that the model's chat template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            extra_fields: Map::new(),
            structured_result: None,
            is_masked: false,
            is_default_system: false,
        }
    }

    /// Returns this message, left out of the loss.
    pub(crate) fn masked(self) -> Self {
        Self { is_masked: true, ..self }
    }

    /// Returns whether this is an assistant's turn that counts towards the loss.
    pub(crate) fn is_trained_reply(&self) -> bool {
        self.role == "assistant" && !self.is_masked
    }

    /// Returns the thoughts that the turn has in a field of their own.
    pub(super) fn thoughts(&self) -> Option<&str> {
        let mut texts = THOUGHT_FIELDS.into_iter().filter_map(|key| self.extra_fields.get(key)?.as_str());
        texts.find(|text| !text.trim().is_empty())
    }

    pub(crate) fn with_thoughts(mut self, thoughts: String) -> Self {
        self.extra_fields.insert(THOUGHT_FIELDS[0].to_owned(), thoughts.into());
        self
    }

    /// Returns whether the turn has nothing but its role and its text.
    pub(super) fn is_plain(&self) -> bool {
        self.extra_fields.is_empty() && self.structured_result.is_none()
    }

    pub(crate) fn calls_tools(&self) -> bool {
        self.extra_fields.contains_key(TOOL_CALLS)
    }

    /// Returns this turn with `calls`, each of which has a `function` with a `name` and `arguments`.
    pub(crate) fn with_tool_calls(mut self, calls: Vec<Value>) -> Self {
        if !calls.is_empty() {
            self.extra_fields.insert(TOOL_CALLS.to_owned(), calls.into());
        }
        self
    }

    /// Returns the content, followed by a JSON list of names and arguments if there are tool calls.
    pub(crate) fn content_with_tool_calls(&self) -> String {
        self.content_with_inline_calls(InlineCalls::List { marker: "" })
    }

    pub(super) fn content_with_inline_calls(&self, style: InlineCalls) -> String {
        let Some(Value::Array(tool_calls)) = self.extra_fields.get(TOOL_CALLS) else { return self.content.clone() };
        let mut calls = Vec::new();
        for call in tool_calls {
            let function = call.get("function").unwrap_or(call);
            calls.push(json!({ "name": function["name"], "arguments": function["arguments"] }));
        }
        let written = match style {
            InlineCalls::List { marker } => format!("{marker}{}", python_json::dumps(&calls.into())),
            InlineCalls::Tagged => {
                let tag = |call| format!("{TOOL_CALL_TAG}\n{}\n</tool_call>", python_json::dumps(call));
                calls.iter().map(tag).collect::<Vec<_>>().join("\n")
            }
        };
        let separator = if self.content.is_empty() { "" } else { "\n" };
        format!("{}{separator}{written}", self.content)
    }

    /// Returns the message as the dictionary that a chat template reads.
    pub(super) fn to_json(&self) -> Value {
        let mut fields = Map::new();
        fields.insert("role".to_owned(), json!(self.role));
        fields.insert("content".to_owned(), json!(self.content));
        fields.extend(self.extra_fields.clone());
        Value::Object(fields)
    }

    /// Returns lower-case phrases that any rendering of this message must contain, in the order in which templates
    /// write them: the reasoning first, and then the answer.
    ///
    /// A template may quote a turn or change its case, so each part is represented by its longest run of text without
    /// punctuation.
    fn required_phrases(&self) -> Vec<String> {
        let mut phrases = Vec::new();
        for part in self.thoughts().into_iter().chain(self.content.split("</think>")) {
            let runs = part.split(|c: char| !c.is_alphanumeric() && c != ' ');
            let phrase = runs.max_by_key(|run| run.len()).unwrap_or_default().trim().to_lowercase();
            // The word in a lone `<think>` tag is markup, which a template may drop.
            if phrase != "think" {
                phrases.push(phrase);
            }
        }
        phrases
    }

    fn map_strings(&self, map: &dyn Fn(&str) -> String) -> Self {
        let has_standard_role = STANDARD_ROLES.contains(&self.role.as_str());
        Self {
            role: if has_standard_role { self.role.clone() } else { map(&self.role) },
            content: map(&self.content),
            extra_fields: map_object_strings(&self.extra_fields, map),
            structured_result: self.structured_result.as_ref().map(|result| map_json_strings(result, map)),
            is_masked: self.is_masked,
            is_default_system: self.is_default_system,
        }
    }
}

/// The turns of a conversation, and the tools that the assistant may call in it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The list of the tools' JSON schemas.
    pub tools: Option<Value>,
    /// Further variables for the chat template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl Conversation {
    /// Returns the index of the last assistant's turn that counts towards the loss.
    pub fn last_trained_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(Message::is_trained_reply)
    }

    /// Returns the content of the user's last turn, or an empty string if there is none.
    pub fn last_user_content(&self) -> &str {
        self.messages.iter().rfind(|message| message.role == "user").map_or("", |message| &message.content)
    }

    /// Returns the conversation up to, and without, the turn at `index`.
    pub fn before(&self, index: usize) -> Self {
        self.with_messages(self.messages[..index].to_vec())
    }

    /// Returns a conversation with these tools and variables, and other turns.
    pub(super) fn with_messages(&self, messages: Vec<Message>) -> Self {
        Self { messages, tools: self.tools.clone(), template_variables: self.template_variables.clone() }
    }

    /// Puts a system turn with this content first, unless the conversation begins with its own.
    pub fn set_default_system(&mut self, system: Option<&str>) {
        let Some(system) = system else { return };
        let has_system_turn = self.messages.first().is_some_and(|first| first.role == "system");
        if !has_system_turn {
            self.messages.insert(0, Message { is_default_system: true, ..Message::new("system", system) });
        }
    }

    /// Returns the index of the first turn of which some text is missing from the `rendered` conversation.
    pub(super) fn first_omitted_turn(&self, rendered: &str) -> Option<usize> {
        let text = rendered.to_lowercase();
        // Turns mostly come in order, so each search begins where the last one succeeded.
        let mut cursor = 0;
        for (index, message) in self.messages.iter().enumerate() {
            for phrase in message.required_phrases() {
                if let Some(distance) = text[cursor..].find(&phrase) {
                    cursor += distance;
                } else if let Some(earlier) = text.find(&phrase) {
                    cursor = earlier;
                } else {
                    return Some(index);
                }
            }
        }
        None
    }

    /// Returns a copy with `map` applied to every string that a template can read, JSON keys included, except for the
    /// standard roles.
    pub(super) fn map_strings(&self, map: &dyn Fn(&str) -> String) -> Self {
        Self {
            messages: self.messages.iter().map(|message| message.map_strings(map)).collect(),
            tools: self.tools.as_ref().map(|tools| map_json_strings(tools, map)),
            template_variables: self
                .template_variables
                .iter()
                .map(|(name, value)| (name.clone(), map_json_strings(value, map)))
                .collect(),
        }
    }
}

fn map_object_strings(fields: &Map<String, Value>, map: &dyn Fn(&str) -> String) -> Map<String, Value> {
    fields.iter().map(|(key, value)| (map(key), map_json_strings(value, map))).collect()
}

fn map_json_strings(value: &Value, map: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => Value::String(map(text)),
        Value::Array(items) => items.iter().map(|item| map_json_strings(item, map)).collect(),
        Value::Object(fields) => Value::Object(map_object_strings(fields, map)),
        other => other.clone(),
    }
}
