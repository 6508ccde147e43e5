use jiff::civil::Date;
use serde_json::json;

use super::*;
use crate::data::chat_template::ChatTemplate;

/// Returns a parser for a template that writes the calls of `m` with this Jinja.
fn parser_for(calls: &str) -> ReplyParser {
    let source = format!("{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ m.content }}}}{calls}<end>{{% endfor %}}");
    let format = ChatTemplate::new(String::new(), &source, Map::new(), Date::default()).tool_call_format().unwrap();
    let parameters = json!({ "properties": { "city": { "type": "string" }, "days": { "type": "integer" } } });
    let tools = vec![Tool { name: "weather".into(), parameters, is_strict: false }];
    ReplyParser { starts_in_thoughts: false, tool_calls: Some(ToolCallParser::new(format, tools)) }
}

fn tagged_parser() -> ReplyParser {
    parser_for(
        "{% for c in m.tool_calls %}{{ '\n<tool_call>\n' ~ c.function | tojson ~ '\n</tool_call>' }}{% endfor %}",
    )
}

/// Parses `text` whole, and checks that each of its starts gives a start of each part.
#[track_caller]
fn parse(parser: &ReplyParser, text: &str) -> ParsedReply {
    let whole = parser.parse(text, true);
    let mut previous = ParsedReply::default();
    let starts = text.char_indices().map(|(offset, _)| &text[..offset]).chain([text]);
    for next in starts.map(|start| parser.parse(start, false)).chain([whole.clone()]) {
        assert!(next.thoughts.starts_with(&previous.thoughts), "{previous:?} {next:?}");
        assert!(next.content.starts_with(&previous.content), "{previous:?} {next:?}");
        assert!(next.tool_calls.starts_with(&previous.tool_calls), "{previous:?} {next:?}");
        previous = next;
    }
    whole
}

#[test]
fn calls_are_read_in_the_format_that_the_template_writes() {
    let object = r#"{"name": "weather", "arguments": {"city": "12", "days": 2}}"#;
    let arguments = r#"{"city": "12", "days": 2}"#;
    let xml = "<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>";
    let xml_template =
        "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}></function></tool_call>{% endfor %}";
    let named_template =
        "{% for c in m.tool_calls %}[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}";
    for (parser, text) in [
        (tagged_parser(), format!("<tool_call>\n{object}\n</tool_call>\n<tool_call>{object}</tool_call>")),
        (parser_for("{# <tool_call> #}"), format!("<tool_call>\n{object}\n</tool_call>\n<tool_call>{object}")),
        (
            parser_for("{# <|tool_call|> #}"),
            format!(r#"<|tool_call|> [{object},{{"arguments": {arguments}, "name": "weather"}}]"#),
        ),
        (parser_for(""), format!("[{object}, {object}]")),
        (parser_for(""), format!("<|python_tag|>{0}\n{0}", object.replace("arguments", "parameters"))),
        (parser_for(named_template), format!("[CALL]weather[ARGS]{arguments}").repeat(2)),
        (parser_for(xml_template), format!("<tool_call>\n{xml}\n</tool_call>\n").repeat(2)),
    ] {
        let call = ToolCall { name: "weather".into(), arguments: json!({ "city": "12", "days": 2 }) };
        assert_eq!(
            parse(&parser, &text),
            ParsedReply { tool_calls: vec![call; 2], ..ParsedReply::default() },
            "{text}"
        );
    }
}

#[test]
fn text_around_calls_is_content_and_so_is_a_call_that_cannot_be_made() {
    let call = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"</tool_call>\"}}\n</tool_call>";
    let reply =
        parse(&tagged_parser(), &format!("<think>\nHm.\n</think>\n\nLet me see.\n{call}\nAnd\n{call}<tool_call>{{"));
    assert_eq!(reply.thoughts, "Hm.");
    assert_eq!(reply.content, "Let me see.\nAnd\n<tool_call>{");
    assert_eq!(reply.tool_calls.len(), 2);

    for text in
        [" Plain <tool text \n", "See <tool_call>{\"name\": \"weather\"", &call.replace("weather", "other"), "{}"]
    {
        for parser in [tagged_parser(), parser_for("")] {
            assert_eq!(parse(&parser, text), ParsedReply { content: text.into(), ..ParsedReply::default() });
        }
    }
}

#[test]
fn thoughts_end_at_their_tag_or_with_the_reply() {
    for (starts_in_thoughts, text, thoughts, content) in [
        (true, "a < b\n</think>\n\nYes ", "a < b", "Yes "),
        (true, "cut off </thi", "cut off </thi", ""),
        (false, "<thin ice", "", "<thin ice"),
        (false, "Write <think> so.</think>", "", "Write <think> so.</think>"),
    ] {
        let reply = parse(&ReplyParser { starts_in_thoughts, tool_calls: None }, text);
        assert_eq!([reply.thoughts, reply.content], [thoughts, content]);
    }
}
