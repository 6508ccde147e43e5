//! The one loop that runs the model for all clients, with continuous batching.
//!
//! The base model, SVF adapters and LoRAs share a batch. An adapter that replaces whole tensors or has any head gets
//! a batch of its own, and the batches take steps in turn.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::job::{Job, ReplyDecoder, ReplyHandle};
use super::metrics::Metrics;
use super::prefill_budget::PrefillBudget;
use crate::adapter::{ActiveAdapters, Adapter};
use crate::backend::TransformerOps;
use crate::generate::{
    HeadInput, PartialReply, Request, Scheduler, SchedulerConfig, SchedulerLoad, SchedulingPolicy, head_completion,
    head_logits,
};
use crate::pretrained::Pretrained;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// How often an idle engine asks whether it should stop.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The index of the batch that adapters share.
const SHARED_BATCH: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EngineState {
    Idle,
    /// Some reply is waiting or under way.
    Busy,
}

pub struct Engine<'a, B: TransformerOps> {
    model: &'a Pretrained<B>,
    batches: Vec<Batch<B>>,
    /// Where each adapter runs, by adapter index.
    placements: Vec<Placement>,
}

/// Adapters that go through the model together.
struct Batch<B: TransformerOps> {
    adapters: ActiveAdapters<B>,
    /// How strongly the batch's value heads steer, or 0 if it has none.
    beta: f32,
}

#[derive(Clone, Copy)]
struct Placement {
    batch: usize,
    /// The adapter's id within its batch.
    adapter_id: u32,
}

impl<'a, B: TransformerOps> Engine<'a, B> {
    /// Puts `adapters`, which are in the order of their adapter indices, on the device.
    pub fn new(model: &'a Pretrained<B>, adapters: &[Option<&Adapter>], monitor: &dyn Monitor) -> Result<Self> {
        let mut batches = vec![Batch { adapters: ActiveAdapters::default(), beta: 0.0 }];
        let mut batchable = Vec::new();
        let mut placements = Vec::new();
        for &adapter in adapters {
            let active = model.activate_with_value_heads(adapter, monitor)?;
            if active.is_batchable() {
                placements.push(Placement { batch: SHARED_BATCH, adapter_id: batchable.len() as u32 });
                batchable.push(active);
            } else {
                let beta = model.value_heads_for(adapter).map_or(0.0, |value_heads| value_heads.config.decoding.beta);
                placements.push(Placement { batch: batches.len(), adapter_id: 0 });
                batches.push(Batch { adapters: active, beta });
            }
        }
        batches[SHARED_BATCH].adapters = ActiveAdapters::stack(&batchable);
        Ok(Self { model, batches, placements })
    }

    /// Runs jobs until no more can come, or until `should_continue`, which is asked before each step, returns `false`.
    pub fn run(&self, jobs: Receiver<Job>, metrics: &Metrics, mut should_continue: impl FnMut(EngineState) -> bool) {
        let decoder = &self.model.decoder;
        let whole = SchedulerConfig::for_decoder(decoder);
        // Each batch has a KV cache of its own, and they share the memory.
        let num_caches = self.batches.iter().filter(|batch| batch.adapters.classification_head.is_none()).count();
        let config = SchedulerConfig {
            max_kv_slots: whole.max_kv_slots / num_caches,
            policy: SchedulingPolicy::ShortestFirst,
            ..whole
        };
        let mut schedulers = Vec::new();
        for batch in &self.batches {
            schedulers.push(Scheduler::new(decoder, Cow::Borrowed(&batch.adapters), None, batch.beta, config));
        }
        let mut head_jobs: VecDeque<Job> = VecDeque::new();
        let mut budget = PrefillBudget::new();

        loop {
            let mut load = SchedulerLoad { num_waiting: head_jobs.len(), ..SchedulerLoad::default() };
            for scheduler in &schedulers {
                let SchedulerLoad { num_decoding, num_waiting, num_used_slots } = scheduler.load();
                load.num_decoding += num_decoding;
                load.num_waiting += num_waiting;
                load.num_used_slots += num_used_slots;
            }
            metrics.set_load(load, whole.max_kv_slots);
            let state = if load.num_decoding + load.num_waiting == 0 { EngineState::Idle } else { EngineState::Busy };
            if !should_continue(state) {
                return;
            }

            let Some(new_jobs) = receive(&jobs, state) else { return };
            for job in new_jobs {
                if job.head_input.is_some() {
                    head_jobs.push_back(job);
                    continue;
                }
                let Job { adapter_index, prompt, max_new_tokens, rng, handle, .. } = job;
                let Placement { batch, adapter_id } = self.placements[adapter_index];
                schedulers[batch].push(Request { prompt: &prompt, max_new_tokens, rng, adapter_id }, handle);
            }

            self.step_heads(&mut head_jobs, &mut budget);
            for scheduler in &mut schedulers {
                let started = Instant::now();
                let output = scheduler.step(budget.num_tokens);
                budget.update(output.num_tokens, output.num_prefill_tokens, started.elapsed());
                metrics.preemptions.inc_by(output.num_preempted as u64);
                for (handle, completion) in output.finished {
                    handle.finish(completion);
                }
                scheduler.retain(ReplyHandle::report_progress);
            }
        }
    }

    /// Answers the oldest job for a classification head, with as many others for that head as fit in the `budget`.
    fn step_heads(&self, jobs: &mut VecDeque<Job>, budget: &mut PrefillBudget) {
        jobs.retain_mut(|job| job.handle.report_progress(PartialReply::default()));
        let Some(adapter_index) = jobs.front().map(|job| job.adapter_index) else { return };
        let mut group = Vec::new();
        let mut num_tokens = 0;
        for job in std::mem::take(jobs) {
            if job.adapter_index == adapter_index && num_tokens < budget.num_tokens {
                num_tokens += job.prompt.len();
                group.push(job);
            } else {
                jobs.push_back(job);
            }
        }

        let started = Instant::now();
        let adapters = &self.batches[self.placements[adapter_index].batch].adapters;
        let head = adapters.classification_head.as_deref().expect("only an adapter with a head gets such jobs");
        let inputs: Vec<&HeadInput> = group.iter().filter_map(|job| job.head_input.as_ref()).collect();
        let logits = head_logits(&self.model.decoder, adapters, head, &inputs, &());
        budget.update(num_tokens, num_tokens, started.elapsed());
        for (index, Job { mut rng, handle, .. }) in group.into_iter().enumerate() {
            let ReplyDecoder { config, tokenizer, .. } = &*handle.decoder;
            let completion = match &logits {
                Ok(logits) => head_completion(&head.config, &logits[index], config, tokenizer, &mut rng),
                Err(error) => Err(error.clone()),
            };
            handle.finish(completion);
        }
    }
}

/// Returns the jobs that have arrived. An idle engine waits a while for the first, and gets `None` if no more can come.
fn receive(jobs: &Receiver<Job>, state: EngineState) -> Option<Vec<Job>> {
    let mut received = Vec::new();
    if state == EngineState::Idle {
        match jobs.recv_timeout(POLL_INTERVAL) {
            Ok(job) => received.push(job),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
    received.extend(jobs.try_iter());
    Some(received)
}
