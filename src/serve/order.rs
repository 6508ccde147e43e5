//! The body of a request for completions. A field is honoured or refused by name; only those that change no reply are passed over.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::refusal::Refusal;
use crate::api::{Asked, GenerateOptions};
use crate::data::{Conversation, Row, read_tools, read_turns};

/// The most replies to one request, stop strings, and bytes in one of those.
const MOST_CHOICES: usize = 64;
const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;
/// A reply's tokens where the request names no limit, for each route.
const USUAL_TOKENS: [usize; 2] = [1024, 16];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Text,
}

pub struct Order {
    pub model: String,
    pub prompts: Vec<Asked>,
    /// Replies to each.
    pub n: usize,
    pub options: GenerateOptions,
    /// Whether the request itself set these two.
    pub has_length: bool,
    pub has_temperature: bool,
    pub is_streaming: bool,
    pub streams_usage: bool,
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

    fn refuse_unsupported(&self) -> Result<(), Refusal> {
        let neutral = [
            ("logprobs", json!(false)),
            ("top_logprobs", json!(0)),
            ("echo", json!(false)),
            ("suffix", json!("")),
            ("best_of", json!(1)),
            ("presence_penalty", json!(0)),
            ("frequency_penalty", json!(0)),
            ("repetition_penalty", json!(1)),
            ("min_p", json!(0)),
            ("min_tokens", json!(0)),
            ("logit_bias", json!({})),
            ("functions", json!([])),
            ("modalities", json!(["text"])),
            ("response_format", json!({ "type": "text" })),
            ("tool_choice", json!("auto")),
        ];
        let differs = |given: &Value, neutral: &Value| {
            given != neutral && given.as_f64().zip(neutral.as_f64()).is_none_or(|(a, b)| a != b)
        };
        match neutral
            .iter()
            .find(|(name, neutral)| self.0.get(*name).is_some_and(|given| !given.is_null() && differs(given, neutral)))
        {
            Some((name, neutral)) => {
                Err(Refusal::of_field(name, format!("is not supported; leave it out, or make it {neutral}")))
            }
            None => Ok(()),
        }
    }
}

impl Order {
    /// `seed` is for a request that has none.
    pub fn read(body: &[u8], route: Route, most_tokens: usize, seed: u64) -> Result<Self, Refusal> {
        let fields = Fields(serde_json::from_slice(body).map_err(|cause| {
            Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {cause}"))
        })?);
        fields.refuse_unsupported()?;
        let prompts = match route {
            Route::Text => Vec::from_iter(fields.texts("prompt")?.into_iter().map(Asked::Raw)),
            Route::Chat => {
                let row = Row::new("the request", fields.0.clone());
                let messages = read_turns(&row, "messages").map_err(|error| Refusal::from(error).about("messages"))?;
                vec![Asked::Chat(Conversation { messages, tools: read_tools(&row)? })]
            }
        };
        let (n, stop) = (fields.within("n", 1, MOST_CHOICES)?.unwrap_or(1), fields.texts("stop")?);
        if !(1..=MOST_CHOICES).contains(&(prompts.len() * n)) {
            return Err(Refusal::of_field("prompt", format!("must ask for 1 to {MOST_CHOICES} replies, counting `n`")));
        }
        if stop.len() > MOST_STOPS || stop.iter().any(|stop| !(1..=LONGEST_STOP).contains(&stop.len())) {
            return Err(Refusal::of_field("stop", format!("may have {MOST_STOPS} texts of 1 to {LONGEST_STOP} bytes")));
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
            is_streaming: fields.get("stream", "true or false")?.unwrap_or(false),
            streams_usage: fields.0.get("stream_options").is_some_and(|options| options["include_usage"] == true),
        })
    }
}
