//! Continuous batching: sequences join as room comes free, prompts are read in chunks beside those that are already
//! decoding, and a prefix that another sequence has computed is borrowed.

use std::collections::VecDeque;

use rayon::prelude::*;

use super::sequence::{RequestHandle, Sequence};
use super::{ChoiceTrie, Completion, DecodeConfig};
use crate::adapter::ActiveAdapters;
use crate::backend::{PAGE_SIZE, Param, TransformerOps, index_tensor, to_host};
use crate::model::{Batch, BlockTable, Decoder, KvCache, ModelConfig, PageAllocator, common_prefix_len};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};
use crate::util::random::SeededRng;

#[derive(Clone)]
pub struct Request<'a> {
    /// Not empty.
    pub prompt: &'a [u32],
    /// At least 1. A choice is always completed.
    pub max_new_tokens: usize,
    pub rng: SeededRng,
    /// The member of the overlay that answers. Requests of one member share the most when they follow each other.
    pub adapter_id: u32,
}

/// How much is in flight at once. These change speed and memory, but never a result.
#[derive(Debug, Clone, Copy)]
pub struct SchedulerConfig {
    /// Rows of one forward pass.
    pub max_batch_tokens: usize,
    pub max_sequences: usize,
    /// Slots that the sequences in flight may come to need, unless one alone needs more.
    pub max_kv_slots: usize,
}

impl SchedulerConfig {
    pub fn for_model(architecture: &ModelConfig) -> Self {
        const CACHE_BYTES: f64 = 1.5e9;
        Self {
            max_batch_tokens: 1024,
            max_sequences: 256,
            max_kv_slots: (CACHE_BYTES / architecture.kv_cache_bytes_per_token()) as usize,
        }
    }

    /// The slots that a sequence of `tokens` may need. Its first and last pages can be part empty.
    pub fn slots_for(tokens: usize) -> usize {
        tokens.saturating_add(2 * PAGE_SIZE)
    }
}

/// Requests may come and go between any two steps.
pub struct Scheduler<'a, B: TransformerOps, T: RequestHandle> {
    decoder: &'a Decoder<B>,
    overlay: &'a ActiveAdapters<B>,
    head: Param<B, B::Weight>,
    /// If every request has these, the head has only their tokens.
    choices: Option<&'a ChoiceTrie>,
    beta: f32,
    limits: SchedulerConfig,
    cache: KvCache<B>,
    pages: PageAllocator,
    waiting: VecDeque<Sequence<T>>,
    flying: Vec<Sequence<T>>,
    /// The sequences that ended last, the oldest first, so that a prefix outlives the batch that computed it.
    prefix_cache: VecDeque<CachedSequence<T::Owner>>,
}

struct CachedSequence<O> {
    tokens: Vec<u32>,
    context: BlockTable,
    owner: O,
}

impl<'a, B: TransformerOps, T: RequestHandle> Scheduler<'a, B, T> {
    /// `beta` is the factor on the overlay's value heads.
    pub fn new(
        decoder: &'a Decoder<B>,
        overlay: &'a ActiveAdapters<B>,
        choices: Option<&'a ChoiceTrie>,
        beta: f32,
        limits: SchedulerConfig,
    ) -> Self {
        Self {
            decoder,
            overlay,
            head: decoder.lm_head_weight(choices.map(ChoiceTrie::tokens), overlay),
            choices,
            beta,
            limits,
            cache: decoder.new_kv_cache(),
            pages: PageAllocator::default(),
            waiting: VecDeque::new(),
            flying: Vec::new(),
            prefix_cache: VecDeque::new(),
        }
    }

    pub fn push(&mut self, request: Request, ticket: T) {
        self.waiting.push_back(Sequence::new(request, ticket));
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.flying.is_empty()
    }

