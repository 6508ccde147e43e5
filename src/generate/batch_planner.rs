//! Decides which tokens go into the next batch, and which sequences hold the pages of the KV cache.
//!
//! A sequence is *decoding* if all but its newest tokens are in the KV cache. Any other is in *prefill*: its prompt is
//! read in chunks, within a budget for each step, so that a long one does not hold up those that decode.
//!
//! Pages are taken as they are needed. If none is free, cached prefixes are evicted. After that, a sequence of lower
//! priority is *preempted*: it loses as few of its last pages as its model allows, and computes them again later. Its
//! tokens and its random numbers stay, so its reply does not change. No tensor is touched here.

use std::collections::VecDeque;

use super::reply::{Completion, PartialReply};
use super::request::{Request, RequestHandle};
use super::scheduler_config::{SchedulerConfig, SchedulingPolicy};
use super::sequence::Sequence;
use crate::backend::PAGE_SIZE;
use crate::model::{Batch, BlockTable, CacheSpec, PageAllocator, common_prefix_len};

pub(super) struct BatchPlanner<H: RequestHandle> {
    config: SchedulerConfig,
    spec: CacheSpec,
    allocator: PageAllocator,
    waiting: VecDeque<Sequence<H>>,
    /// The sequences that may hold pages, the highest priority first.
    pub running: Vec<Sequence<H>>,
    /// The sequences that finished last, the oldest first, so that a prefix outlives the batch that computed it.
    prefix_cache: VecDeque<CachedSequence<H::Owner>>,
    num_arrivals: u64,
}

/// The input of one step.
#[derive(Default)]
pub(super) struct PlannedBatch {
    pub batch: Batch,
    pub num_prefill_tokens: usize,
    /// The number of decoding sequences that lost pages.
    pub num_preempted: usize,
}

/// What a scheduler holds at one moment.
#[derive(Debug, Clone, Copy, Default)]
#[cfg_attr(not(feature = "serve"), allow(dead_code))]
pub struct SchedulerLoad {
    pub num_decoding: usize,
    /// The sequences that are queued, in prefill, or preempted.
    pub num_waiting: usize,
    /// The slots of the KV cache that are in use, by cached prefixes too.
    pub num_used_slots: usize,
}

/// A finished sequence whose keys and values are still in the KV cache.
struct CachedSequence<O> {
    tokens: Vec<u32>,
    block_table: BlockTable,
    owner: O,
}

/// The start of another sequence, which one in prefill can share.
struct PrefixMatch<'a> {
    source: &'a BlockTable,
    len: usize,
}

impl<H: RequestHandle> BatchPlanner<H> {
    pub fn new(config: SchedulerConfig, spec: CacheSpec) -> Self {
        Self {
            config,
            spec,
            allocator: PageAllocator::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefix_cache: VecDeque::new(),
            num_arrivals: 0,
        }
    }

    pub fn push(&mut self, request: Request, handle: H) {
        self.waiting.push_back(Sequence::new(request, handle, self.num_arrivals));
        self.num_arrivals += 1;
    }

    pub fn load(&self) -> SchedulerLoad {
        let num_decoding = self.running.iter().filter(|sequence| sequence.is_decoding).count();
        SchedulerLoad {
            num_decoding,
            num_waiting: self.waiting.len() + self.running.len() - num_decoding,
            num_used_slots: self.allocator.num_used_pages() * PAGE_SIZE,
        }
    }

