//! A chat template that carries an adapter's prompt, so that other programs need only the user's text.
//!
//! The model's own template stands unchanged between a preamble, which rewrites `messages`, and the prefill. Jinja
//! comments mark the three parts, so that the model's template can be cut out again.

use serde_json::Value;

use super::PromptFormat;

const PREAMBLE_START: &str = "{#- Temper: the prompt that this model was trained with. #}\n";
const MODEL_TEMPLATE_START: &str = "\n{#- Temper: the model's own template follows. #}\n";
/// The empty expression keeps Jinja from stripping the whitespace that ends the model's own template.
const MODEL_TEMPLATE_END: &str = "{{ '' }}{# Temper: the start of the reply. #}";

/// Returns `template`, changed to prompt as `format` does.
///
/// It adds the system message unless the conversation has one, puts the prompt around the last user message, and adds
/// the prefill after the generation prompt.
pub fn with_prompt(template: &str, format: &PromptFormat) -> String {
    if format.system.is_none() && format.prompt.is_none() && format.prefill.is_empty() {
        return template.to_owned();
    }
    let preamble = preamble(format);
    // Jinja drops one newline at the end of a template, and this one no longer ends there.
    let template = template.strip_suffix('\n').unwrap_or(template);
    let prefill = format!("{{{{ {} if add_generation_prompt else '' }}}}", jinja_string(format.effective_prefill()));
    format!("{PREAMBLE_START}{preamble}{MODEL_TEMPLATE_START}{template}{MODEL_TEMPLATE_END}{prefill}\n")
}

/// Undoes [`with_prompt`]: returns a template that renders as the one it was given. Any other is returned as it is.
pub fn without_prompt(template: &str) -> String {
    match model_template_in(template) {
        // Jinja will drop one newline at the end, so the last one is doubled.
        Some(inner) if inner.ends_with('\n') => format!("{inner}\n"),
        Some(inner) => inner.to_owned(),
        None => template.to_owned(),
    }
}

fn model_template_in(template: &str) -> Option<&str> {
    let (_preamble, rest) = template.strip_prefix(PREAMBLE_START)?.split_once(MODEL_TEMPLATE_START)?;
    let (model_template, _prefill) = rest.split_once(MODEL_TEMPLATE_END)?;
    Some(model_template)
}

/// Returns the Jinja that rewrites `messages`.
fn preamble(format: &PromptFormat) -> String {
    let mut lines = vec!["{%- set temper = namespace(messages=[], request=-1) %}"];
    let add_system_message;
    if let Some(system) = &format.system {
        let content = jinja_string(system);
        add_system_message = format!("    {{%- set temper.messages = [{{'role': 'system', 'content': {content}}}] %}}");
        lines.extend(["{%- if messages[0]['role'] != 'system' %}", &add_system_message, "{%- endif %}"]);
    }
    let content = user_message_expression(format);
    let add_user_message =
        format!("        {{%- set temper.messages = temper.messages + [{{'role': 'user', 'content': {content}}}] %}}");
    lines.extend([
        "{%- for message in messages %}",
        "    {%- if message['role'] == 'user' %}{% set temper.request = loop.index0 %}{% endif %}",
        "{%- endfor %}",
        "{%- for message in messages %}",
        "    {%- if loop.index0 == temper.request and message['content'] is string %}",
        &add_user_message,
        "    {%- else %}",
        "        {%- set temper.messages = temper.messages + [message] %}",
        "    {%- endif %}",
        "{%- endfor %}",
        "{%- set messages = temper.messages %}",
    ]);
    lines.join("\n")
}

/// Returns a Jinja expression for the prompt with the content of `message` in place of each `{input}`.
fn user_message_expression(format: &PromptFormat) -> String {
    let is_trimmed = format.prompt.is_some() && !format.verbatim;
    let input = if is_trimmed { "(message['content'] | trim)" } else { "message['content']" };
    let prompt = format.prompt.as_deref().unwrap_or(PromptFormat::INPUT_PLACEHOLDER);
    let literals: Vec<String> = prompt.split(PromptFormat::INPUT_PLACEHOLDER).map(jinja_string).collect();
    literals.join(&format!(" ~ {input} ~ "))
}

/// Quotes `text` as a string literal. JSON's strings are valid in Jinja too.
fn jinja_string(text: &str) -> String {
    Value::from(text).to_string()
}
