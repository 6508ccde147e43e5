//! What a reply may be, written as a grammar in `llguidance`'s dialect of Lark: any thoughts, and then JSON under a
//! schema, calls of tools in the model's own format, or free text.

use serde_json::{Value, json};

use super::assistant_format::AssistantFormat;
use super::json_schema::{UnknownKeywords, lark_json, lark_string};
use crate::data::thinking::{CLOSE_TAG, OPEN_TAG, Thinking};
use crate::data::{CallSyntax, Tokenizer, Tool, ToolCallFormat};
use crate::util::error::Result;

/// A Lark terminal for any text.
const ANY_TEXT: &str = "/(?s:.*)/";

/// The replies that a caller accepts.
pub struct ReplyRules<'a> {
    pub thinking: Thinking,
    /// The schema of a reply that calls no tool. Without one, such a reply is free text.
    pub schema: Option<&'a Value>,
    pub tool_calls: Option<ToolCallRules<'a>>,
}

/// The calls that a reply may consist of.
pub struct ToolCallRules<'a> {
    pub format: &'a ToolCallFormat,
    pub tools: &'a [Tool],
    /// Whether the reply must be calls.
    pub is_required: bool,
    /// Whether it may have more than one.
    pub is_parallel: bool,
}

impl<'a> ReplyRules<'a> {
    /// Returns the rules for a reply that is nothing but JSON under `schema`.
    pub fn for_schema(schema: &'a Value) -> Self {
        Self { thinking: Thinking::Off, schema: Some(schema), tool_calls: None }
    }

    pub(super) fn to_lark(&self, format: &AssistantFormat, tokenizer: &Tokenizer, location: &str) -> Result<String> {
        let mut grammar = LarkGrammar { rules: Vec::new(), tokenizer, location };
        let mut answers = Vec::new();
        if let Some(tool_calls) = &self.tool_calls {
            answers.push(grammar.tool_calls(tool_calls)?);
        }
        match (self.schema, &self.tool_calls) {
            (_, Some(ToolCallRules { is_required: true, .. })) => {}
            (Some(schema), _) => answers.push(grammar.json(schema, UnknownKeywords::Refuse)?),
            (None, tool_calls) => answers.push(grammar.free_text(tool_calls.as_ref().map(|calls| calls.format))),
        }
        let answer = grammar.add_rule("", answers.join(" | "));

        let thoughts = match self.thinking {
            Thinking::Off => String::new(),
            Thinking::OpenedByPrompt => grammar.rest_of_thoughts(),
            Thinking::Possible => format!("({} {})?", grammar.markup(OPEN_TAG), grammar.rest_of_thoughts()),
        };
        let before = lark_string(&format.leading_space);
        let after = lark_string(&format.trailing_space);
        Ok(format!("start: {before} {thoughts} {answer} {after}\n{}", grammar.rules.join("\n")))
    }
}

/// A grammar that is being written. Each method returns an expression, and adds the rules that it needs.
struct LarkGrammar<'a> {
    rules: Vec<String>,
    tokenizer: &'a Tokenizer,
    location: &'a str,
}

