//! Continuous batching, with chunked prefill and prefix caching.
//!
//! Sequences join the batch as room comes free, prompts are read in chunks beside the sequences that are already
//! decoding, and a prefix that another sequence has computed is shared with it.

use std::collections::VecDeque;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::choice_trie::ChoiceTrie;
use super::constraint::LogitColumns;
use super::reply::Completion;
use super::request::{Request, RequestHandle};
use super::scheduler_config::SchedulerConfig;
use super::sequence::Sequence;
use crate::adapter::ActiveAdapters;
use crate::backend::{Param, TransformerOps, index_tensor};
use crate::model::{Batch, BlockTable, Decoder, KvCache, PageAllocator, common_prefix_len};
use crate::util::error::Result;

/// Generates for many requests at once, one forward pass at a time. Requests may come and go between any two steps.
pub struct Scheduler<'a, B: TransformerOps, H: RequestHandle> {
    decoder: &'a Decoder<B>,
    adapters: &'a ActiveAdapters<B>,
    lm_head: Param<B, B::Weight>,
    /// The tokens for which `lm_head` has rows, or `None` if it has the whole vocabulary.
    lm_head_tokens: Option<&'a [u32]>,
    beta: f32,
    config: SchedulerConfig,
    kv_cache: KvCache<B>,
    allocator: PageAllocator,
    waiting: VecDeque<Sequence<H>>,
    running: Vec<Sequence<H>>,
    /// The sequences that finished last, the oldest first, so that a prefix outlives the batch that computed it.
    prefix_cache: VecDeque<CachedSequence<H::Owner>>,
}

/// A finished sequence whose keys and values are still in the KV cache.
struct CachedSequence<O> {
    tokens: Vec<u32>,
    block_table: BlockTable,
    owner: O,
}

/// The start of another sequence, which a new one can share.
struct PrefixMatch<'a> {
    source: &'a BlockTable,
    len: usize,
}

impl<'a, B: TransformerOps, H: RequestHandle> Scheduler<'a, B, H> {
    /// Give `choices` only if every request will have them: logits are then computed for their tokens alone. `beta` is
    /// the factor with which the Q-values of the adapter's value heads are added to the logits.
    pub fn new(
        decoder: &'a Decoder<B>,
        adapters: &'a ActiveAdapters<B>,
        choices: Option<&'a ChoiceTrie>,
        beta: f32,
        config: SchedulerConfig,
    ) -> Self {
        let lm_head_tokens = choices.map(ChoiceTrie::tokens);
        Self {
            decoder,
            adapters,
            lm_head: decoder.lm_head_weight(lm_head_tokens, adapters),
            lm_head_tokens,
            beta,
            config,
            kv_cache: decoder.new_kv_cache(),
            allocator: PageAllocator::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefix_cache: VecDeque::new(),
        }
    }

    /// Queues a request.
    pub fn push(&mut self, request: Request, handle: H) {
        self.waiting.push_back(Sequence::new(request, handle));
    }

    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub(super) fn num_waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Shows each request's handle and its reply so far to `keep`, and cancels those for which it returns false.
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub fn retain(&mut self, mut keep: impl FnMut(&H, &[u32]) -> bool) {
        self.waiting.retain(|sequence| keep(&sequence.handle, &[]));
        for cancelled in self.running.extract_if(.., |sequence| !keep(&sequence.handle, sequence.reply())) {
            self.allocator.release(cancelled.block_table);
        }
    }

    /// Runs one forward pass, unless the scheduler is idle. Returns the requests that finished with it.
    pub fn step(&mut self) -> Vec<(H, Result<Completion>)> {
        let batch = self.schedule();
        if self.running.is_empty() {
            return Vec::new();
        }
        let outcomes = self.forward_and_sample(&batch);

        let mut finished = Vec::new();
        for (sequence, outcome) in std::mem::take(&mut self.running).into_iter().zip(outcomes) {
            let Some(completion) = outcome.transpose() else {
                self.running.push(sequence);
                continue;
            };
            let Sequence { handle, tokens, block_table, .. } = sequence;
            let owner = handle.owner(completion.as_ref().ok());
            self.prefix_cache.push_back(CachedSequence { tokens, block_table, owner });
            finished.push((handle, completion));
        }
        self.evict_cached_prefixes();
        finished
    }

