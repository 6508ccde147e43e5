//! From the engine's events to what each reply has gained: thoughts, content, tool calls and log-probabilities.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ApiError;
use super::job::{Event, Progress, ReplyDecoder};
use crate::data::{ParsedReply, ToolCall};
use crate::generate::{Completion, FinishReason, TextStream, TokenLogProbs};

/// Receives the replies to one request. Dropping it cancels those that have not finished.
pub struct ReplyReceiver {
    events: UnboundedReceiver<Event>,
    pub decoder: Arc<ReplyDecoder>,
    replies: Vec<ReplyState>,
    num_unfinished: usize,
    pub prompt_tokens: usize,
    /// The tokens of the replies that have finished.
    pub completion_tokens: usize,
}

#[derive(Clone, Default)]
struct ReplyState {
    text: TextStream,
    log_probs: Vec<TokenLogProbs>,
    /// What the reply's deltas have held so far, or `None` before the first.
    delivered: Option<ParsedReply>,
    num_delivered_log_probs: usize,
}

/// What a reply has gained since its last delta. A reply that is not streamed has only one.
pub struct Delta {
    pub index: usize,
    pub is_first: bool,
    pub thoughts: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
    pub num_earlier_tool_calls: usize,
    /// The characters of content in earlier deltas.
    pub content_offset: usize,
    pub log_probs: Vec<TokenLogProbs>,
    /// It is set in a reply's last delta.
    pub finish_reason: Option<FinishReason>,
}

impl ReplyReceiver {
    pub fn new(
        events: UnboundedReceiver<Event>,
        decoder: Arc<ReplyDecoder>,
        num_replies: usize,
        prompt_tokens: usize,
    ) -> Self {
        let replies = vec![ReplyState::default(); num_replies];
        Self { events, decoder, replies, num_unfinished: num_replies, prompt_tokens, completion_tokens: 0 }
    }

    /// Waits for all replies of a request that is not streamed, and returns them in order.
    pub async fn finished_replies(&mut self) -> Result<Vec<Delta>, ApiError> {
        let mut replies = Vec::new();
        while let Some(delta) = self.next_delta().await? {
            replies.push(delta);
        }
        replies.sort_by_key(|delta| delta.index);
        Ok(replies)
    }

    /// Waits until some reply has something new or finishes. It returns `None` after all have finished.
    pub async fn next_delta(&mut self) -> Result<Option<Delta>, ApiError> {
        while self.num_unfinished > 0 {
            let Event { index, progress } = self.events.recv().await.ok_or_else(ApiError::server_stopping)?;
            let decoder = &self.decoder;
            let state = &mut self.replies[index];
            match progress {
                Progress::NewTokens { token_ids, log_probs } => {
                    state.log_probs.extend(log_probs);
                    let parsed = decoder.parse(state.text.push(&token_ids, &decoder.config, &decoder.tokenizer), false);
                    if parsed != *state.delivered.as_ref().unwrap_or(&ParsedReply::default()) {
                        return Ok(Some(state.deliver(index, parsed, None)));
                    }
                }
                Progress::Finished(completion) => return Ok(Some(self.finish(index, completion?))),
            }
        }
        Ok(None)
    }

    fn finish(&mut self, index: usize, mut completion: Completion) -> Delta {
        let ReplyDecoder { config, tokenizer, eos_token_ids, .. } = &*self.decoder;
        let state = &mut self.replies[index];
        state.log_probs = std::mem::take(&mut completion.token_log_probs);
        let reply = self.decoder.decode(completion);
        state.log_probs.truncate(config.without_end_token(tokenizer, eos_token_ids, &reply.token_ids).len());
        self.num_unfinished -= 1;
        self.completion_tokens += reply.token_ids.len();
        state.deliver(index, self.decoder.parse(&reply.text, true), Some(reply.finish_reason))
    }
}

impl ReplyState {
    /// Returns what `parsed`, the reply so far, adds to its earlier deltas.
    fn deliver(&mut self, index: usize, parsed: ParsedReply, finish_reason: Option<FinishReason>) -> Delta {
        let is_first = self.delivered.is_none();
        let earlier = self.delivered.take().unwrap_or_default();
        let delta = Delta {
            index,
            is_first,
            thoughts: parsed.thoughts.strip_prefix(&earlier.thoughts).unwrap_or_default().to_owned(),
            content: parsed.content.strip_prefix(&earlier.content).unwrap_or_default().to_owned(),
            tool_calls: parsed.tool_calls.get(earlier.tool_calls.len()..).unwrap_or_default().to_vec(),
            num_earlier_tool_calls: earlier.tool_calls.len(),
            content_offset: earlier.content.chars().count(),
            log_probs: self.log_probs.get(self.num_delivered_log_probs..).unwrap_or_default().to_vec(),
            finish_reason,
        };
        self.num_delivered_log_probs = self.log_probs.len();
        self.delivered = Some(parsed);
        delta
    }
}
