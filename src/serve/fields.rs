//! The fields of a request's body. Each is honoured or refused by name; only those that change no reply are ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::error::ApiError;

/// The fields that every endpoint honours.
const COMMON_FIELDS: &[&str] = &[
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
    "logprobs",
    "response_format",
];

/// The fields that can change no reply.
const IGNORED_FIELDS: &[&str] = &[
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

/// A request's body. A field that is `null` counts as absent.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(body).map(Self).map_err(|cause| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {cause}"))
        })
    }

    pub fn as_map(&self) -> &Map<String, Value> {
        &self.0
    }

    /// Returns a field as it is, or null.
    pub fn value(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    /// Returns a field's value. `expected` describes its type for the error message.
    pub fn get<T: DeserializeOwned>(&self, name: &str, expected: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.get(name).cloned().unwrap_or_default();
        serde_json::from_value(value).map_err(|_| ApiError::invalid_field(name, format!("must be {expected}")))
    }

    pub fn boolean(&self, name: &str) -> Result<Option<bool>, ApiError> {
        self.get(name, "true or false")
    }

    pub fn number_in<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        match self.get::<T>(name, &expected)? {
            Some(value) if !range.contains(&value) => Err(ApiError::invalid_field(name, format!("must be {expected}"))),
            value => Ok(value),
        }
    }

    /// Returns the texts of a field that is one text or a list of them.
    pub fn texts(&self, name: &str) -> Result<Vec<String>, ApiError> {
        if let Some(Value::String(text)) = self.0.get(name) {
            return Ok(vec![text.clone()]);
        }
        Ok(self.get(name, "a text or a list of texts")?.unwrap_or_default())
    }

    /// Refuses every field that is neither common nor among `endpoint_fields`, unless its value asks for nothing.
    pub fn check_supported(&self, endpoint_fields: &[&str]) -> Result<(), ApiError> {
        for (name, value) in &self.0 {
            let name = name.as_str();
            let is_known = [COMMON_FIELDS, endpoint_fields, IGNORED_FIELDS].iter().any(|names| names.contains(&name));
            if value.is_null() || is_known {
                continue;
            }
            let problem = match neutral_value(name) {
                Some(neutral) if are_equal(value, &neutral) => continue,
                Some(neutral) => format!("is not supported; leave it out, or make it {neutral}"),
                None => "is not supported on this route; leave it out".to_owned(),
            };
            return Err(ApiError::invalid_field(name, problem));
        }
        Ok(())
    }
}

/// Compares JSON values, with `1` equal to `1.0`.
fn are_equal(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

/// Returns the value that asks for nothing, for a field of OpenAI's or vLLM's interface that is not supported.
fn neutral_value(name: &str) -> Option<Value> {
    Some(match name {
        "echo" | "ignore_eos" | "include_stop_str_in_output" | "use_beam_search" => json!(false),
        "top_logprobs" | "presence_penalty" | "frequency_penalty" | "min_p" | "min_tokens" => json!(0),
        "best_of" | "repetition_penalty" | "length_penalty" | "typical_p" => json!(1),
        "logit_bias" | "chat_template_kwargs" => json!({}),
        "functions" | "tools" | "bad_words" => json!([]),
        "parallel_tool_calls" => json!(true),
        "suffix" => json!(""),
        "modalities" => json!(["text"]),
        "tool_choice" => json!("auto"),
        _ => return None,
    })
}
