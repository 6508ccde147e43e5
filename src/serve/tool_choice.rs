//! A request's `tools`, `tool_choice` and `parallel_tool_calls`.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use crate::data::Tool;
use crate::util::error::{did_you_mean, excerpt};

/// The most tools in a request, as in OpenAI's interface.
const MAX_TOOLS: usize = 128;

/// The calls that a request allows.
pub struct ToolChoice {
    /// The tools that may be called. There is at least one.
    pub tools: Vec<Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
}

impl ToolChoice {
    /// Takes the `listed` tools of the conversation. Returns `None` if none of them may be called.
    pub fn parse(fields: &Fields, listed: Option<&Value>) -> Result<Option<Self>, ApiError> {
        let mut tools = parse_tools(listed.and_then(Value::as_array).map_or(&[], Vec::as_slice))?;
        let mut is_parallel = fields.boolean("parallel_tool_calls")?.unwrap_or(true);
        let choice = fields.value("tool_choice");
        let is_required = match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("none"), _) => return Ok(None),
            (Some("auto"), _) => false,
            _ if choice.is_null() => false,
            _ if tools.is_empty() => return Err(ApiError::invalid_field("tool_choice", "needs `tools`")),
            (Some("required"), _) => true,
            (_, Some(name)) => {
                let names: Vec<&str> = tools.iter().map(|tool| tool.name.as_str()).collect();
                if !names.contains(&name) {
                    let name = excerpt(name);
                    let problem = format!("names {name}, which is not in `tools`; {}", did_you_mean(&name, &names));
                    return Err(ApiError::invalid_field("tool_choice", problem));
                }
                tools.retain(|tool| tool.name == name);
                is_parallel = false;
                true
            }
            _ => {
                let problem =
                    r#"must be "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}"#;
                return Err(ApiError::invalid_field("tool_choice", problem));
            }
        };
        Ok((!tools.is_empty()).then_some(Self { tools, is_required, is_parallel }))
    }

    /// Returns whether the request asks for more than a model does when it is left to itself.
    pub fn needs_grammar(&self) -> bool {
        self.is_required || !self.is_parallel || self.tools.iter().any(|tool| tool.is_strict)
    }
}

fn parse_tools(listed: &[Value]) -> Result<Vec<Tool>, ApiError> {
    if listed.len() > MAX_TOOLS {
        return Err(ApiError::invalid_field("tools", format!("may have {MAX_TOOLS} entries")));
    }
    let mut tools: Vec<Tool> = Vec::new();
    for (index, entry) in listed.iter().enumerate() {
        let refuse = |problem: &str| ApiError::invalid_field(&format!("tools[{index}]"), problem);
        let function = entry.get("function").unwrap_or(entry);
        let Some(name) = function["name"].as_str().filter(|name| !name.trim().is_empty()) else {
            return Err(refuse(r#"must be {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}"#));
        };
        if tools.iter().any(|tool| tool.name == name) {
            return Err(refuse("has the name of an earlier tool; rename it"));
        }
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({ "properties": {}, "additionalProperties": false }),
            schema @ Value::Object(_) if schema["type"].is_null() || schema["type"] == "object" => schema.clone(),
            _ => return Err(refuse(r#"must have the JSON schema of an object as its `parameters`"#)),
        };
        parameters["type"] = "object".into();
        tools.push(Tool { name: name.to_owned(), parameters, is_strict: function["strict"] == true });
    }
    Ok(tools)
}
