//! Finds a model's chat templates, in Jinja files or in `tokenizer_config.json`.

use serde_json::Value;

use super::tokenizer_config::TokenizerConfig;
use crate::checkpoint::ModelSource;
use crate::data::chat_template::{DEFAULT_TEMPLATE_NAME, TOOL_USE_TEMPLATE_NAME, combine_sources};
use crate::util::error::Result;
use crate::util::files::read_text;
use crate::util::monitor::Monitor;

pub struct TemplateFiles {
    pub default: Option<TemplateFile>,
    /// The template for conversations that have tools.
    pub tool_use: Option<TemplateFile>,
}

pub struct TemplateFile {
    /// Where the template comes from, for messages.
    pub origin: String,
    pub source: String,
}

impl TemplateFiles {
    /// Reads the templates. As in `transformers`, those in the config are ignored if there is a `chat_template.jinja`.
    pub fn read(
        source: &ModelSource,
        config: &TokenizerConfig,
        config_origin: &str,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let default = read_jinja_file(source, "chat_template.jinja", monitor)?;
        let tool_use = read_jinja_file(source, "additional_chat_templates/tool_use.jinja", monitor)?;
        if default.is_some() {
            return Ok(Self { default, tool_use });
        }
        let from_config = |name| {
            let source = find_named_template(config.get("chat_template")?, name)?;
            Some(TemplateFile { origin: config_origin.to_owned(), source: source.to_owned() })
        };
        Ok(Self {
            default: from_config(DEFAULT_TEMPLATE_NAME),
            tool_use: tool_use.or_else(|| from_config(TOOL_USE_TEMPLATE_NAME)),
        })
    }
}

/// Returns the template in the text of a `tokenizer_config.json`, or `None` for any other text. A default template and
/// one for tools are combined into one source.
pub fn template_in_config(text: &str) -> Option<String> {
    let config: Value = serde_json::from_str(text).ok()?;
    let default = find_named_template(&config["chat_template"], DEFAULT_TEMPLATE_NAME)?;
    let Some(tool_use) = find_named_template(&config["chat_template"], TOOL_USE_TEMPLATE_NAME) else {
        return Some(default.to_owned());
    };
    Some(combine_sources(default, tool_use))
}

fn read_jinja_file(source: &ModelSource, file: &str, monitor: &dyn Monitor) -> Result<Option<TemplateFile>> {
    let Some(path) = source.optional_file(file, monitor)? else { return Ok(None) };
    Ok(Some(TemplateFile { origin: path.display().to_string(), source: read_text(&path)? }))
}

/// Finds a template in a config's `chat_template`, which is one source, or a list or mapping of named ones.
fn find_named_template<'a>(chat_template: &'a Value, name: &str) -> Option<&'a str> {
    match chat_template {
        Value::Array(templates) => templates.iter().find(|template| template["name"] == name)?["template"].as_str(),
        Value::Object(templates) => templates.get(name)?.as_str(),
        Value::String(source) if name == DEFAULT_TEMPLATE_NAME => Some(source),
        _ => None,
    }
}
