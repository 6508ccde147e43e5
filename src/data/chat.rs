//! A model's chat template, rendered as `transformers` renders it.

use std::path::Path;
use std::sync::LazyLock;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::monitor::Monitor;

/// Instructions that one rendering may take: room for thousands of turns, but not for an endless loop.
const FUEL: u64 = 20_000_000;

/// For models that have no template of their own.
const PLAIN: &str = "{{ bos_token }}{% for message in messages %}\
    {% if message.role == 'system' %}{{ message.content | trim + '\n\n' }}\
    {% elif message.role == 'user' %}{{ 'User: ' + message.content | trim + '\n\nAssistant:' }}\
    {% elif message.role == 'assistant' %}{{ ' ' + message.content | trim }}{{ eos_token }}\
    {% else %}{{ raise_exception('the plain format has no role ' + message.role) }}{% endif %}{% endfor %}";

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub(crate) role: String,
    pub(crate) content: String,
}

impl Message {
    /// A turn by `system`, `user`, `assistant`, or any other role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub struct ChatTemplate {
    /// Where the template is, for messages.
    origin: String,
    /// A template that does not compile is an error only when it is used.
    environment: std::result::Result<Environment<'static>, String>,
    /// Such as `bos_token`.
    variables: Map<String, Value>,
    is_own: bool,
    uses_date: bool,
}

impl ChatTemplate {
    /// `source` is the model's own template if it has one. A template that asks for the date is told `date`.
    pub fn new(origin: &Path, source: Option<&str>, variables: Map<String, Value>, date: Date) -> Self {
        // These tags only mark the replies for a mask, and Jinja itself does not know them.
        static GENERATION: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern"));
        let text = GENERATION.replace_all(source.unwrap_or(PLAIN), "${1}with${2}").replace("\r\n", "\n");
        Self {
            origin: origin.display().to_string(),
            uses_date: text.contains("strftime_now"),
            environment: compile(text, date).map_err(|cause| cause.to_string()),
            variables,
            is_own: source.is_some(),
        }
    }

    pub fn is_own(&self) -> bool {
        self.is_own
    }

    pub fn warn_if_plain(&self, monitor: &dyn Monitor) {
        if !self.is_own {
            monitor.warning("the model has no chat template, so turns are written as `User:` and `Assistant:`");
        }
    }

    pub fn uses_date(&self) -> bool {
        self.uses_date
    }

    /// The conversation as text, ending with the opening of the assistant's turn if `open_reply`.
    pub fn render(&self, messages: &[Message], open_reply: bool, place: &dyn std::fmt::Display) -> Result<String> {
        let environment = self.environment.as_ref().map_err(|cause| {
            Error::input(
                &self.origin,
                format!("the chat template cannot be read: {cause}"),
                "restore the model's original file",
            )
        })?;
        let mut context = self.variables.clone();
        let given =
            [("messages", json!(messages)), ("add_generation_prompt", json!(open_reply)), ("tools", Value::Null)];
        context.extend(given.map(|(name, value)| (name.to_owned(), value)));
        environment.get_template("chat").and_then(|template| template.render(Serde(&context))).map_err(|cause| {
            let problem = format!("the chat template in {} refuses this conversation: {cause}", self.origin);
            Error::input(place, problem, "change the turns to suit it; some models take no system turn")
        })
    }
}

fn compile(source: String, date: Date) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let invalid = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(invalid(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(|cause| invalid(cause.to_string()))
    });
    environment.add_template_owned("chat", source)?;
    Ok(environment)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: Option<&str>) -> Result<String> {
        let variables = Map::from_iter([("bos_token".to_owned(), json!("<s>"))]);
        let template = ChatTemplate::new(Path::new("template"), source, variables, jiff::civil::date(2025, 3, 4));
        template.render(&[Message::new("system", "Be brief."), Message::new("user", " <b> & {{ x }} ")], true, &"row 1")
    }

    #[test]
    fn a_model_without_a_template_gets_the_plain_format() {
        assert_eq!(render(None).unwrap(), "<s>Be brief.\n\nUser: <b> & {{ x }}\n\nAssistant:");
    }

    #[test]
    fn python_methods_dates_and_generation_tags_work() {
        let source = "{% generation %}\n  {% if tools is none %}\n{{ messages[-1].content.strip().split(' ')[0] }}{% endif %}\
            {%- endgeneration %} {{ strftime_now('%d %b %Y') }}";
        assert_eq!(render(Some(source)).unwrap(), "<b> 04 Mar 2025");
    }

    #[test]
    fn a_refusal_names_the_row_and_gives_the_reason() {
        let message = render(Some("{{ raise_exception('no system turn') }}")).unwrap_err().to_string();
        assert!(message.starts_with("row 1") && message.contains("no system turn"), "{message}");
    }

    #[test]
    fn a_runaway_template_is_stopped() {
        let source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        assert!(render(Some(source)).unwrap_err().to_string().contains("fuel"));
    }
}
