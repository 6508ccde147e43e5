//! Tests of rendering, of its limits, and of the spans of turns.

use serde_json::{Map, json};

use super::{ChatTemplate, PLAIN_TEMPLATE};
use crate::data::conversation::{Conversation, Message, TOOL_CALLS};
use crate::util::error::Result;
use crate::util::limits;

fn template(source: &str) -> ChatTemplate {
    let mut variables = Map::new();
    variables.insert("eos_token".to_owned(), json!("</s>"));
    ChatTemplate::new("template".into(), source, variables, jiff::civil::date(2025, 3, 4))
}

/// Renders a short prompt, which error messages call "row 1".
fn render(source: &str) -> Result<String> {
    let messages = vec![Message::new("system", "Be brief."), Message::new("user", " <b> & {{ x }} ")];
    template(source).render(&messages.into(), true, &"row 1")
}

#[test]
fn replies_are_found_where_a_template_rewrites_earlier_turns() {
    // Like Qwen3's, it gives only the last reply a `<think>` block. Like Mistral's, it moves the system turn.
    let template = template(
        "{% for m in messages[1:] %}<{{ m.role }}>{% if m.role == 'user' and loop.revindex < 3 %}\
        {{ messages[0].content }}{% elif loop.last %}<think/>{% endif %}{{ m.content | trim }}</s>{% endfor %}\
        {% if add_generation_prompt %}<assistant>{% endif %}",
    );
    let conversation = Conversation::from(vec![
        Message::new("system", "S"),
        Message::new("user", "same"),
        Message::new("assistant", " same "),
        Message::new("user", "é"),
        Message::new("assistant", "</s>é"),
    ]);
    let rendered = template.render(&conversation, false, &"").unwrap();

    let first_reply = template.turn_span(&conversation, 2, &rendered, &"").unwrap();
    assert_eq!(&rendered[..first_reply.start], "<user>same</s><assistant>");
    assert_eq!(&rendered[first_reply], "same");
    let last_reply = template.turn_span(&conversation, 4, &rendered, &"").unwrap();
    assert_eq!(&rendered[last_reply], "<think/></s>é");
}

#[test]
fn a_tool_call_is_found_where_the_template_requires_it_before_a_result() {
    let template = template(
        "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}\
        {% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function.name }}</s>{% else %}({{ m.content }}){% endif %}{% endfor %}",
    );
    let mut call = Message::new("assistant", "");
    call.extra_fields.insert(TOOL_CALLS.into(), json!([{ "function": { "name": "f" } }]));
    let conversation = Conversation::from(vec![Message::new("user", "[CALL]f</s>"), call, Message::new("tool", "7")]);
    let rendered = template.render(&conversation, false, &"").unwrap();
    assert_eq!(template.turn_span(&conversation, 1, &rendered, &"").unwrap(), 13..24);
}

#[test]
fn the_plain_template_names_the_speakers() {
    assert_eq!(render(PLAIN_TEMPLATE).unwrap(), "Be brief.\n\nUser: <b> & {{ x }}\n\nAssistant:");
}

#[test]
fn python_methods_dates_and_generation_tags_work() {
    let source = "{% generation %}\n  {% if tools is none %}\n{{ messages[-1].content.strip().split(' ')[0] }}{% endif %}\
        {%- endgeneration %} {{ strftime_now('%d %b %Y') }}";
    assert_eq!(render(source).unwrap(), "<b> 04 Mar 2025");
}

#[test]
fn a_raised_exception_names_the_row_and_gives_the_reason() {
    let message = render("{{ raise_exception('no system turn') }}").unwrap_err().to_string();
    assert!(message.starts_with("row 1") && message.contains("no system turn"), "{message}");
}

#[test]
fn a_runaway_template_is_stopped() {
    let assign_300_times = |expression: &str, epilogue: &str| {
        format!(
            "{{% set ns = namespace(v='x') %}}{{% for a in range(300) %}}{{% set ns.v = {expression} %}}{{% endfor %}}{epilogue}"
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
        &assign_300_times("ns.v ~ ns.v", ""),
        &assign_300_times("[ns.v, ns.v] if a < 60 else ns.v", "{{ ns.v | tojson }}"),
        &assign_300_times("{'a': ns.v}", "{{ ns.v | tojson }}"),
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