impl LarkGrammar<'_> {
    /// Adds a rule with these `attributes`, such as `[lazy]`, and returns its name.
    fn add_rule(&mut self, attributes: &str, expression: String) -> String {
        let name = format!("rule_{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {expression}"));
        name
    }

    fn json(&mut self, schema: &Value, unknown_keywords: UnknownKeywords) -> Result<String> {
        Ok(self.add_rule("", lark_json(schema, unknown_keywords, &self.location)?))
    }

    /// Matches text of the chat template, in which a special token stands for itself and not for its spelling.
    fn markup(&self, mut text: &str) -> String {
        let mut pieces = Vec::new();
        for token in self.tokenizer.special_tokens_in(text) {
            if let Some((before, after)) = text.split_once(&self.tokenizer.token_text(token)) {
                pieces.extend([lark_string(before), format!("<[{token}]>")]);
                text = after;
            }
        }
        pieces.push(lark_string(text));
        pieces.join(" ")
    }

    /// Matches any text up to and with the first `end`.
    fn text_until(&mut self, end: &str) -> String {
        if self.tokenizer.special_tokens_in(end).is_empty() {
            self.add_rule("[lazy]", format!("{ANY_TEXT} {}", lark_string(end)))
        } else {
            format!("{ANY_TEXT} {}", self.markup(end))
        }
    }

    fn rest_of_thoughts(&mut self) -> String {
        format!(r"{} /\n{{1,2}}/?", self.text_until(CLOSE_TAG))
    }

    /// Matches a text that would be taken neither for thoughts nor for a call in this `format`.
    fn free_text(&mut self, format: Option<&ToolCallFormat>) -> String {
        let mut terminal = format!(r"FREE_TEXT: {ANY_TEXT} & ~(/\s*/ {} {ANY_TEXT})", lark_string(OPEN_TAG));
        match format.map(ToolCallFormat::marker) {
            Some("") => terminal += r" & ~/\s*[\[{](?s:.*)/",
            Some(marker) => terminal += &format!(" & ~({ANY_TEXT} {} {ANY_TEXT})", lark_string(marker)),
            None => {}
        }
        self.rules.push(terminal);
        "FREE_TEXT".to_owned()
    }

    fn tool_calls(&mut self, rules: &ToolCallRules) -> Result<String> {
        let format = rules.format;
        let calls = rules.tools.iter().map(|tool| self.call(tool, &format.syntax)).collect::<Result<Vec<_>>>()?;
        let call = self.add_rule("", calls.join(" | "));
        let further_calls = match &format.between_calls {
            Some(between_calls) if rules.is_parallel => format!("({} {call})*", self.markup(between_calls)),
            _ => String::new(),
        };
        let before = self.markup(format.before_calls.trim_start());
        Ok(format!("{before} {call} {further_calls} {}", self.markup(format.after_calls.trim_end())))
    }

    fn call(&mut self, tool: &Tool, syntax: &CallSyntax) -> Result<String> {
        let unknown_keywords = if tool.is_strict { UnknownKeywords::Refuse } else { UnknownKeywords::Ignore };
        match syntax {
            CallSyntax::JsonObject { arguments_key } => {
                let start = lark_string(&format!(r#"{{"name": {}, {}: "#, json!(tool.name), json!(arguments_key)));
                Ok(format!(r#"{start} {} "}}""#, self.json(&tool.parameters, unknown_keywords)?))
            }
            CallSyntax::NameThenJson { between } => {
                let arguments = self.json(&tool.parameters, unknown_keywords)?;
                Ok(format!("{} {arguments}", self.markup(&format!("{}{between}", tool.name))))
            }
            CallSyntax::Xml => self.xml_call(tool, unknown_keywords),
        }
    }

    /// Matches a call with an element for each parameter. A string stands there without quotes, so only its `enum` can
    /// be enforced.
    fn xml_call(&mut self, tool: &Tool, unknown_keywords: UnknownKeywords) -> Result<String> {
        const END_OF_VALUE: &str = "\n</parameter>\n";
        let mut pieces = vec![lark_string(&format!("<function={}>\n", tool.name))];
        for (name, schema) in tool.parameters["properties"].as_object().into_iter().flatten() {
            let value = match schema["enum"].as_array() {
                _ if !tool.takes_string(name) => {
                    let mut schema = schema.clone();
                    if let (Some(fields), Some(definitions)) = (schema.as_object_mut(), tool.parameters.get("$defs")) {
                        fields.insert("$defs".to_owned(), definitions.clone());
                    }
                    format!("{} {}", self.json(&schema, unknown_keywords)?, lark_string(END_OF_VALUE))
                }
                Some(options) => {
                    let with_end = |option: &str| lark_string(&format!("{option}{END_OF_VALUE}"));
                    let options: Vec<String> = options.iter().filter_map(Value::as_str).map(with_end).collect();
                    format!("({})", options.join(" | "))
                }
                None => self.text_until(END_OF_VALUE),
            };
            let is_required = tool.parameters["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
            let start = lark_string(&format!("<parameter={name}>\n"));
            pieces.push(format!("({start} {value}){}", if is_required { "" } else { "?" }));
        }
        pieces.push(lark_string("</function>"));
        Ok(pieces.join(" "))
    }
}
