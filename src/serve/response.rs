//! The body of a response, whole or in chunks.

use rand::RngExt;
use rand::distr::Alphanumeric;
use serde_json::{Value, json};

use super::error::ApiError;
use super::logprobs;
use super::replies::{Delta, ReplyReceiver};
use super::request::{CompletionRequest, Endpoint};
use crate::data::python_json;
use crate::generate::FinishReason;
use crate::util::random::stream;

/// The length of a tool call's id. Mistral's chat templates refuse any other.
const CALL_ID_LEN: usize = 9;

/// Whether a JSON object is a whole response or one chunk of a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BodyKind {
    Whole,
    Chunk,
}

/// The response to one request, in the JSON of OpenAI's interface.
pub struct ResponseStream {
    endpoint: Endpoint,
    request_id: u64,
    /// The time of the request, in seconds since 1970.
    created: i64,
    model_name: String,
    include_usage: bool,
    replies: ReplyReceiver,
}

impl ResponseStream {
    pub fn new(request: &CompletionRequest, request_id: u64, model_name: String, replies: ReplyReceiver) -> Self {
        let created = jiff::Timestamp::now().as_second();
        Self {
            endpoint: request.endpoint,
            request_id,
            created,
            model_name,
            include_usage: request.include_usage,
            replies,
        }
    }

    /// Waits for all replies, and returns the whole response.
    pub async fn into_json(mut self) -> Result<Value, ApiError> {
        let replies = self.replies.finished_replies().await?;
        let choices = replies.iter().map(|reply| self.choice(BodyKind::Whole, reply)).collect();
        let mut body = self.body(BodyKind::Whole, choices);
        body["usage"] = self.usage();
        Ok(body)
    }

    /// Waits for the next chunk of a stream. It returns `None` after the last.
    pub async fn next_chunk(&mut self) -> Result<Option<Value>, ApiError> {
        let Some(delta) = self.replies.next_delta().await? else { return Ok(None) };
        Ok(Some(self.body(BodyKind::Chunk, vec![self.choice(BodyKind::Chunk, &delta)])))
    }

    /// Returns the closing chunk that counts the tokens, if the request asked for one.
    pub fn usage_chunk(&self) -> Option<Value> {
        if !self.include_usage {
            return None;
        }
        let mut chunk = self.body(BodyKind::Chunk, Vec::new());
        chunk["usage"] = self.usage();
        Some(chunk)
    }

    fn usage(&self) -> Value {
        let ReplyReceiver { prompt_tokens, completion_tokens, .. } = self.replies;
        let total_tokens = prompt_tokens + completion_tokens;
        json!({ "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens })
    }

    fn choice(&self, kind: BodyKind, delta: &Delta) -> Value {
        let (key, value) = match (self.endpoint, kind) {
            (Endpoint::Chat, BodyKind::Whole) => ("message", self.message(kind, delta)),
            (Endpoint::Chat, BodyKind::Chunk) => ("delta", self.message(kind, delta)),
            (Endpoint::Text, _) => ("text", json!(delta.content)),
        };
        let decoder = &self.replies.decoder;
        let logprobs = decoder.config.top_log_probs.map(|_| match self.endpoint {
            Endpoint::Chat => logprobs::for_chat(&delta.log_probs, &decoder.tokenizer),
            Endpoint::Text => logprobs::for_text(&delta.log_probs, delta.content_offset, &decoder.tokenizer),
        });
        let calls_tools = delta.num_earlier_tool_calls + delta.tool_calls.len() > 0;
        let finish_reason = match delta.finish_reason {
            Some(FinishReason::Stop) if calls_tools => json!("tool_calls"),
            other => json!(other),
        };
        json!({ "index": delta.index, key: value, "logprobs": logprobs, "finish_reason": finish_reason })
    }

    fn message(&self, kind: BodyKind, delta: &Delta) -> Value {
        let mut message = if delta.is_first { json!({ "role": "assistant" }) } else { json!({}) };
        let has_only_calls = delta.content.is_empty() && !delta.tool_calls.is_empty();
        message["content"] = if has_only_calls { Value::Null } else { json!(delta.content) };
        if !delta.thoughts.is_empty() {
            message["reasoning_content"] = json!(delta.thoughts);
        }
        let mut calls = Vec::new();
        for (call_index, call) in (delta.num_earlier_tool_calls..).zip(&delta.tool_calls) {
            let rng = stream(self.request_id, "tool call", &[delta.index as u64, call_index as u64]);
            let id: String = rng.sample_iter(Alphanumeric).take(CALL_ID_LEN).map(char::from).collect();
            let function = json!({ "name": call.name, "arguments": python_json::dumps(&call.arguments) });
            let mut entry = json!({ "id": id, "type": "function", "function": function });
            if kind == BodyKind::Chunk {
                entry["index"] = call_index.into();
            }
            calls.push(entry);
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn body(&self, kind: BodyKind, choices: Vec<Value>) -> Value {
        let object = match (self.endpoint, kind) {
            (Endpoint::Chat, BodyKind::Whole) => "chat.completion",
            (Endpoint::Chat, BodyKind::Chunk) => "chat.completion.chunk",
            (Endpoint::Text, _) => "text_completion",
        };
        let id = match self.endpoint {
            Endpoint::Chat => format!("chatcmpl-{:016x}", self.request_id),
            Endpoint::Text => format!("cmpl-{:016x}", self.request_id),
        };
        json!({ "id": id, "created": self.created, "model": self.model_name, "object": object, "choices": choices })
    }
}
