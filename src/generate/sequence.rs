//! The state of one request while it is being generated: its tokens, its pages of the KV cache, and its next token.

use super::constraint::LogitColumns;
use super::json_grammar::JsonMatcher;
use super::reply::{Completion, FinishReason, PartialReply};
use super::request::{Request, RequestHandle};
use super::token_log_probs::TokenLogProbs;
use crate::backend::{SampleRequest, Sampled};
use crate::model::{Batch, BlockTable, PageAllocator, PrefixKey};
use crate::util::error::{Error, Result};
use crate::util::random::SeededRng;

pub(super) struct Sequence<H> {
    pub handle: H,
    /// How many requests came before this one.
    pub arrival: u64,
    /// The prompt, and then the reply so far.
    pub tokens: Vec<u32>,
    prompt_len: usize,
    /// The most tokens that prompt and reply may have together.
    pub max_len: usize,
    rng: SeededRng,
    /// The pages of those `tokens` that have been put into a batch.
    pub block_table: BlockTable,
    /// The most tokens that have had pages at one time. A preemption does not lower it.
    max_computed_len: usize,
    /// Whether all tokens but those of the last sample have pages.
    pub is_decoding: bool,
    has_sampled: bool,
    /// The row of the current batch whose logits give the next token, or `None` if the batch does not get so far.
    pub logits_row: Option<u32>,
    /// The log-probability of the reply so far, if the decode config asks for it.
    log_prob: f64,
    /// One entry for each token of the reply, if the decode config asks for them.
    token_log_probs: Vec<TokenLogProbs>,
    /// The state of the reply under its schema, if it has one.
    json: Option<JsonMatcher>,
}

