//! A model's chat template, which turns a conversation into text.

use std::fmt::Display;

use jiff::civil::Date;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::jinja::{CompiledTemplate, RenderError};
use crate::data::conversation::{Conversation, InlineCalls, Message, THOUGHT_FIELDS, TOOL_CALL_TAG, TOOL_CALLS};
use crate::util::error::{Error, Result};
use crate::util::limits;

/// The template for base models, which have none. It follows the start token, if the tokenizer has one.
pub const PLAIN_TEMPLATE: &str = "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}\
    {% for message in messages %}\
    {% if message.role == 'system' %}{{ message.content | trim + '\\n\\n' }}\
    {% elif message.role == 'user' %}{{ 'User: ' + message.content | trim + '\\n\\n' }}\
    {% elif message.role == 'tool' %}{{ 'Tool: ' + message.content | trim + '\\n\\n' }}\
    {% elif message.role == 'assistant' %}{{ 'Assistant: ' + message.content | trim }}{{ eos_token }}\
    {% else %}{{ raise_exception('the plain format has no role ' + message.role) }}{% endif %}{% endfor %}\
    {% if add_generation_prompt %}Assistant:{% endif %}";

/// The name that `transformers` gives to a model's main template.
pub const DEFAULT_TEMPLATE_NAME: &str = "default";
/// The name that `transformers` gives to a model's template for conversations with tools.
pub const TOOL_USE_TEMPLATE_NAME: &str = "tool_use";

/// Text that is put into a turn to see where the template writes it. No conversation has these private-use characters.
pub const PLACEHOLDER: &str = "\u{10fffd}\u{10fffc}";

/// Granite's template asks for tool calls that begin with this marker, but leaves it to the data to write them.
const TOOL_CALL_MARKER: &str = "<|tool_call|>";

#[derive(Clone)]
pub struct ChatTemplate {
    /// Where the template comes from, for messages.
    pub origin: String,
    /// The Jinja source.
    pub source: String,
    /// The compiled source, or the compiler's message. That becomes an error only when the template is used.
    compiled: std::result::Result<CompiledTemplate, String>,
    /// The special tokens by name, such as `bos_token`.
    variables: Map<String, Value>,
    /// The date that `strftime_now` gives.
    date: Date,
    /// The template that takes the place of this one in a conversation with tools.
    tool_use: Option<Box<ChatTemplate>>,
}

/// The source of one of a model's templates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NamedTemplate<'a> {
    /// `default` or `tool_use`.
    pub name: &'static str,
    pub source: &'a str,
}

impl ChatTemplate {
    /// Compiles a template. `origin` names it in messages, and `date` is what it gets if it asks for today's date.
    pub fn new(origin: String, source: &str, variables: Map<String, Value>, date: Date) -> Self {
        let source = source.replace("\r\n", "\n");
        let compiled = CompiledTemplate::new(&source, &variables, date).map_err(|cause| cause.to_string());
        Self { origin, source, compiled, variables, date, tool_use: None }
    }

    /// Adds a second template, for conversations that have tools.
    pub(in crate::data) fn with_tool_use(mut self, origin: String, source: &str) -> Self {
        self.tool_use = Some(Box::new(Self::new(origin, source, self.variables.clone(), self.date)));
        self
    }

    /// Returns another template with the same special tokens and date. It serves for conversations with tools too,
    /// unless its source is the same as this one's.
    pub fn replaced(&self, origin: String, source: &str) -> Self {
        let mut replacement = Self::new(origin, source, self.variables.clone(), self.date);
        if replacement.source == self.source {
            replacement.tool_use = self.tool_use.clone();
        }
        replacement
    }

    /// Returns a copy with `map` applied to the source of the default template and of the one for tools.
    pub(in crate::data) fn map_sources(&self, map: &dyn Fn(&str) -> String) -> Self {
        let mut mapped = Self::new(self.origin.clone(), &map(&self.source), self.variables.clone(), self.date);
        mapped.tool_use = self.tool_use.as_ref().map(|tool_use| Box::new(tool_use.map_sources(map)));
        mapped
    }

