//! Continuous batching: one forward pass at a time for all requests, which may come and go between any two steps.
//!
//! `batch_planner` decides which tokens a step computes. This file runs the model on them, and samples.

use std::borrow::Cow;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::batch_planner::{BatchPlanner, PlannedBatch, SchedulerLoad};
use super::choice_trie::ChoiceTrie;
use super::constraint::LogitColumns;
use super::reply::{Completion, PartialReply};
use super::request::{Request, RequestHandle};
use super::scheduler_config::SchedulerConfig;
use super::token_log_probs::TokenLogProbs;
use crate::adapter::ActiveAdapters;
use crate::backend::lm_head::LmHead;
use crate::backend::{TransformerOps, index_tensor, to_host};
use crate::model::{Batch, Decoder, KvCache};
use crate::util::error::Result;

/// Generates for many requests at once.
pub struct Scheduler<'a, B: TransformerOps, H: RequestHandle> {
    decoder: &'a Decoder<B>,
    adapters: Cow<'a, ActiveAdapters<B>>,
    lm_head: LmHead<B>,
    /// The tokens for which `lm_head` has rows, or `None` if it has the whole vocabulary.
    lm_head_tokens: Option<&'a [u32]>,
    beta: f32,
    kv_cache: KvCache<B>,
    planner: BatchPlanner<H>,
}

/// What one step has done.
#[cfg_attr(not(feature = "serve"), allow(dead_code))]
pub struct StepOutput<H> {
    pub finished: Vec<(H, Result<Completion>)>,
    /// The number of tokens in the forward pass.
    pub num_tokens: usize,
    /// How many of those were of prompts, or were computed again after a preemption.
    pub num_prefill_tokens: usize,
    pub num_preempted: usize,
}

impl<'a, B: TransformerOps, H: RequestHandle> Scheduler<'a, B, H> {
    /// Give `choices` only if every request will have them: logits are then computed for their tokens alone. `beta` is
    /// the factor with which the Q-values of the adapter's value heads are added to the logits.
    pub fn new(
        decoder: &'a Decoder<B>,
        adapters: Cow<'a, ActiveAdapters<B>>,
        choices: Option<&'a ChoiceTrie>,
        beta: f32,
        config: SchedulerConfig,
    ) -> Self {
        let lm_head_tokens = choices.map(ChoiceTrie::tokens);
        Self {
            decoder,
            lm_head: decoder.lm_head(lm_head_tokens, &adapters),
            adapters,
            lm_head_tokens,
            beta,
            kv_cache: decoder.new_kv_cache(),
            planner: BatchPlanner::new(config, decoder.config.cache_spec()),
        }
    }

    pub fn adapters(&self) -> &ActiveAdapters<B> {
        &self.adapters
    }

    /// Queues a request.
    pub fn push(&mut self, request: Request, handle: H) {
        self.planner.push(request, handle);
    }

    pub fn load(&self) -> SchedulerLoad {
        self.planner.load()
    }

    /// Shows each request's handle and its reply so far to `keep`, and cancels those for which it returns false.
    pub fn retain(&mut self, keep: impl FnMut(&mut H, PartialReply) -> bool) {
        self.planner.retain(keep);
    }

    /// Runs one forward pass, unless there are no requests. It reads at most `max_prefill_tokens` of their prompts.
    pub fn step(&mut self, max_prefill_tokens: usize) -> StepOutput<H> {
        let PlannedBatch { batch, num_prefill_tokens, num_preempted } = self.planner.plan(max_prefill_tokens);
        let mut finished = Vec::new();
        if batch.len() > 0 {
            let outcomes = self.forward_and_sample(&batch);
            for (sequence, outcome) in std::mem::take(&mut self.planner.running).into_iter().zip(outcomes) {
                match outcome.transpose() {
                    Some(completion) => {
                        finished.push((self.planner.finish(sequence, completion.as_ref().ok()), completion));
                    }
                    None => self.planner.running.push(sequence),
                }
            }
        }
        StepOutput { finished, num_tokens: batch.len(), num_prefill_tokens, num_preempted }
    }

    /// Runs the model, and samples a token for each running sequence whose tokens are all computed. Returns for each
    /// running sequence its completion, if it has now ended.
    fn forward_and_sample(&mut self, batch: &Batch) -> Vec<Result<Option<Completion>>> {
        // Several samples of one prompt ask for the same row.
        let mut rows: Vec<u32> = self.planner.running.iter().filter_map(|sequence| sequence.logits_row).collect();
        rows.sort_unstable();
        rows.dedup();
        if rows.is_empty() {
            // Only the middle of a long prompt is in the batch, but a tensor cannot be empty.
            rows.push(0);
        }
        let logits = self.logits(batch, &rows);
        let [_, num_columns] = logits.dims();
        let columns = match self.lm_head_tokens {
            Some(tokens) => LogitColumns::Tokens(tokens),
            None => LogitColumns::Vocabulary { vocab_size: num_columns },
        };

        let eos_token_ids = &self.decoder.config.eos_token_ids;
        let running = &mut self.planner.running;
        let mut requests = Vec::new();
        let mut needs_host_logits = false;
        for sequence in running.iter_mut() {
            if let Some(row) = sequence.logits_row {
                let logits_row = rows.partition_point(|&other| other < row);
                requests.push(sequence.sample_request(logits_row, columns, eos_token_ids));
                needs_host_logits |= sequence.handle.decode_config().top_log_probs.is_some();
            }
        }
        let host_logits = if needs_host_logits { to_host(logits.clone()) } else { Vec::new() };
        // Unless log-probabilities are asked for, this is a step's only read from the device.
        let mut samples = requests.iter().zip(B::sample(logits, &requests));
        let sample_by_sequence: Vec<_> =
            running.iter().map(|sequence| sequence.logits_row.and_then(|_| samples.next())).collect();

        // Looking for a stop string decodes the reply, so the tokens are appended in parallel.
        let outcomes = running.par_iter_mut().zip(sample_by_sequence).map(|(sequence, sample)| {
            let Some((request, sampled)) = sample else { return Ok(None) };
            let mut log_probs = None;
            if let Some(num_top) = sequence.handle.decode_config().top_log_probs
                && let Some(sampled) = sampled
            {
                let row_logits = &host_logits[request.row * num_columns..][..num_columns];
                let allowed_logits = columns.logits_by_token(row_logits, &request.allowed);
                log_probs = Some(TokenLogProbs::from_logits(columns.token(sampled.column), allowed_logits, num_top));
            }
            sequence.append(sampled, log_probs, columns, eos_token_ids)
        });
        outcomes.collect()
    }

    /// Returns the logits, `[rows, columns of lm_head]`.
    fn logits(&mut self, batch: &Batch, rows: &[u32]) -> Tensor<B, 2> {
        let hidden = self.decoder.forward_cached(batch, rows, &self.adapters, &mut self.kv_cache);
        let mut logits = self.lm_head.logits(hidden.clone());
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
}
