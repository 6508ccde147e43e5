//! What passes between the HTTP thread and the engine: a job for each reply, and events about it in return.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::prefix_cache::{CACHED_SEQUENCES, Owner};
use crate::data::Tokenizer;
use crate::generate::{Completion, DecodeConfig, HeadInput, Reply, RequestHandle};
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
    /// All tokens of the reply so far.
    Partial(Vec<u32>),
    Finished(Result<Completion>),
}

/// Turns the tokens of one request's replies into text.
pub struct ReplyDecoder {
    pub config: Arc<DecodeConfig>,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_token_ids: Vec<u32>,
}

impl ReplyDecoder {
    /// Returns the text of an unfinished reply, as far as further tokens cannot change it.
    pub fn stable_prefix(&self, tokens: &[u32]) -> String {
        self.config.stable_prefix(&self.tokenizer, tokens)
    }

    pub fn decode(&self, completion: Completion) -> Reply {
        self.config.decode_reply(&self.tokenizer, &self.eos_token_ids, completion)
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
    /// The request's places in the queue, which are free again when its last reply has gone.
    pub queue_permits: Arc<OwnedSemaphorePermit>,
}

impl ReplyHandle {
    /// Sends the reply so far to a client that streams, and returns whether the client is still there.
    pub fn report_progress(&self, tokens: &[u32]) -> bool {
        if !self.is_streaming || tokens.is_empty() {
            return !self.events.is_closed();
        }
        self.events.send(Event { index: self.index, progress: Progress::Partial(tokens.to_vec()) }).is_ok()
    }

    /// Sends the finished reply.
    pub fn finish(self, completion: Result<Completion>) {
        // The places are freed first, so that a client which has its reply finds room for its next request.
        drop(self.queue_permits);
        // A client that has just left needs no answer.
        let _ = self.events.send(Event { index: self.index, progress: Progress::Finished(completion) });
    }
}

impl RequestHandle for ReplyHandle {
    type Owner = Owner;

    const CACHED_SEQUENCES: usize = CACHED_SEQUENCES;

    fn owner(&self, reply: Option<&Completion>) -> Owner {
        match reply {
            Some(reply) => self.owner.with_reply(&self.decoder.decode(reply.clone()).text),
            None => self.owner.clone(),
        }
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