    /// Returns the default template, and then the one for tools if there is one.
    pub fn sources(&self) -> Vec<NamedTemplate<'_>> {
        let mut sources = vec![NamedTemplate { name: DEFAULT_TEMPLATE_NAME, source: &self.source }];
        if let Some(tool_use) = &self.tool_use {
            sources.push(NamedTemplate { name: TOOL_USE_TEMPLATE_NAME, source: &tool_use.source });
        }
        sources
    }

    /// Returns one source that renders conversations with and without tools as this template does.
    pub fn combined_source(&self) -> String {
        match &self.tool_use {
            Some(tool_use) => combine_sources(&self.source, &tool_use.source),
            None => self.source.clone(),
        }
    }

    /// Returns the text of each named special token, such as `bos_token`.
    pub fn variables(&self) -> &Map<String, Value> {
        &self.variables
    }

    /// Returns whether the rendered text may depend on the date.
    pub fn uses_date(&self) -> bool {
        self.sources().iter().any(|template| template.source.contains("strftime_now"))
    }

    /// Returns whether the tools of a conversation appear in its rendered text.
    pub fn renders_tools(&self) -> bool {
        const TOOL_NAME: &str = "zq7tool";
        let user = Message::new("user", "a");
        // Some templates have a place for tools only in a system turn.
        [vec![user.clone()], vec![Message::new("system", "b"), user]].into_iter().any(|messages| {
            let conversation =
                Conversation { messages, tools: Some(example_tools(TOOL_NAME)), ..Conversation::default() };
            self.render(&conversation, true, &"").is_ok_and(|text| text.to_lowercase().contains(TOOL_NAME))
        })
    }

    /// Returns whether the template for conversations with tools has a format for tool calls. If it has none, the calls
    /// are written into the reply's content, since they would otherwise be lost.
    pub fn renders_tool_calls(&self) -> bool {
        self.tool_use_or_default().reads_tool_calls()
    }

    /// Returns whether `token` is markup that belongs in a turn's content: the template searches for it there, as for
    /// `</think>`, or leaves it to the turns to write it.
    pub(in crate::data) fn expects_in_content(&self, token: &str) -> bool {
        if [TOOL_CALL_MARKER, TOOL_CALL_TAG, "</tool_call>"].contains(&token) && !self.reads_tool_calls() {
            return true;
        }
        self.sources().iter().any(|template| searches_for(template.source, token))
    }

    /// Renders a conversation. With `add_generation_prompt` the text ends with the opening of the assistant's turn.
    pub fn render(
        &self,
        conversation: &Conversation,
        add_generation_prompt: bool,
        location: &dyn Display,
    ) -> Result<String> {
        let template = self.select(conversation);
        let to_value = |message: &Message| match message.is_plain() {
            true => minijinja::Value::from_pairs([("role", message.role.as_str()), ("content", &message.content)]),
            false => Serde(template.message_json(message)).into(),
        };
        let mut context = vec![
            ("messages", conversation.messages.iter().map(to_value).collect::<minijinja::Value>()),
            ("add_generation_prompt", add_generation_prompt.into()),
            ("tools", Serde(&conversation.tools).into()),
        ];
        context
            .extend(conversation.template_variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        if !conversation.template_variables.contains_key("documents") {
            context.push(("documents", ().into()));
        }
        template.render_context(minijinja::Value::from_pairs(context), location)
    }

    /// Returns the error for a turn that does not appear in the rendered conversation.
    pub(in crate::data) fn omitted_turn_error(
        &self,
        conversation: &Conversation,
        index: usize,
        location: &dyn Display,
    ) -> Error {
        let problem =
            format!("the chat template in {} leaves out turn {}", self.select(conversation).origin, index + 1);
        Error::input(location, problem, "use a template that writes every turn, or remove this one")
    }

    /// Returns the template that renders this conversation.
    fn select(&self, conversation: &Conversation) -> &Self {
        if conversation.tools.is_some() { self.tool_use_or_default() } else { self }
    }

    fn tool_use_or_default(&self) -> &Self {
        self.tool_use.as_deref().unwrap_or(self)
    }

    fn reads_tool_calls(&self) -> bool {
        self.source.contains(TOOL_CALLS)
    }

    /// Returns the form of calls that the template asks the model for, where it does not write them itself.
    fn inline_calls(&self) -> InlineCalls {
        if self.source.contains(TOOL_CALL_MARKER) {
            InlineCalls::List { marker: TOOL_CALL_MARKER }
        } else if self.source.contains(TOOL_CALL_TAG) {
            InlineCalls::Tagged
        } else {
            InlineCalls::List { marker: "" }
        }
    }

    /// Returns a message in the form that this template can render without losing any of it.
    fn message_json(&self, message: &Message) -> Value {
        let mut json = message.to_json();
        if message.calls_tools() && !self.reads_tool_calls() {
            json = Message::new(&message.role, message.content_with_inline_calls(self.inline_calls())).to_json();
        }
        // Each template reads the thoughts under a name of its own.
        if let Some(thoughts) = message.thoughts() {
            for name in THOUGHT_FIELDS {
                json[name] = thoughts.into();
            }
        }
        if let Some(result) = &message.structured_result
            && self.source.contains("content is mapping")
        {
            json["content"] = result.clone();
        }
        json
    }

    fn render_context(&self, context: minijinja::Value, location: &dyn Display) -> Result<String> {
        let compiled = self.compiled.as_ref().map_err(|cause| {
            let problem = format!("the chat template cannot be read: {cause}");
            Error::input(&self.origin, problem, "correct it, or restore the model's original file")
        })?;
        let mut output = Vec::with_capacity(512);
        let result = compiled.render(context, &mut output);

        let limit_help = format_args!("shorten the row, or correct the template in {}", self.origin);
        let what = "what the chat template writes";
        limits::check(location, what, output.len() as u64, limits::MAX_RENDERED_BYTES, limit_help)?;
        match result {
            Ok(()) => Ok(String::from_utf8(output).expect("a template writes only strings")),
            Err(RenderError::OutOfFuel) => {
                Err(Error::input(location, "the chat template's work is over the limit", limit_help))
            }
            Err(RenderError::Failed(cause)) => {
                let problem = format!("the chat template in {} refuses this conversation: {cause}", self.origin);
                Err(Error::input(location, problem, "change the turns to suit it; some models take no system turn"))
            }
        }
    }
}

/// Joins a default template and one for conversations with tools.
pub fn combine_sources(default: &str, tool_use: &str) -> String {
    // Jinja drops the newline that ends a template, and `+` keeps it from dropping more.
    let default = default.strip_suffix('\n').unwrap_or(default);
    let tool_use = tool_use.strip_suffix('\n').unwrap_or(tool_use);
    ["{% if tools is not none %}\n", tool_use, "{%+ else %}\n", default, "{%+ endif %}"].concat()
}

/// Returns a list of one tool with this name, which has every field that templates read.
pub fn example_tools(name: &str) -> Value {
    let properties = json!({ "x": { "type": "string", "description": "A value." } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["x"] });
    json!([{ "type": "function", "function": { "name": name, "description": "A tool.", "parameters": parameters } }])
}

/// Returns whether a template's `source` calls a string method with an argument that begins with `token`.
fn searches_for(source: &str, token: &str) -> bool {
    for method in ["split", "startswith", "endswith"] {
        for quote in ['\'', '"'] {
            if source.contains(&format!("{method}({quote}{token}")) {
                return true;
            }
        }
    }
    false
}
