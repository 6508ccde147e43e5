//! A model's chat template, rendered as `transformers` renders it.

use std::fmt::Display;
use std::sync::LazyLock;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, State};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::conversation::TOOL_CALLS;
use super::{Conversation, Message, tojson};
use crate::util::error::{Error, Result};
use crate::util::limits;

/// For base models. It follows the start token, if the tokenizer has one.
pub(super) const PLAIN: &str = "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}\
    {% for message in messages %}\
    {% if message.role == 'system' %}{{ message.content | trim + '\\n\\n' }}\
    {% elif message.role == 'user' %}{{ 'User: ' + message.content | trim + '\\n\\n' }}\
    {% elif message.role == 'tool' %}{{ 'Tool: ' + message.content | trim + '\\n\\n' }}\
    {% elif message.role == 'assistant' %}{{ 'Assistant: ' + message.content | trim }}{{ eos_token }}\
    {% else %}{{ raise_exception('the plain format has no role ' + message.role) }}{% endif %}{% endfor %}\
    {% if add_generation_prompt %}Assistant:{% endif %}";

/// The names that `transformers` gives to a model's templates.
pub(super) const DEFAULT: &str = "default";
pub(super) const TOOL_USE: &str = "tool_use";

/// Characters for private use, which no conversation has.
pub(super) const STAND_IN: &str = "\u{10fffd}\u{10fffc}";

/// Granite's template asks for calls that begin with this, but leaves it to the data to write them.
const CALL_MARKER: &str = "<|tool_call|>";

#[derive(Clone)]
pub struct ChatTemplate {
    /// Where the template is, for messages.
    origin: String,
    pub source: String,
    /// A template that does not compile is an error only when it is used.
    environment: std::result::Result<Environment<'static>, String>,
    /// Such as `bos_token`.
    variables: Map<String, Value>,
    date: Date,
    /// The template that takes the place of this one in a conversation with tools.
    tool_use: Option<Box<ChatTemplate>>,
}

/// One of a model's templates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NamedTemplate<'a> {
    /// `default` or `tool_use`.
    pub name: &'static str,
    pub source: &'a str,
}

impl ChatTemplate {
    /// A template that asks for the date is told `date`.
    pub fn new(origin: String, source: &str, variables: Map<String, Value>, date: Date) -> Self {
        // These tags only mark the replies for a mask, and Jinja itself does not know them.
        static GENERATION: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern"));
        let source = source.replace("\r\n", "\n");
        let environment = compile(GENERATION.replace_all(&source, "${1}with${2}").into_owned(), date);
        let environment = environment.map_err(|cause| cause.to_string());
        Self { origin, source, environment, variables, date, tool_use: None }
    }

    /// With a second template, for conversations that have tools.
    pub(super) fn with_tool_use(self, origin: String, source: &str) -> Self {
        let tool_use = Self::new(origin, source, self.variables.clone(), self.date);
        Self { tool_use: Some(Box::new(tool_use)), ..self }
    }

    /// Another template for the same tokenizer and day. Unless it is the same one, it serves for tools too.
    pub fn replaced(&self, origin: String, source: &str) -> Self {
        let other = Self::new(origin, source, self.variables.clone(), self.date);
        Self { tool_use: self.tool_use.clone().filter(|_| other.source == self.source), ..other }
    }

    pub(super) fn with_changed_sources(&self, change: &dyn Fn(&str) -> String) -> Self {
        let changed = Self::new(self.origin.clone(), &change(&self.source), self.variables.clone(), self.date);
        Self { tool_use: self.tool_use.as_ref().map(|other| Box::new(other.with_changed_sources(change))), ..changed }
    }