    /// Builds the next batch: first from the running sequences, and then from as many waiting ones as there is room
    /// for.
    fn schedule(&mut self) -> Batch {
        let max_batch_tokens = self.config.max_batch_tokens;
        let mut batch = Batch::default();
        for sequence in &mut self.running {
            sequence.add_to_batch(&mut batch, &mut self.allocator, max_batch_tokens);
        }
        while batch.len() < max_batch_tokens
            && self.waiting.front().is_some_and(|next| self.can_admit(next))
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            self.share_longest_prefix(&mut sequence, &batch);
            sequence.add_to_batch(&mut batch, &mut self.allocator, max_batch_tokens);
            self.running.push(sequence);
        }
        batch
    }

    /// A sequence starts only if the KV cache can hold it at its full length, so none is ever preempted.
    fn can_admit(&self, sequence: &Sequence<H>) -> bool {
        let slots = self.reserved_slots().saturating_add(SchedulerConfig::slots_for(sequence.max_len));
        self.running.is_empty() || (self.running.len() < self.config.max_sequences && slots <= self.config.max_kv_slots)
    }

    /// Returns the slots that the running sequences may come to need.
    fn reserved_slots(&self) -> usize {
        self.running.iter().map(|sequence| SchedulerConfig::slots_for(sequence.max_len)).sum()
    }

    /// Starts the block table of a new sequence with the longest prefix that it may share with a cached or running one.
    fn share_longest_prefix(&mut self, new: &mut Sequence<H>, batch: &Batch) {
        let cached = self
            .prefix_cache
            .iter()
            .filter_map(|cached| match_prefix(new, &cached.tokens, &cached.block_table, &cached.owner));
        let running = self
            .running
            .iter()
            .filter_map(|other| match_prefix(new, &other.tokens, &other.block_table, &other.handle.owner(None)));
        let Some(PrefixMatch { source, mut len }) = cached.chain(running).max_by_key(|prefix| prefix.len) else {
            return;
        };
        // The cache holds keys and values but no logits, so the last token is computed again unless this batch has it.
        if len == new.tokens.len() && batch.row_of(source, len - 1).is_none() {
            len -= 1;
        }
        new.block_table = self.allocator.share_prefix(source, len);
    }

    /// Runs the model, and samples a token for each running sequence whose prompt is all computed. Returns for each
    /// running sequence its completion, if it has now ended.
    fn forward_and_sample(&mut self, batch: &Batch) -> Vec<Result<Option<Completion>>> {
        // Several samples of one prompt ask for the same row.
        let mut rows: Vec<u32> = self.running.iter().filter_map(|sequence| sequence.logits_row).collect();
        rows.sort_unstable();
        rows.dedup();
        if rows.is_empty() {
            // Only the middle of a long prompt is in the batch, but a tensor cannot be empty.
            rows.push(0);
        }
        let logits = self.logits(batch, &rows);
        let columns = match self.lm_head_tokens {
            Some(tokens) => LogitColumns::Tokens(tokens),
            None => LogitColumns::Vocabulary { vocab_size: logits.dims()[1] },
        };

        let eos_token_ids = &self.decoder.config.eos_token_ids;
        let mut requests = Vec::new();
        for sequence in &mut self.running {
            if let Some(row) = sequence.logits_row {
                let logits_row = rows.partition_point(|&other| other < row);
                requests.push(sequence.sample_request(logits_row, columns, eos_token_ids));
            }
        }
        // This is a step's only read from the device.
        let mut sampled = B::sample(logits, &requests).into_iter();

        // Looking for a stop string decodes the reply, so the tokens are appended in parallel.
        let sampled_by_sequence: Vec<_> =
            self.running.iter().map(|sequence| sequence.logits_row.and_then(|_| sampled.next())).collect();
        let append = |(sequence, sampled): (&mut Sequence<H>, _)| match sampled {
            Some(sampled) => sequence.append(sampled, columns, eos_token_ids),
            None => Ok(None),
        };
        self.running.par_iter_mut().zip(sampled_by_sequence).map(append).collect()
    }

    /// Returns the logits, `[rows, columns of lm_head]`.
    fn logits(&mut self, batch: &Batch, rows: &[u32]) -> Tensor<B, 2> {
        let hidden = self.decoder.forward_cached(batch, rows, self.adapters, &mut self.kv_cache);
        let mut logits = self.lm_head.linear(hidden.clone());
        if self.beta != 0.0
            && let Some(value_heads) = &self.adapters.value_heads
        {
            // ILQL adds `beta (Q - V)` to the log-probabilities. V is the same for all tokens of a row, so it changes
            // no sample and is left out.
            let mut q_values = value_heads.target_q_all(&hidden); // [rows, vocab_size]
            if let Some(tokens) = self.lm_head_tokens {
                q_values = q_values.select(1, index_tensor(tokens, &self.decoder.device));
            }
            logits = logits + q_values * self.beta;
        }
        logits
    }

    /// Drops the oldest cached sequences until the rest fit beside the running ones. The newest always stays.
    fn evict_cached_prefixes(&mut self) {
        let slots_of = |cached: &CachedSequence<H::Owner>| SchedulerConfig::slots_for(cached.tokens.len());
        let reserved_slots = self.reserved_slots();
        let mut cached_slots: usize = self.prefix_cache.iter().map(slots_of).sum();
        while self.prefix_cache.len() > 1
            && (self.prefix_cache.len() > H::CACHED_SEQUENCES
                || reserved_slots.saturating_add(cached_slots) > self.config.max_kv_slots)
            && let Some(oldest) = self.prefix_cache.pop_front()
        {
            cached_slots -= slots_of(&oldest);
            self.allocator.release(oldest.block_table);
        }
    }
}

/// Returns how much `new` can share of another sequence, which has these `tokens` and belongs to `owner`. Sequences
/// under different adapters share nothing.
fn match_prefix<'a, H: RequestHandle>(
    new: &Sequence<H>,
    tokens: &[u32],
    block_table: &'a BlockTable,
    owner: &H::Owner,
) -> Option<PrefixMatch<'a>> {
    if block_table.adapter_id() != new.block_table.adapter_id() {
        return None;
    }
    let num_reusable = block_table.len().min(new.handle.max_reusable_tokens(owner));
    Some(PrefixMatch { source: block_table, len: common_prefix_len(&new.tokens, &tokens[..num_reusable]) })
}
