//! From the engine's events to the body of a response, whole or in chunks.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ApiError;
use super::job::{Event, Progress, ReplyDecoder};
use super::request::{CompletionRequest, Endpoint};
use crate::generate::{FinishReason, Reply};

/// Receives the replies to one request as text. Dropping it cancels those that have not finished.
pub struct ReplyReceiver {
    events: UnboundedReceiver<Event>,
    decoder: Arc<ReplyDecoder>,
    /// For each reply, the text that its deltas have held so far, or `None` before its first delta.
    delivered: Vec<Option<String>>,
    num_unfinished: usize,
    prompt_tokens: usize,
    /// The tokens of the replies that have finished.
    completion_tokens: usize,
}

/// What a reply has gained since its last delta.
struct Delta {
    index: usize,
    text: String,
    is_first: bool,
    /// The whole reply, if this delta is its last.
    finished: Option<Reply>,
}

impl ReplyReceiver {
    pub fn new(
        events: UnboundedReceiver<Event>,
        decoder: Arc<ReplyDecoder>,
        num_replies: usize,
        prompt_tokens: usize,
    ) -> Self {
        let delivered = vec![None; num_replies];
        Self { events, decoder, delivered, num_unfinished: num_replies, prompt_tokens, completion_tokens: 0 }
    }

    /// Waits for all replies, and returns them in order.
    pub async fn finished_replies(&mut self) -> Result<Vec<Reply>, ApiError> {
        let mut replies = vec![None; self.delivered.len()];
        while let Some(delta) = self.next_delta().await? {
            replies[delta.index] = delta.finished;
        }
        Ok(replies.into_iter().flatten().collect())
    }

    /// Waits until some reply has new text or finishes. It returns `None` after all have finished.
    async fn next_delta(&mut self) -> Result<Option<Delta>, ApiError> {
        while self.num_unfinished > 0 {
            let Event { index, progress } = self.events.recv().await.ok_or_else(ApiError::server_stopping)?;
            let (text_so_far, finished) = match progress {
                Progress::Partial(tokens) => (self.decoder.stable_prefix(&tokens), None),
                Progress::Finished(completion) => {
                    let reply = self.decoder.decode(completion?);
                    self.num_unfinished -= 1;
                    self.completion_tokens += reply.token_ids.len();
                    (reply.text.clone(), Some(reply))
                }
            };
            let delivered = &mut self.delivered[index];
            let text = text_so_far.strip_prefix(delivered.as_deref().unwrap_or_default()).unwrap_or_default();
            if !text.is_empty() || finished.is_some() {
                let is_first = delivered.is_none();
                delivered.get_or_insert_default().push_str(text);
                return Ok(Some(Delta { index, text: text.to_owned(), is_first, finished }));
            }
        }
        Ok(None)
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        })
    }
}

/// Whether a JSON object is a whole response or one chunk of a stream.
#[derive(Clone, Copy)]
enum BodyKind {
    Whole,
    Chunk,
}

/// The response to one request, in the JSON of OpenAI's interface.
pub struct ResponseStream {
    endpoint: Endpoint,
    id: String,
    /// The time of the request, in seconds since 1970.
    created: i64,
    model_name: String,
    include_usage: bool,
    replies: ReplyReceiver,
}

impl ResponseStream {
    pub fn new(request: &CompletionRequest, request_id: u64, model_name: String, replies: ReplyReceiver) -> Self {
        let id = match request.endpoint {
            Endpoint::Chat => format!("chatcmpl-{request_id:016x}"),
            Endpoint::Text => format!("cmpl-{request_id:016x}"),
        };
        let created = jiff::Timestamp::now().as_second();
        Self { endpoint: request.endpoint, id, created, model_name, include_usage: request.include_usage, replies }
    }

    /// Waits for all replies, and returns the whole response.
    pub async fn into_json(mut self) -> Result<Value, ApiError> {
        let mut choices = Vec::new();
        for (index, reply) in self.replies.finished_replies().await?.into_iter().enumerate() {
            let message = json!({ "role": "assistant", "content": reply.text });
            choices.push(self.choice(BodyKind::Whole, index, message, Some(reply.finish_reason)));
        }
        let mut body = self.body(BodyKind::Whole, choices);
        body["usage"] = self.replies.usage();
        Ok(body)
    }

    /// Waits for the next chunk of a stream. It returns `None` after the last.
    pub async fn next_chunk(&mut self) -> Result<Option<Value>, ApiError> {
        let Some(delta) = self.replies.next_delta().await? else { return Ok(None) };
        let mut message = json!({ "content": delta.text });
        if delta.is_first {
            message["role"] = "assistant".into();
        }
        let finish_reason = delta.finished.map(|reply| reply.finish_reason);
        let choice = self.choice(BodyKind::Chunk, delta.index, message, finish_reason);
        Ok(Some(self.body(BodyKind::Chunk, vec![choice])))
    }

    /// Returns the closing chunk that counts the tokens, if the request asked for one.
    pub fn usage_chunk(&self) -> Option<Value> {
        if !self.include_usage {
            return None;
        }
        let mut chunk = self.body(BodyKind::Chunk, Vec::new());
        chunk["usage"] = self.replies.usage();
        Some(chunk)
    }

    fn choice(&self, kind: BodyKind, index: usize, message: Value, finish_reason: Option<FinishReason>) -> Value {
        let (key, value) = match (self.endpoint, kind) {
            (Endpoint::Chat, BodyKind::Whole) => ("message", message),
            (Endpoint::Chat, BodyKind::Chunk) => ("delta", message),
            (Endpoint::Text, _) => ("text", message["content"].clone()),
        };
        json!({ "index": index, key: value, "logprobs": null, "finish_reason": finish_reason })
    }

    fn body(&self, kind: BodyKind, choices: Vec<Value>) -> Value {
        let object = match (self.endpoint, kind) {
            (Endpoint::Chat, BodyKind::Whole) => "chat.completion",
            (Endpoint::Chat, BodyKind::Chunk) => "chat.completion.chunk",
            (Endpoint::Text, _) => "text_completion",
        };
        json!({ "id": self.id, "created": self.created, "model": self.model_name, "object": object, "choices": choices })
    }
}