    /// The default template, and then the one for tools if there is one.
    pub fn sources(&self) -> Vec<NamedTemplate<'_>> {
        let mut sources = vec![NamedTemplate { name: DEFAULT, source: &self.source }];
        if let Some(tool_use) = &self.tool_use {
            sources.push(NamedTemplate { name: TOOL_USE, source: &tool_use.source });
        }
        sources
    }

    /// The named tokens, such as `bos_token`.
    pub fn variables(&self) -> &Map<String, Value> {
        &self.variables
    }

    fn chosen(&self, has_tools: bool) -> &Self {
        self.tool_use.as_deref().filter(|_| has_tools).unwrap_or(self)
    }

    pub(super) fn origin_for(&self, conversation: &Conversation) -> &str {
        &self.chosen(conversation.tools.is_some()).origin
    }

    pub fn uses_date(&self) -> bool {
        self.sources().iter().any(|named| named.source.contains("strftime_now"))
    }

    /// A list of one tool with this name, and with every field that templates read.
    pub(super) fn sample_tools(name: &str) -> Value {
        let properties = json!({ "x": { "type": "string", "description": "A value." } });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["x"] });
        json!([{ "type": "function", "function": { "name": name, "description": "A tool.", "parameters": parameters } }])
    }

    /// Whether the template that is chosen for a conversation with tools writes them out.
    pub fn renders_tools(&self) -> bool {
        const NAME: &str = "zq7tool";
        let request = Message::new("user", "a");
        // Some templates have a place for tools only in a system turn.
        [vec![request.clone()], vec![Message::new("system", "b"), request]].into_iter().any(|messages| {
            let conversation = Conversation { messages, tools: Some(Self::sample_tools(NAME)) };
            self.render(&conversation, true, &"").is_ok_and(|text| text.to_lowercase().contains(NAME))
        })
    }

    /// Whether the template for a conversation with tools has a form for calls. If not, they are written into the
    /// reply's text, or they would be lost.
    pub fn renders_tool_calls(&self) -> bool {
        self.chosen(true).reads_calls()
    }

    fn reads_calls(&self) -> bool {
        self.source.contains(TOOL_CALLS)
    }

    /// Whether `token` is markup that belongs in a turn's text: the template looks for it there, as for `</think>`, or
    /// leaves it to the turns to write it.
    pub(super) fn expects_in_turns(&self, token: &str) -> bool {
        let is_call_marker = token == CALL_MARKER && !self.reads_calls();
        let is_looked_for = |source: &str| {
            let opening = |quote| ["split(", "startswith(", "endswith("].map(|call| format!("{call}{quote}{token}"));
            ['\'', '"'].into_iter().flat_map(opening).any(|search| source.contains(&search))
        };
        is_call_marker || self.sources().iter().any(|named| is_looked_for(named.source))
    }

    /// The conversation as text, ending with the opening of the assistant's turn if `open_reply`.
    pub fn render(&self, conversation: &Conversation, open_reply: bool, place: &dyn Display) -> Result<String> {
        self.chosen(conversation.tools.is_some()).render_own(conversation, open_reply, place)
    }

    fn render_own(&self, conversation: &Conversation, open_reply: bool, place: &dyn Display) -> Result<String> {
        let environment = self.environment.as_ref().map_err(|cause| {
            let problem = format!("the chat template cannot be read: {cause}");
            Error::input(&self.origin, problem, "correct it, or restore the model's original file")
        })?;
        let turn = |message: &Message| match message.calls_tools() && !self.reads_calls() {
            true => {
                let marker = if self.source.contains(CALL_MARKER) { CALL_MARKER } else { "" };
                Message::new(&message.role, message.content_with_tool_calls(marker)).to_json()
            }
            false => {
                let mut turn = message.to_json();
                if let Some(result) = message.result.clone().filter(|_| self.source.contains("content is mapping")) {
                    turn["content"] = result;
                }
                turn
            }
        };
        let given = [
            ("messages", conversation.messages.iter().map(turn).collect()),
            ("add_generation_prompt", json!(open_reply)),
            ("tools", json!(conversation.tools)),
            ("documents", Value::Null),
        ];
        let mut context = self.variables.clone();
        context.extend(given.map(|(name, value)| (name.to_owned(), value)));
        let mut text = Bounded(Vec::new());
        let rendered = environment
            .get_template("chat")
            .and_then(|template| template.render_captured_to(Serde(&context), &mut text).map(drop));
        let remedy = format!("shorten the row, or correct the template in {}", self.origin);
        limits::check(
            place,
            "what the chat template writes",
            text.0.len() as u64,
            limits::MAX_RENDERED_BYTES,
            &remedy,
        )?;
        rendered.map(|()| String::from_utf8_lossy(&text.0).into_owned()).map_err(|cause| {
            if causes(&cause).any(|cause| cause.kind() == ErrorKind::OutOfFuel) {
                return Error::input(place, "the chat template's work is over the limit", remedy);
            }
            let problem = format!("the chat template in {} refuses this conversation: {cause}", self.origin);
            Error::input(place, problem, "change the turns to suit it; some models take no system turn")
        })
    }
}

