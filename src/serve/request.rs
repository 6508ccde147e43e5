//! A request for completions, parsed and checked.

use std::sync::Arc;

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use super::tool_choice::ToolChoice;
use crate::api::GenerateOptions;
use crate::api::prompt::PromptInput;
use crate::data::{Conversation, Row, conversation_with_tools, read_messages, template_variables};

/// What error messages call the place of a prompt.
pub const REQUEST_LOCATION: &str = "the request";

/// The most replies to one request.
const MAX_REPLIES: usize = 64;
/// The most stop strings in a request, and the most stop tokens.
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
/// The most alternatives that come with a token's log-probability.
const MAX_TOP_LOG_PROBS: usize = 20;

/// The URL that a request for completions came to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    /// `/v1/chat/completions`.
    Chat,
    /// `/v1/completions`.
    Text,
}

impl Endpoint {
    /// Returns the fields that only this endpoint honours.
    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &[
                "messages",
                "tools",
                "tool_choice",
                "parallel_tool_calls",
                "top_logprobs",
                "chat_template_kwargs",
                "continue_final_message",
                "add_generation_prompt",
            ],
            Self::Text => &["prompt"],
        }
    }

    /// Returns the most tokens in a reply where the request names no limit.
    fn default_max_tokens(self) -> usize {
        match self {
            Self::Chat => 1024,
            Self::Text => 16,
        }
    }
}

pub struct CompletionRequest {
    pub endpoint: Endpoint,
    /// The name of an adapter, of the base model, or of dispatch.
    pub model: String,
    /// There is at least one prompt, and all are of one style.
    pub prompts: Vec<PromptInput>,
    /// The number of replies to each prompt.
    pub n: usize,
    /// The request's options, with the defaults of OpenAI's interface for those that it leaves out.
    pub options: GenerateOptions,
    /// Whether the request itself set `options.max_new_tokens`.
    pub sets_max_tokens: bool,
    /// Whether the request itself set `options.temperature`.
    pub sets_temperature: bool,
    pub stop_token_ids: Vec<u32>,
    pub skip_special_tokens: bool,
    /// The JSON schema of `response_format`.
    pub schema: Option<Value>,
    /// It is `None` if no tool may be called.
    pub tool_choice: Option<ToolChoice>,
    /// If set, the response has each token's log-probability, with this many alternatives.
    pub top_log_probs: Option<usize>,
    pub is_streaming: bool,
    /// Whether a stream ends with a chunk that counts the tokens.
    pub include_usage: bool,
    pub cache_salt: Option<Arc<str>>,
}

impl CompletionRequest {
    /// Parses a body. It may ask for up to `token_limit` tokens in a reply, and gets `default_seed` if it has no seed.
    pub fn parse(body: &[u8], endpoint: Endpoint, token_limit: usize, default_seed: u64) -> Result<Self, ApiError> {
        let fields = Fields::parse(body)?;
        fields.check_supported(endpoint.fields())?;
        let mut tool_choice = None;
        let prompts: Vec<PromptInput> = match endpoint {
            Endpoint::Chat => {
                let mut conversation = parse_conversation(&fields)?;
                tool_choice = ToolChoice::parse(&fields, conversation.tools.as_ref())?;
                // A model that is shown tools will call them.
                if tool_choice.is_none() {
                    conversation.tools = None;
                }
                let continues = continues_final_message(&fields)?;
                vec![if continues { PromptInput::Continued(conversation) } else { PromptInput::Chat(conversation) }]
            }
            Endpoint::Text => fields.texts("prompt")?.into_iter().map(PromptInput::Raw).collect(),
        };
        let n = fields.number_in("n", 1..=MAX_REPLIES)?.unwrap_or(1);
        if !(1..=MAX_REPLIES).contains(&(prompts.len() * n)) {
            let problem = format!("must ask for 1 to {MAX_REPLIES} replies, counting `n`");
            return Err(ApiError::invalid_field("prompt", problem));
        }
        let stop = parse_stop_strings(&fields)?;
        let stop_token_ids = parse_stop_token_ids(&fields)?;

        let max_completion_tokens = fields.number_in("max_completion_tokens", 1..=token_limit)?;
        let max_tokens = max_completion_tokens.or(fields.number_in("max_tokens", 1..=token_limit)?);
        let temperature = fields.number_in("temperature", 0.0..=2.0)?;
        let options = GenerateOptions {
            max_new_tokens: max_tokens.unwrap_or(endpoint.default_max_tokens().min(token_limit)),
            temperature: temperature.unwrap_or(1.0),
            top_k: fields.get("top_k", "a whole number, 0 for all")?,
            top_p: parse_top_p(&fields)?,
            seed: fields.get::<i64>("seed", "a whole number")?.map_or(default_seed, i64::cast_unsigned),
            stop,
            ..GenerateOptions::default()
        };
        let Some(model) = fields.get("model", "a name")? else {
            return Err(ApiError::invalid_field("model", "is missing; /v1/models lists the names"));
        };
        Ok(Self {
            endpoint,
            model,
            prompts,
            n,
            options,
            sets_max_tokens: max_tokens.is_some(),
            sets_temperature: temperature.is_some(),
            stop_token_ids,
            schema: parse_response_format(&fields)?,
            tool_choice,
            top_log_probs: parse_log_probs(&fields, endpoint)?,
            skip_special_tokens: fields.boolean("skip_special_tokens")?.unwrap_or(false),
            is_streaming: fields.boolean("stream")?.unwrap_or(false),
            include_usage: fields
                .as_map()
                .get("stream_options")
                .is_some_and(|options| options["include_usage"] == true),
            cache_salt: fields.get::<String>("cache_salt", "a text")?.filter(|salt| !salt.is_empty()).map(Arc::from),
        })
    }