    /// Cancels the sequences for which `keep` returns false, and frees their pages.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut H, PartialReply) -> bool) {
        self.waiting.retain_mut(|sequence| sequence.show_progress(&mut keep));
        for cancelled in self.running.extract_if(.., |sequence| !sequence.show_progress(&mut keep)) {
            self.allocator.release(cancelled.block_table);
        }
    }

    /// Moves a sequence that has left [`Self::running`] into the prefix cache, and returns its handle.
    pub fn finish(&mut self, sequence: Sequence<H>, completion: Option<&Completion>) -> H {
        let Sequence { handle, tokens, block_table, .. } = sequence;
        self.prefix_cache.push_back(CachedSequence { tokens, block_table, owner: handle.owner(completion) });
        if self.prefix_cache.len() > H::CACHED_SEQUENCES {
            self.evict_oldest_prefix();
        }
        handle
    }

    /// Builds the next batch. It is empty only if there are no sequences.
    pub fn plan(&mut self, max_prefill_tokens: usize) -> PlannedBatch {
        self.admit_waiting();
        self.restart_outgrown_sequences();
        self.sort_by_priority();
        let max_batch_tokens = self.config.max_batch_tokens;
        let decoding = self.running.iter().filter(|sequence| sequence.is_decoding);
        let num_decode_tokens: usize = decoding.map(Sequence::num_pending_tokens).sum();
        let prefill_budget = max_prefill_tokens.min(max_batch_tokens.saturating_sub(num_decode_tokens)).max(1);

        let mut planned = PlannedBatch::default();
        for index in 0..self.running.len() {
            self.running[index].logits_row = None;
            let is_prefill = !self.running[index].is_decoding;
            let mut max_chunk_len = max_batch_tokens - planned.batch.len();
            if is_prefill {
                let budget_left = prefill_budget - planned.num_prefill_tokens;
                // A prefix that is not kept may be shared only in this batch, so even those that wait look for one.
                if budget_left == 0 && self.spec.keeps_every_position() {
                    continue;
                }
                self.share_longest_prefix(index, &planned.batch);
                max_chunk_len = max_chunk_len.min(budget_left - self.budget_for_shorter_prompts(index, budget_left));
            }
            let wanted_len = self.running[index].num_pending_tokens().min(max_chunk_len);
            let chunk_len = self.make_room(index, wanted_len, &mut planned.num_preempted);
            self.running[index].add_to_batch(&mut planned.batch, &mut self.allocator, chunk_len);
            if is_prefill {
                planned.num_prefill_tokens += chunk_len;
            }
        }
        if !self.spec.keeps_every_position() {
            self.keep_states_within_limit(&mut planned.batch);
        }
        planned
    }

    /// Drops what was computed for a sequence under LongRoPE's short frequencies, once it needs the long ones.
    fn restart_outgrown_sequences(&mut self) {
        for sequence in &mut self.running {
            let key = self.spec.prefix_key(sequence.block_table.key().adapter_id, sequence.tokens.len());
            if key != sequence.block_table.key() {
                self.allocator.release(std::mem::replace(&mut sequence.block_table, BlockTable::new(key)));
                sequence.is_decoding = false;
            }
        }
    }

    /// Tells `batch` which sequences outlive it. Cached prefixes and then checkpoints go if there are too many states.
    fn keep_states_within_limit(&mut self, batch: &mut Batch) {
        loop {
            let running = self.running.iter().map(|sequence| &sequence.block_table);
            let cached = self.prefix_cache.iter().map(|cached| &cached.block_table);
            if batch.keep(self.spec, running.chain(cached)) <= self.config.max_recurrent_states() {
                return;
            }
            let has_made_room = self.evict_oldest_prefix()
                || self.running.iter_mut().rev().any(|sequence| sequence.block_table.drop_last_checkpoint());
            if !has_made_room {
                return;
            }
        }
    }

    fn admit_waiting(&mut self) {
        let full_slots = |sequence: &Sequence<H>| SchedulerConfig::slots_for(sequence.max_len);
        let mut reserved_slots = self.running.iter().map(full_slots).fold(0, usize::saturating_add);
        while self.running.len() < self.config.max_sequences
            && let Some(next) = self.waiting.front()
        {
            reserved_slots = reserved_slots.saturating_add(full_slots(next));
            let must_wait = self.config.policy == SchedulingPolicy::FirstComeFirstServed
                && reserved_slots > self.config.max_kv_slots
                && !self.running.is_empty();
            if must_wait {
                return;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn sort_by_priority(&mut self) {
        if self.config.policy == SchedulingPolicy::ShortestFirst {
            let oldest = self.running.iter().map(|sequence| sequence.arrival).min();
            self.running
                .sort_by_key(|sequence| (Some(sequence.arrival) != oldest, sequence.work_left(), sequence.arrival));
        }
    }

    /// Returns how much of the prefill `budget` the sequence at `index` leaves to far shorter prompts after it. That is
    /// at most three quarters, so it always gets on itself.
    fn budget_for_shorter_prompts(&self, index: usize, budget: usize) -> usize {
        if self.config.policy == SchedulingPolicy::FirstComeFirstServed {
            return 0;
        }
        let own_len = self.running[index].num_pending_tokens();
        let in_prefill = self.running[index + 1..].iter().filter(|sequence| !sequence.is_decoding);
        let demand: usize = in_prefill.map(Sequence::num_pending_tokens).filter(|&len| 2 * len < own_len).sum();
        demand.min(budget * 3 / 4)
    }

    /// Frees pages for `wanted_len` more positions of the sequence at `index`, and returns how many of them have room.
    ///
    /// The first sequence may go beyond the limit, since it would otherwise never finish.
    fn make_room(&mut self, index: usize, wanted_len: usize, num_preempted: &mut usize) -> usize {
        let max_pages = self.config.max_kv_slots / PAGE_SIZE;
        loop {
            let num_free_pages = max_pages.saturating_sub(self.allocator.num_used_pages());
            let room = self.running[index].block_table.room_with(num_free_pages);
            if room >= wanted_len {
                return wanted_len;
            }
            if self.evict_oldest_prefix() {
                continue;
            }
            // Those after `index` are not in the batch yet, so their pages can be given away.
            let Some(victim) = self.running[index + 1..].iter_mut().rfind(|other| other.block_table.len() > 0) else {
                return if index == 0 { wanted_len } else { room };
            };
            self.allocator.release_last_page(&mut victim.block_table, self.spec);
            *num_preempted += usize::from(victim.is_decoding);
            victim.is_decoding = false;
        }
    }

    /// Returns false if no prefix is cached.
    fn evict_oldest_prefix(&mut self) -> bool {
        let Some(oldest) = self.prefix_cache.pop_front() else { return false };
        self.allocator.release(oldest.block_table);
        true
    }

    /// Gives the sequence at `index` the longest prefix that it may share with a cached or running one, if that is more
    /// than it has computed itself.
    fn share_longest_prefix(&mut self, index: usize, batch: &Batch) {
        let sequence = &self.running[index];
        let cached = self
            .prefix_cache
            .iter()
            .filter_map(|cached| match_prefix(sequence, &cached.tokens, &cached.block_table, &cached.owner));
        let running = self
            .running
            .iter()
            .filter_map(|other| match_prefix(sequence, &other.tokens, &other.block_table, &other.handle.owner(None)));
        let matches: Vec<PrefixMatch> = cached.chain(running).collect();
        let usable_len = |&PrefixMatch { source, len }: &PrefixMatch| {
            if len > 0 && batch.row_of(source, len - 1).is_some() {
                return len;
            }
            // The cache holds no logits, so the last token is computed again unless this batch has it.
            source.resumable_len(len.min(sequence.tokens.len() - 1), self.spec)
        };
        let longest = matches.iter().max_by_key(|prefix| usable_len(prefix));
        let Some((source, len)) = longest.map(|prefix| (prefix.source, usable_len(prefix))) else { return };
        // Where this sequence branches off from another, more are likely to.
        let branches = matches.iter().filter(|prefix| prefix.len < prefix.source.len());
        let branch_len = branches.map(|prefix| prefix.len.min(sequence.tokens.len() - 1)).max().unwrap_or(0);

        if len > sequence.block_table.len() {
            let shared = self.allocator.share_prefix(source, len);
            self.allocator.release(std::mem::replace(&mut self.running[index].block_table, shared));
        }
        let block_table = &mut self.running[index].block_table;
        if branch_len >= block_table.len() {
            block_table.add_checkpoint(branch_len);
        }
    }
}

/// Returns how much `sequence` can share of another, which has these `tokens` and belongs to `owner`. Sequences with
/// different keys share nothing.
fn match_prefix<'a, H: RequestHandle>(
    sequence: &Sequence<H>,
    tokens: &[u32],
    block_table: &'a BlockTable,
    owner: &H::Owner,
) -> Option<PrefixMatch<'a>> {
    if block_table.key() != sequence.block_table.key() {
        return None;
    }
    let num_reusable = block_table.len().min(sequence.handle.max_reusable_tokens(owner));
    Some(PrefixMatch { source: block_table, len: common_prefix_len(&sequence.tokens, &tokens[..num_reusable]) })
}

#[cfg(test)]
mod tests;