impl<H: RequestHandle> Sequence<H> {
    pub fn new(request: Request, handle: H, arrival: u64) -> Self {
        let Request { prompt, max_new_tokens, rng, adapter_id } = request;
        let mut tokens = prompt.to_vec();
        if let Some(choices) = &handle.decode_config().choices {
            tokens.extend(choices.forced_tokens(&[]));
        }
        let mut json = handle.decode_config().json.as_ref().map(|grammar| grammar.matcher());
        // At least one token is left to be sampled, since only sampling ends a sequence.
        while let Some(matcher) = &mut json
            && let Some(token) = matcher.forced_token()
            && !matcher.is_end_token(token)
            && tokens.len() + 1 < prompt.len() + max_new_tokens
        {
            matcher.advance(token);
            tokens.push(token);
        }
        Self {
            json,
            handle,
            arrival,
            tokens,
            prompt_len: prompt.len(),
            max_len: prompt.len() + max_new_tokens,
            rng,
            block_table: BlockTable::new(PrefixKey { adapter_id, ..PrefixKey::default() }),
            max_computed_len: 0,
            is_decoding: false,
            has_sampled: false,
            logits_row: None,
            log_prob: 0.0,
            token_log_probs: Vec::new(),
        }
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Returns what `observer` makes of the handle and the reply so far.
    pub fn show_progress(&mut self, observer: impl FnOnce(&mut H, PartialReply) -> bool) -> bool {
        let mut reply = PartialReply::default();
        if self.has_sampled {
            reply = PartialReply { token_ids: &self.tokens[self.prompt_len..], token_log_probs: &self.token_log_probs };
        }
        observer(&mut self.handle, reply)
    }

    /// Returns the number of tokens that are not in the KV cache.
    pub fn num_pending_tokens(&self) -> usize {
        self.tokens.len() - self.block_table.len()
    }

    /// Returns the most tokens that are still to be computed for the first time.
    pub fn work_left(&self) -> usize {
        self.max_len.saturating_sub(self.max_computed_len)
    }

    /// Adds the next `chunk_len` pending tokens to `batch`.
    pub fn add_to_batch(&mut self, batch: &mut Batch, allocator: &mut PageAllocator, chunk_len: usize) {
        let chunk = &self.tokens[self.block_table.len()..][..chunk_len];
        batch.push(allocator, &mut self.block_table, chunk);
        self.max_computed_len = self.max_computed_len.max(self.block_table.len());
        self.logits_row = batch.row_of(&self.block_table, self.tokens.len() - 1);
    }

    /// Returns the request for the next token, under the sequence's constraints, from this `row` of the logits.
    pub fn sample_request(&mut self, row: usize, columns: LogitColumns, eos_token_ids: &[u32]) -> SampleRequest {
        let config = self.handle.decode_config();
        let (prompt, reply) = self.tokens.split_at(self.prompt_len);
        SampleRequest {
            row,
            params: config.sampling,
            allowed: columns.of(&config.allowed_tokens(prompt, reply, self.json.as_ref(), eos_token_ids)),
            uniform: config.sampling.draw(&mut self.rng),
            with_log_prob: config.with_log_probs,
        }
    }

    /// Appends the `sampled` token with any tokens that it forces. Returns the completion if the reply has ended.
    pub fn append(
        &mut self,
        sampled: Option<Sampled>,
        log_probs: Option<TokenLogProbs>,
        columns: LogitColumns,
        eos_token_ids: &[u32],
    ) -> Result<Option<Completion>> {
        if let Some(cause) = self.json.as_ref().and_then(JsonMatcher::failure) {
            let problem = format!("the reply cannot be kept to its schema: {cause}");
            return Err(Error::input(self.handle.location(), problem, "simplify the schema"));
        }
        let Some(Sampled { column, log_prob }) = sampled else {
            let help = "check the model's weights and config; while training, lower `train.learning_rate`";
            return Err(Error::diverged(self.handle.location(), "the model's logits are not finite", help));
        };
        self.is_decoding = true;
        self.has_sampled = true;
        self.log_prob += log_prob;
        self.add_log_probs_of_forced_tokens();
        self.token_log_probs.extend(log_probs);
        self.tokens.push(columns.token(column));
        if let Some(choices) = &self.handle.decode_config().choices {
            self.tokens.extend(choices.forced_tokens(self.reply()));
        }

        if let Some(matcher) = &mut self.json {
            matcher.advance(columns.token(column));
            while let Some(token) = matcher.forced_token()
                && self.tokens.len() < self.max_len
            {
                matcher.advance(token);
                self.tokens.push(token);
            }
        }
        self.add_log_probs_of_forced_tokens();
        let Some(finish_reason) = self.finish_reason(eos_token_ids) else {
            return Ok(None);
        };
        let token_log_probs = std::mem::take(&mut self.token_log_probs);
        Ok(Some(Completion {
            token_ids: self.reply().to_vec(),
            finish_reason,
            log_prob: self.log_prob,
            token_log_probs,
        }))
    }

    fn add_log_probs_of_forced_tokens(&mut self) {
        if let Some(num_top) = self.handle.decode_config().top_log_probs {
            let forced = &self.tokens[self.prompt_len + self.token_log_probs.len()..];
            self.token_log_probs.extend(forced.iter().map(|&token| TokenLogProbs::forced(token, num_top)));
        }
    }

    /// Returns `None` if the reply goes on.
    fn finish_reason(&self, eos_token_ids: &[u32]) -> Option<FinishReason> {
        let config = self.handle.decode_config();
        let reply = self.reply();
        if let Some(choices) = &config.choices {
            return choices.is_complete(reply).then_some(FinishReason::Stop);
        }
        let last_token = *reply.last()?;
        let ends_json = self.json.as_ref().is_some_and(|matcher| matcher.is_end_token(last_token));
        if ends_json || config.is_stop_token(last_token, eos_token_ids) || self.handle.should_stop(reply) {
            Some(FinishReason::Stop)
        } else if self.tokens.len() >= self.max_len {
            Some(FinishReason::Length)
        } else {
            None
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::generate::DecodeConfig;
    use crate::util::random::stream;

    pub struct TestHandle(pub DecodeConfig);

    impl RequestHandle for TestHandle {
        type Owner = ();

        const CACHED_SEQUENCES: usize = 1;

        fn owner(&self, _: Option<&Completion>) {}

        fn max_reusable_tokens(&self, (): &()) -> usize {
            usize::MAX
        }

        fn decode_config(&self) -> &DecodeConfig {
            &self.0
        }

        fn should_stop(&self, _: &[u32]) -> bool {
            false
        }

        fn location(&self) -> String {
            "a prompt".to_owned()
        }
    }

    #[test]
    fn a_stop_token_ends_a_reply_once_it_is_long_enough() {
        let config = DecodeConfig { stop_token_ids: vec![2, 99], min_new_tokens: 1, ..DecodeConfig::default() };
        let request = Request { prompt: &[0], max_new_tokens: 9, rng: stream(0, "test", &[]), adapter_id: 0 };
        let mut sequence = Sequence::new(request, TestHandle(config), 0);
        let columns = LogitColumns::Vocabulary { vocab_size: 3 };
        let mut sample_next = || {
            let sampled = sequence.sample_request(0, columns, &[0]).sample(&[0.0, 1.0, 2.0]);
            sequence.append(sampled, None, columns, &[0]).unwrap()
        };

        assert_eq!(sample_next(), None);
        let completion = sample_next().unwrap();
        assert_eq!(completion.finish_reason, FinishReason::Stop);
        assert_eq!(completion.token_ids, [1, 2]);
    }
}