    pub fn num_replies(&self) -> usize {
        self.prompts.len() * self.n
    }
}

fn parse_conversation(fields: &Fields) -> Result<Conversation, ApiError> {
    let row = Row::new(REQUEST_LOCATION, fields.as_map().clone());
    let messages = read_messages(&row, "messages").map_err(|error| ApiError::from(error).with_param("messages"))?;
    let mut conversation =
        conversation_with_tools(&row, messages).map_err(|error| ApiError::from(error).with_param("tools"))?;
    conversation.template_variables = fields.get("chat_template_kwargs", "an object")?.unwrap_or_default();
    if let Some(problem) = template_variables::find_problem(&conversation.template_variables) {
        return Err(ApiError::invalid_field("chat_template_kwargs", format!("cannot be used: {problem}")));
    }
    Ok(conversation)
}

fn continues_final_message(fields: &Fields) -> Result<bool, ApiError> {
    let continues = fields.boolean("continue_final_message")?.unwrap_or(false);
    if fields.boolean("add_generation_prompt")? == Some(continues) {
        let problem = "must be the opposite of `continue_final_message`";
        return Err(ApiError::invalid_field("add_generation_prompt", problem));
    }
    Ok(continues)
}

/// Returns the schema that `response_format` asks for, or `None` for free text.
fn parse_response_format(fields: &Fields) -> Result<Option<Value>, ApiError> {
    let format = fields.value("response_format");
    let schema = &format["json_schema"]["schema"];
    match format["type"].as_str() {
        None if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") if format["schema"].is_null() => Ok(Some(json!({ "type": "object" }))),
        // This is llama.cpp's spelling.
        Some("json_object") => Ok(Some(format["schema"].clone())),
        Some("json_schema") if !schema.is_null() => Ok(Some(schema.clone())),
        _ => {
            let problem = r#"must be {"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}, or have the type "json_object" or "text""#;
            Err(ApiError::invalid_field("response_format", problem))
        }
    }
}

/// Returns the number of alternatives, if log-probabilities are asked for. Each endpoint has its own fields for that.
fn parse_log_probs(fields: &Fields, endpoint: Endpoint) -> Result<Option<usize>, ApiError> {
    match endpoint {
        Endpoint::Text if *fields.value("logprobs") == false => Ok(None),
        Endpoint::Text => fields.number_in("logprobs", 0..=MAX_TOP_LOG_PROBS),
        Endpoint::Chat => {
            let num_top = fields.number_in("top_logprobs", 0..=MAX_TOP_LOG_PROBS)?.unwrap_or(0);
            match fields.boolean("logprobs")? {
                Some(true) => Ok(Some(num_top)),
                _ if num_top > 0 => Err(ApiError::invalid_field("top_logprobs", "needs `logprobs` to be true")),
                _ => Ok(None),
            }
        }
    }
}

fn parse_stop_strings(fields: &Fields) -> Result<Vec<String>, ApiError> {
    let stop = fields.texts("stop")?;
    if stop.len() > MAX_STOPS || stop.iter().any(|text| !(1..=MAX_STOP_BYTES).contains(&text.len())) {
        let problem = format!("may have {MAX_STOPS} texts of 1 to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid_field("stop", problem));
    }
    Ok(stop)
}

fn parse_stop_token_ids(fields: &Fields) -> Result<Vec<u32>, ApiError> {
    let ids: Vec<u32> = fields.get("stop_token_ids", "a list of token ids")?.unwrap_or_default();
    if ids.len() > MAX_STOPS {
        return Err(ApiError::invalid_field("stop_token_ids", format!("may have {MAX_STOPS} ids")));
    }
    Ok(ids)
}

/// Returns `top_p` as [`GenerateOptions`] takes it: 1 filters nothing, and 0 leaves only the likeliest token.
fn parse_top_p(fields: &Fields) -> Result<Option<f32>, ApiError> {
    let top_p: Option<f32> = fields.number_in("top_p", 0.0..=1.0)?;
    Ok(top_p.filter(|&top_p| top_p < 1.0).map(|top_p| top_p.max(f32::MIN_POSITIVE)))
}