/// Takes nothing more once it is over the limit.
struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() as u64 > limits::MAX_RENDERED_BYTES { Ok(0) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn causes(error: &minijinja::Error) -> impl Iterator<Item = &minijinja::Error> {
    std::iter::successors(Some(error), |&error| std::error::Error::source(error)?.downcast_ref())
}

fn compile(source: String, date: Date) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let invalid = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(limits::TEMPLATE_FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson::filter);
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(invalid(message)));
    environment.add_function("strftime_now", move |state: &State, format: String| {
        // A few bytes of format may pad to hundreds.
        state.consume_fuel(format.len() as u64)?;
        jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(|cause| invalid(cause.to_string()))
    });
    environment.add_template_owned("chat", source)?;
    Ok(environment)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(source: &str) -> ChatTemplate {
        let variables = Map::from_iter([("eos_token".to_owned(), json!("</s>"))]);
        ChatTemplate::new("template".into(), source, variables, jiff::civil::date(2025, 3, 4))
    }

    fn render(source: &str) -> Result<String> {
        let messages = vec![Message::new("system", "Be brief."), Message::new("user", " <b> & {{ x }} ")];
        template(source).render(&messages.into(), true, &"row 1")
    }

    #[test]
    fn replies_are_found_where_a_template_rewrites_earlier_turns() {
        // As Qwen3's, it gives only the last reply a block for thoughts. As Mistral's, it moves the system turn.
        let source = "{% for m in messages[1:] %}<{{ m.role }}>{% if m.role == 'user' and loop.revindex < 3 %}\
            {{ messages[0].content }}{% elif loop.last %}<think/>{% endif %}{{ m.content | trim }}</s>{% endfor %}\
            {% if add_generation_prompt %}<assistant>{% endif %}";
        let turns = [("system", "S"), ("user", "same"), ("assistant", " same "), ("user", "é"), ("assistant", "</s>é")];
        let (template, talk) = (template(source), Vec::from(turns.map(|(role, text)| Message::new(role, text))).into());
        let whole = template.render(&talk, false, &"").unwrap();
        let [first, last] = [2, 4].map(|index| template.locate(&talk, index, &whole, &"").unwrap());
        assert_eq!((&whole[..first.start], &whole[first]), ("<user>same</s><assistant>", "same"));
        assert_eq!(&whole[last], "<think/></s>é");
    }

    #[test]
    fn a_call_is_found_where_the_template_insists_on_it() {
        let source = "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}\
            {% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function.name }}</s>{% else %}({{ m.content }}){% endif %}{% endfor %}";
        let mut call = Message::new("assistant", "");
        call.more.insert(TOOL_CALLS.into(), json!([{ "function": { "name": "f" } }]));
        let talk = vec![Message::new("user", "[CALL]f</s>"), call, Message::new("tool", "7")].into();
        let whole = template(source).render(&talk, false, &"").unwrap();
        assert_eq!(template(source).locate(&talk, 1, &whole, &"").unwrap(), 13..24);
    }

    #[test]
    fn the_plain_format_names_the_speakers() {
        assert_eq!(render(PLAIN).unwrap(), "Be brief.\n\nUser: <b> & {{ x }}\n\nAssistant:");
    }

    #[test]
    fn python_methods_dates_and_generation_tags_work() {
        let source = "{% generation %}\n  {% if tools is none %}\n{{ messages[-1].content.strip().split(' ')[0] }}{% endif %}\
            {%- endgeneration %} {{ strftime_now('%d %b %Y') }}";
        assert_eq!(render(source).unwrap(), "<b> 04 Mar 2025");
    }

    #[test]
    fn a_refusal_names_the_row_and_gives_the_reason() {
        let message = render("{{ raise_exception('no system turn') }}").unwrap_err().to_string();
        assert!(message.starts_with("row 1") && message.contains("no system turn"), "{message}");
    }

    #[test]
    fn a_runaway_template_is_stopped() {
        let repeated = |step: &str, end: &str| {
            format!(
                "{{% set ns = namespace(v='x') %}}{{% for a in range(300) %}}{{% set ns.v = {step} %}}{{% endfor %}}{end}"
            )
        };
        for source in [
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "{% set line = 'x' * 99999 %}{% for a in range(99999) %}{{ line }}{% endfor %}",
            "{% macro twice(s) %}{{ twice(s ~ s) }}{% endmacro %}{{ twice('x') }}",
            "{{ ('x' * 999999).replace('x', 'x' * 999999) | length }}",
            "{{ (['x' * 999999] * 999999) | tojson | length }}",
            "{{ range(99999) | tojson(separators=['x' * 999999, '']) | length }}",
            "{{ strftime_now('%255Y' * 9999999) | length }}",
            &repeated("ns.v ~ ns.v", ""),
            &repeated("[ns.v, ns.v] if a < 60 else ns.v", "{{ ns.v | tojson }}"),
            &repeated("{'a': ns.v}", "{{ ns.v | tojson }}"),
        ] {
            let message = render(source).unwrap_err().to_string();
            assert!(message.starts_with("row 1") && message.contains("over the limit"), "{source}: {message}");
        }
    }

    #[test]
    fn the_largest_row_is_within_the_limits() {
        let text = "x".repeat(limits::MAX_ROW_BYTES as usize);
        let source = "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim | tojson + '</s>' }}{% endfor %}";
        let rendered = template(source).render(&vec![Message::new("user", &text)].into(), false, &"").unwrap();
        assert!(rendered == format!("<user>\"{text}\"</s>"));
    }
}