    /// Shows each reply so far to `keep`, and drops those that it turns down.
    pub fn retain(&mut self, mut keep: impl FnMut(&T, &[u32]) -> bool) {
        self.waiting.retain(|sequence| keep(&sequence.ticket, &[]));
        for sequence in self.flying.extract_if(.., |sequence| !keep(&sequence.ticket, sequence.reply())) {
            self.pages.release(sequence.context);
        }
    }

    /// One forward pass, unless it is idle. Returns the replies that ended with it.
    pub fn step(&mut self) -> Vec<(T, Result<Completion>)> {
        let (mut batch, limits) = (Batch::default(), self.limits);
        self.flying.iter_mut().for_each(|sequence| sequence.feed(&mut batch, &mut self.pages, limits));
        while let Some(sequence) = self
            .waiting
            .pop_front_if(|next| batch.len() < limits.max_batch_tokens && has_room(&self.flying, next, limits))
        {
            self.admit(sequence, &mut batch);
        }
        if self.flying.is_empty() {
            return Vec::new();
        }

        // Samples of one prompt ask for the same row.
        let mut rows: Vec<u32> = self.flying.iter().filter_map(|sequence| sequence.row).collect();
        rows.sort_unstable();
        rows.dedup();
        if rows.is_empty() {
            // Only the middle of a long prompt is in the batch, but a tensor cannot be empty.
            rows.push(0);
        }
        let logits = self.logits(&batch, &rows);
        let (width, is_narrow, end_tokens) =
            (logits.len() / rows.len(), self.choices.is_some(), &self.decoder.config.eos_token_ids);
        let outcomes = self.flying.par_iter_mut().map(|sequence| {
            let row = sequence.row?;
            let logits = &logits[rows.partition_point(|&other| other < row) * width..][..width];
            let choices = sequence.ticket.decode_config().choices.as_ref().filter(|_| !is_narrow);
            let narrowed =
                choices.map(|choices| Vec::from_iter(choices.tokens().iter().map(|&token| logits[token as usize])));
            sequence.advance(narrowed.as_deref().unwrap_or(logits), end_tokens).transpose()
        });

        let (outcomes, mut ended) = (outcomes.collect::<Vec<_>>(), Vec::new());
        for (sequence, outcome) in std::mem::take(&mut self.flying).into_iter().zip(outcomes) {
            let Some(outcome) = outcome else {
                self.flying.push(sequence);
                continue;
            };
            let completion = outcome.map(|finish_reason| Completion {
                token_ids: sequence.reply().to_vec(),
                finish_reason,
                log_prob: sequence.log_prob,
            });
            let owner = sequence.ticket.owner(completion.as_ref().ok());
            self.prefix_cache.push_back(CachedSequence { tokens: sequence.tokens, context: sequence.context, owner });
            ended.push((sequence.ticket, completion));
        }
        self.evict();
        ended
    }

    /// Drops the oldest cached sequences until the rest fit beside those in flight. The newest always stays.
    fn evict(&mut self) {
        let reserved: usize = self.flying.iter().map(|sequence| SchedulerConfig::slots_for(sequence.longest)).sum();
        let mut cached: usize =
            self.prefix_cache.iter().map(|cached| SchedulerConfig::slots_for(cached.tokens.len())).sum();
        while self.prefix_cache.len() > 1
            && (self.prefix_cache.len() > T::CACHED_SEQUENCES
                || reserved.saturating_add(cached) > self.limits.max_kv_slots)
            && let Some(oldest) = self.prefix_cache.pop_front()
        {
            cached -= SchedulerConfig::slots_for(oldest.tokens.len());
            self.pages.release(oldest.context);
        }
    }

    /// The step's one read from the device.
    fn logits(&mut self, batch: &Batch, rows: &[u32]) -> Vec<f32> {
        let hidden = self.decoder.forward_cached(batch, rows, self.overlay, &mut self.cache);
        let mut logits = self.head.linear(hidden.clone());
        if let Some(critic) = self.overlay.value_heads.as_ref().filter(|_| self.beta != 0.0) {
            // ILQL adds `beta (Q - V)` to the log-probabilities. What is the same for all tokens of a row changes no draw.
            let columns = self.choices.iter().map(|choices| index_tensor(choices.tokens(), &self.decoder.device));
            logits = logits
                + columns.fold(critic.target_q_all(&hidden), |values, columns| values.select(1, columns)) * self.beta;
        }
        to_host(logits)
    }

