//! The body of a request for completions. A field is honoured or refused by name; only those that change no reply are passed over.

use std::sync::Arc;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::refusal::Refusal;
use crate::api::{Asked, GenerateOptions};
use crate::data::{Conversation, Row, read_messages, read_tools};

/// The most replies to one request, stop strings, and bytes in one of those.
const MOST_CHOICES: usize = 64;
const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;
/// A reply's tokens where the request names no limit, for each route.
const USUAL_TOKENS: [usize; 2] = [1024, 16];

/// The fields that are honoured on both routes, and on one alone.
const HONOURED: &[&str] = &[
    "model",
    "n",
    "stop",
    "stop_token_ids",
    "skip_special_tokens",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "stream",
    "stream_options",
    "cache_salt",
];
const OF_CHAT: &[&str] = &["messages", "tools", "continue_final_message", "add_generation_prompt"];
const OF_TEXT: &[&str] = &["prompt"];
/// Those that can change no reply.
const PASSED_OVER: &[&str] = &[
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "request_id",
    "priority",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
}

pub struct CompletionRequest {
    pub model: String,
    pub prompts: Vec<Asked>,
    /// Replies to each.
    pub n: usize,
    pub options: GenerateOptions,
    /// Whether the request itself set these two.
    pub has_length: bool,
    pub has_temperature: bool,
    pub stop_token_ids: Vec<u32>,
    pub skip_special_tokens: bool,
    pub is_streaming: bool,
    pub streams_usage: bool,
    pub cache_salt: Option<Arc<str>>,
}

struct Fields(Map<String, Value>);

impl Fields {
    fn get<T: DeserializeOwned>(&self, name: &str, kind: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.get(name).cloned().unwrap_or_default();
        serde_json::from_value(value).map_err(|_| Refusal::of_field(name, format!("must be {kind}")))
    }

    fn within<T: DeserializeOwned + PartialOrd + std::fmt::Display>(
        &self,
        name: &str,
        low: T,
        high: T,
    ) -> Result<Option<T>, Refusal> {
        let range = format!("a number from {low} to {high}");
        match self.get::<T>(name, &range)? {
            Some(value) if !(low..=high).contains(&value) => Err(Refusal::of_field(name, format!("must be {range}"))),
            value => Ok(value),
        }
    }

    fn texts(&self, name: &str) -> Result<Vec<String>, Refusal> {
        const KIND: &str = "a text or a list of texts";
        self.get(name, KIND).map(Vec::from_iter).or_else(|_| self.get(name, KIND).map(Option::unwrap_or_default))
    }

    /// Refuses every field that is not honoured, unless its value asks for nothing.
    fn refuse_unsupported(&self, route: Endpoint) -> Result<(), Refusal> {
        let has_tools = self.0.get("tools").and_then(Value::as_array).is_some_and(|tools| !tools.is_empty());
        let of_route = if route == Endpoint::Chat { OF_CHAT } else { OF_TEXT };
        for (name, given) in &self.0 {
            let name = &name[..];
            let is_known = [HONOURED, of_route, PASSED_OVER].iter().any(|names| names.contains(&name));
            let is_moot = !has_tools && (name == "parallel_tool_calls" || name == "tool_choice" && given == "none");
            if given.is_null() || is_known || is_moot {
                continue;
            }
            let problem = match neutral_value(name) {
                Some(neutral)
                    if *given == neutral || given.as_f64().is_some_and(|given| Some(given) == neutral.as_f64()) =>
                {
                    continue;
                }
                Some(neutral) => format!("is not supported; leave it out, or make it {neutral}"),
                None => "is not supported on this route; leave it out".to_owned(),
            };
            return Err(Refusal::of_field(name, problem));
        }
        Ok(())
    }
}

/// For a field of OpenAI's or vLLM's interface that is not supported, the value that asks for nothing.
fn neutral_value(name: &str) -> Option<Value> {
    Some(match name {
        "logprobs" | "echo" | "ignore_eos" | "include_stop_str_in_output" | "use_beam_search" => json!(false),
        "top_logprobs" | "presence_penalty" | "frequency_penalty" | "min_p" | "min_tokens" => json!(0),
        "best_of" | "repetition_penalty" | "length_penalty" | "typical_p" => json!(1),
        "logit_bias" | "chat_template_kwargs" => json!({}),
        "functions" | "tools" | "bad_words" => json!([]),
        "parallel_tool_calls" => json!(true),
        "suffix" => json!(""),
        "modalities" => json!(["text"]),
        "response_format" => json!({ "type": "text" }),
        "tool_choice" => json!("auto"),
        _ => return None,
    })
}

