//! What passes between the HTTP thread and the engine: a job for each reply, and events about it in return.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::ReplyMetrics;
use super::prefix_cache::{CACHED_SEQUENCES, Owner};
use crate::data::{Message, ParsedReply, ReplyParser, Tokenizer};
use crate::generate::{Completion, DecodeConfig, HeadInput, PartialReply, Reply, RequestHandle, TokenLogProbs};
use crate::util::error::Result;
use crate::util::random::SeededRng;

/// One reply for the engine to generate.
pub struct Job {
    pub adapter_index: usize,
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    /// Set if the adapter's classification head answers, with nothing generated.
    pub head_input: Option<HeadInput>,
    pub rng: SeededRng,
    pub handle: ReplyHandle,
}

/// News of the reply at `index` among those of its request.
pub struct Event {
    pub index: usize,
    pub progress: Progress,
}

pub enum Progress {
    /// What the reply has gained since the last event.
    NewTokens { token_ids: Vec<u32>, log_probs: Vec<TokenLogProbs> },
    /// The whole reply.
    Finished(Result<Completion>),
}

/// Turns the tokens of one request's replies into text, and that into its parts.
pub struct ReplyDecoder {
    pub config: Arc<DecodeConfig>,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_token_ids: Vec<u32>,
    pub parser: Option<ReplyParser>,
}

impl ReplyDecoder {
    pub fn decode(&self, completion: Completion) -> Reply {
        self.config.decode_reply(&self.tokenizer, &self.eos_token_ids, completion)
    }

    pub fn parse(&self, text: &str, is_complete: bool) -> ParsedReply {
        match &self.parser {
            Some(parser) => parser.parse(text, is_complete),
            None => ParsedReply { content: text.to_owned(), ..ParsedReply::default() },
        }
    }
}

/// The scheduler's link to the client that waits for a reply. Once the client stops listening, the reply is dropped.
pub struct ReplyHandle {
    /// The reply's index among those of its request.
    pub index: usize,
    pub decoder: Arc<ReplyDecoder>,
    pub events: UnboundedSender<Event>,
    pub is_streaming: bool,
    pub owner: Owner,
    /// How many tokens at the prompt's start the server itself wrote. Those may be reused from anyone's cached
    /// sequence.
    pub num_public_tokens: usize,
    pub metrics: ReplyMetrics,
    /// The request's places in the queue, which are free again when its last reply has gone.
    pub queue_permits: Arc<OwnedSemaphorePermit>,
    /// The length of the reply when it was last reported.
    pub num_reported_tokens: usize,
}

impl ReplyHandle {
    /// Sends any new tokens to a client that streams, and returns whether the client is still there.
    pub fn report_progress(&mut self, reply: PartialReply) -> bool {
        let first_new = std::mem::replace(&mut self.num_reported_tokens, reply.token_ids.len());
        let token_ids = &reply.token_ids[first_new..];
        self.metrics.add_tokens(token_ids.len());
        if self.is_streaming && !token_ids.is_empty() {
            let log_probs = reply.token_log_probs.get(first_new..).unwrap_or_default().to_vec();
            self.send(Progress::NewTokens { token_ids: token_ids.to_vec(), log_probs });
        }
        !self.events.is_closed()
    }

    /// Sends the finished reply.
    pub fn finish(self, completion: Result<Completion>) {
        let Self { index, events, queue_permits, mut metrics, num_reported_tokens, .. } = self;
        if let Ok(completion) = &completion {
            metrics.add_tokens(completion.token_ids.len() - num_reported_tokens);
        }
        metrics.finish(completion.as_ref().ok().map(|completion| completion.finish_reason));
        // The places are freed first, so that a client which has its reply finds room for its next request.
        drop(queue_permits);
        // A client that has just left needs no answer.
        let _ = events.send(Event { index, progress: Progress::Finished(completion) });
    }

    fn send(&self, progress: Progress) {
        // That the client has left shows in `events.is_closed()`.
        let _ = self.events.send(Event { index: self.index, progress });
    }
}

impl RequestHandle for ReplyHandle {
    type Owner = Owner;

    const CACHED_SEQUENCES: usize = CACHED_SEQUENCES;

    fn owner(&self, completion: Option<&Completion>) -> Owner {
        let Some(completion) = completion else { return self.owner.clone() };
        // This is the turn as the client will send it back.
        let ParsedReply { content, tool_calls, .. } =
            self.decoder.parse(&self.decoder.decode(completion.clone()).text, true);
        let calls = tool_calls.iter().map(|call| json!({ "name": call.name, "arguments": call.arguments }));
        self.owner.with_reply(&Message::new("assistant", content).with_tool_calls(calls.collect()))
    }

    fn max_reusable_tokens(&self, owner: &Owner) -> usize {
        if self.owner.may_reuse(owner) { usize::MAX } else { self.num_public_tokens }
    }

    fn decode_config(&self) -> &DecodeConfig {
        &self.decoder.config
    }

    fn should_stop(&self, reply: &[u32]) -> bool {
        self.decoder.config.should_stop(&self.decoder.tokenizer, reply)
    }

    fn location(&self) -> String {
        format!("choice {}", self.index)
    }
}
