//! A chat template that carries an adapter's prompt, so that other programs need only the user's text.
//!
//! The model's own template stands unchanged between a preamble, which rewrites `messages`, and the prefill.

use serde_json::Value;

use super::PromptFormat;

const PREAMBLE_START: &str = "{#- Temper: the prompt that this model was trained with. #}\n";
const OWN_START: &str = "\n{#- Temper: the model's own template follows. #}\n";
/// The empty expression keeps Jinja from stripping the whitespace that ends the model's own template.
const OWN_END: &str = "{{ '' }}{# Temper: the start of the reply. #}";

/// JSON's strings are Jinja's too.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// `template`, changed to prompt as `usage` does: with its system turn unless the conversation has one, its prompt
/// around the user's last turn, and its prefill after the opening of the reply.
pub fn with_prompt(template: &str, usage: &PromptFormat) -> String {
    if usage.system.is_none() && usage.prompt.is_none() && usage.prefill.is_empty() {
        return template.to_owned();
    }
    let input =
        if usage.prompt.is_none() || usage.verbatim { "message['content']" } else { "(message['content'] | trim)" };
    let parts =
        usage.prompt.as_deref().unwrap_or(PromptFormat::INPUT_PLACEHOLDER).split(PromptFormat::INPUT_PLACEHOLDER);
    let user_turn = Vec::from_iter(parts.map(literal)).join(&format!(" ~ {input} ~ "));

    let mut lines = vec!["{%- set temper = namespace(messages=[], request=-1) %}".to_owned()];
    if let Some(system) = &usage.system {
        lines.extend([
            "{%- if messages[0]['role'] != 'system' %}".to_owned(),
            format!("    {{%- set temper.messages = [{{'role': 'system', 'content': {}}}] %}}", literal(system)),
            "{%- endif %}".to_owned(),
        ]);
    }
    lines.extend([
        "{%- for message in messages %}".to_owned(),
        "    {%- if message['role'] == 'user' %}{% set temper.request = loop.index0 %}{% endif %}".to_owned(),
        "{%- endfor %}".to_owned(),
        "{%- for message in messages %}".to_owned(),
        "    {%- if loop.index0 == temper.request and message['content'] is string %}".to_owned(),
        format!(
            "        {{%- set temper.messages = temper.messages + [{{'role': 'user', 'content': {user_turn}}}] %}}"
        ),
        "    {%- else %}".to_owned(),
        "        {%- set temper.messages = temper.messages + [message] %}".to_owned(),
        "    {%- endif %}".to_owned(),
        "{%- endfor %}".to_owned(),
        "{%- set messages = temper.messages %}".to_owned(),
    ]);
    // Jinja drops one newline at the end of a template, and this one no longer ends there.
    let own = template.strip_suffix('\n').unwrap_or(template);
    let prefill = format!("{{{{ {} if add_generation_prompt else '' }}}}", literal(usage.effective_prefill()));
    format!("{PREAMBLE_START}{}{OWN_START}{own}{OWN_END}{prefill}\n", lines.join("\n"))
}

/// A template that renders as the one which [`with_prompt`] was given. Any other is returned as it is.
pub fn without_prompt(template: &str) -> String {
    let own = template.strip_prefix(PREAMBLE_START).and_then(|rest| rest.split_once(OWN_START)?.1.split_once(OWN_END));
    match own {
        Some((own, _)) if own.ends_with('\n') => format!("{own}\n"),
        Some((own, _)) => own.to_owned(),
        None => template.to_owned(),
    }
}