impl CompletionRequest {
    /// `seed` is for a request that has none.
    pub fn parse(body: &[u8], route: Endpoint, most_tokens: usize, seed: u64) -> Result<Self, Refusal> {
        let fields = Fields(serde_json::from_slice(body).map_err(|cause| {
            Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {cause}"))
        })?);
        fields.refuse_unsupported(route)?;
        let prompts = match route {
            Endpoint::Text => Vec::from_iter(fields.texts("prompt")?.into_iter().map(Asked::Raw)),
            Endpoint::Chat => {
                let row = Row::new("the request", fields.0.clone());
                let messages =
                    read_messages(&row, "messages").map_err(|error| Refusal::from(error).about("messages"))?;
                let tools = read_tools(&row).map_err(|error| Refusal::from(error).about("tools"))?;
                let continues = fields.get("continue_final_message", "true or false")?.unwrap_or(false);
                if fields.get("add_generation_prompt", "true or false")? == Some(continues) {
                    return Err(Refusal::of_field(
                        "add_generation_prompt",
                        "must be the opposite of `continue_final_message`",
                    ));
                }
                let conversation = Conversation { messages, tools };
                vec![if continues { Asked::Continued(conversation) } else { Asked::Chat(conversation) }]
            }
        };
        let (n, stop) = (fields.within("n", 1, MOST_CHOICES)?.unwrap_or(1), fields.texts("stop")?);
        if !(1..=MOST_CHOICES).contains(&(prompts.len() * n)) {
            return Err(Refusal::of_field("prompt", format!("must ask for 1 to {MOST_CHOICES} replies, counting `n`")));
        }
        if stop.len() > MOST_STOPS || stop.iter().any(|stop| !(1..=LONGEST_STOP).contains(&stop.len())) {
            return Err(Refusal::of_field("stop", format!("may have {MOST_STOPS} texts of 1 to {LONGEST_STOP} bytes")));
        }
        let stop_token_ids: Vec<u32> = fields.get("stop_token_ids", "a list of token ids")?.unwrap_or_default();
        if stop_token_ids.len() > MOST_STOPS {
            return Err(Refusal::of_field("stop_token_ids", format!("may have {MOST_STOPS} ids")));
        }
        let length =
            fields.within("max_completion_tokens", 1, most_tokens)?.or(fields.within("max_tokens", 1, most_tokens)?);
        let usual = USUAL_TOKENS[route as usize].min(most_tokens);
        let temperature = fields.within("temperature", 0.0, 2.0)?;
        let options = GenerateOptions {
            max_new_tokens: length.unwrap_or(usual),
            temperature: temperature.unwrap_or(1.0),
            top_k: fields.get("top_k", "a whole number, 0 for all")?,
            top_p: fields
                .within("top_p", 0.0, 1.0)?
                .filter(|&share| share < 1.0)
                .map(|share: f32| share.max(f32::MIN_POSITIVE)),
            seed: fields.get::<i64>("seed", "a whole number")?.map_or(seed, i64::cast_unsigned),
            stop,
            ..GenerateOptions::default()
        };
        Ok(Self {
            model: fields
                .get("model", "a name")?
                .ok_or_else(|| Refusal::of_field("model", "is missing; /v1/models lists the names"))?,
            prompts,
            n,
            options,
            has_length: length.is_some(),
            has_temperature: temperature.is_some(),
            stop_token_ids,
            skip_special_tokens: fields.get("skip_special_tokens", "true or false")?.unwrap_or(false),
            is_streaming: fields.get("stream", "true or false")?.unwrap_or(false),
            cache_salt: fields.get::<String>("cache_salt", "a text")?.filter(|salt| !salt.is_empty()).map(Arc::from),
            streams_usage: fields.0.get("stream_options").is_some_and(|options| options["include_usage"] == true),
        })
    }
}