    fn admit(&mut self, mut new: Sequence<T>, batch: &mut Batch) {
        let cached = self
            .prefix_cache
            .iter()
            .map(|donor| (&donor.tokens, &donor.context, new.ticket.max_reusable_tokens(&donor.owner)));
        let flying = self.flying.iter();
        let flying = flying
            .map(|donor| (&donor.tokens, &donor.context, new.ticket.max_reusable_tokens(&donor.ticket.owner(None))));
        let donors = cached.chain(flying).filter(|(_, context, _)| context.adapter_id() == new.context.adapter_id());
        let donors = donors.map(|(tokens, context, reusable)| {
            (common_prefix_len(&new.tokens, &tokens[..context.len().min(reusable)]), context)
        });
        if let Some((mut shared, donor)) = donors.max_by_key(|(shared, _)| *shared) {
            // The cache holds keys and not logits, so the last token is computed again unless this batch has it.
            if shared == new.tokens.len() && batch.row_of(donor, shared - 1).is_none() {
                shared -= 1;
            }
            new.context = self.pages.share_prefix(donor, shared);
        }
        new.feed(batch, &mut self.pages, self.limits);
        self.flying.push(new);
    }
}

fn has_room<T>(flying: &[Sequence<T>], new: &Sequence<T>, limits: SchedulerConfig) -> bool {
    let slots = flying.iter().chain([new]).map(|sequence| SchedulerConfig::slots_for(sequence.longest));
    flying.is_empty() || (flying.len() < limits.max_sequences && slots.sum::<usize>() <= limits.max_kv_slots)
}

/// One of a list of requests.
struct Numbered<'a> {
    index: usize,
    rules: &'a DecodeConfig,
    stops: &'a (dyn Fn(&[u32]) -> bool + Sync),
}

/// One caller made all the requests, so each may reuse any prefix.
impl RequestHandle for Numbered<'_> {
    type Owner = ();

    const CACHED_SEQUENCES: usize = 1;

    fn owner(&self, _: Option<&Completion>) {}

    fn max_reusable_tokens(&self, (): &()) -> usize {
        usize::MAX
    }

    fn decode_config(&self) -> &DecodeConfig {
        self.rules
    }

    fn should_stop(&self, reply: &[u32]) -> bool {
        (self.stops)(reply)
    }

    fn location(&self) -> String {
        format!("prompt {}", self.index + 1)
    }
}

/// `stops` says whether a reply has just reached a stop string.
pub fn generate_tokens<B: TransformerOps>(
    decoder: &Decoder<B>,
    overlay: &ActiveAdapters<B>,
    rules: &DecodeConfig,
    stops: &(dyn Fn(&[u32]) -> bool + Sync),
    limits: SchedulerConfig,
    requests: &[Request],
    monitor: &dyn Monitor,
) -> Result<Vec<Completion>> {
    let mut scheduler = Scheduler::new(decoder, overlay, rules.choices.as_ref(), rules.beta, limits);
    let (total, mut done, mut rest) = (requests.len(), 0, requests.iter().cloned().enumerate());
    let mut completions = vec![None; total];
    monitor.progress(Stage::Generate, 0, total as u64);
    while done < total {
        check_stop(monitor)?;
        let next = rest.by_ref().take(limits.max_sequences.saturating_sub(scheduler.waiting.len()));
        next.for_each(|(index, request)| scheduler.push(request, Numbered { index, rules, stops }));
        for (Numbered { index, .. }, completion) in scheduler.step() {
            (completions[index], done) = (Some(completion?), done + 1);
        }
        monitor.progress(Stage::Generate, done as u64, total as u64);
    }
    Ok(completions.into_iter().flatten().collect())
}
