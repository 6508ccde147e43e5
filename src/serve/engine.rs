//! The one loop that runs the model for all clients, with continuous batching.
//!
//! The base model, SVF adapters and LoRAs share a batch. An adapter that replaces whole tensors or has any head gets
//! a batch of its own, and the batches take steps in turn.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::job::{Job, ReplyDecoder, ReplyHandle};
use crate::adapter::{ActiveAdapters, Adapter};
use crate::backend::TransformerOps;
use crate::generate::{HeadInput, Request, Scheduler, SchedulerConfig, head_completion, head_logits};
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
    pub fn run(&self, jobs: Receiver<Job>, mut should_continue: impl FnMut(EngineState) -> bool) {
        let decoder = &self.model.decoder;
        let mut config = SchedulerConfig::for_decoder(decoder);
        // Each batch has a KV cache of its own, and they share the memory.
        config.max_kv_slots /= self.batches.iter().filter(|batch| batch.adapters.classification_head.is_none()).count();
        let mut schedulers = Vec::new();
        for batch in &self.batches {
            schedulers.push(Scheduler::new(decoder, &batch.adapters, None, batch.beta, config));
        }

        loop {
            let state = if schedulers.iter().all(Scheduler::is_idle) { EngineState::Idle } else { EngineState::Busy };
            if !should_continue(state) {
                return;
            }
            let Some(new_jobs) = receive(&jobs, state) else { return };
            let (head_jobs, new_jobs): (Vec<Job>, Vec<Job>) =
                new_jobs.into_iter().partition(|job| job.head_input.is_some());
            self.answer_with_heads(head_jobs);
            for Job { adapter_index, prompt, max_new_tokens, rng, handle, .. } in new_jobs {
                let Placement { batch, adapter_id } = self.placements[adapter_index];
                schedulers[batch].push(Request { prompt: &prompt, max_new_tokens, rng, adapter_id }, handle);
            }
            for scheduler in &mut schedulers {
                scheduler.retain(ReplyHandle::report_progress);
                for (handle, completion) in scheduler.step() {
                    handle.finish(completion);
                }
            }
        }
    }

    /// Answers jobs for classification heads at once. Those of one adapter share their forward passes.
    fn answer_with_heads(&self, mut jobs: Vec<Job>) {
        while let Some(adapter_index) = jobs.first().map(|job| job.adapter_index) {
            let group: Vec<Job> = jobs.extract_if(.., |job| job.adapter_index == adapter_index).collect();
            let adapters = &self.batches[self.placements[adapter_index].batch].adapters;
            let head = adapters.classification_head.as_deref().expect("only an adapter with a head gets such jobs");
            let inputs: Vec<&HeadInput> = group.iter().filter_map(|job| job.head_input.as_ref()).collect();
            let logits = head_logits(&self.model.decoder, adapters, head, &inputs, &());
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
