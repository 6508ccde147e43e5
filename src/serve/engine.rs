//! The one loop that runs the model for all clients.
//!
//! The base model, experts and LoRAs share a batch. An adapter that replaces whole tensors or has value heads gets a batch
//! of its own, and the batches take steps in turn.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::prefix_cache::{CACHED_SEQUENCES, Owner};
use crate::adapter::{ActiveAdapters, Adapter};
use crate::backend::TransformerOps;
use crate::data::Tokenizer;
use crate::generate::{Completion, DecodeConfig, Request, RequestHandle, Scheduler, SchedulerConfig};
use crate::pretrained::Pretrained;
use crate::util::error::Result;
use crate::util::monitor::Monitor;
use crate::util::random::SeededRng;

/// How often an idle engine asks whether it should stop.
const POLL: Duration = Duration::from_millis(100);

pub struct Job {
    /// Which of the engine's adapters answers.
    pub adapter: usize,
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub stream: SeededRng,
    pub client: Client,
}

/// Whoever waits for a reply. Once they stop listening, it is dropped.
pub struct Client {
    /// Of the reply, among those of its request.
    pub index: usize,
    pub rules: Arc<DecodeConfig>,
    pub tokenizer: Arc<Tokenizer>,
    pub events: UnboundedSender<(usize, Event)>,
    pub is_streaming: bool,
    pub end_tokens: Arc<[u32]>,
    pub owner: Owner,
    /// The tokens at the start of the prompt that the server itself wrote, and that anyone may reuse.
    pub public_tokens: usize,
    /// The request's places in the queue, which are free again when its last reply has gone.
    pub _places: Arc<OwnedSemaphorePermit>,
}

pub enum Event {
    /// The reply so far.
    Grown(Vec<u32>),
    Ended(Result<Completion>),
}

impl RequestHandle for Client {
    type Owner = Owner;

    const CACHED_SEQUENCES: usize = CACHED_SEQUENCES;

    fn owner(&self, reply: Option<&Completion>) -> Owner {
        match reply {
            Some(reply) => {
                self.owner.with_reply(&self.rules.decode_reply(&self.tokenizer, &self.end_tokens, reply.clone()).text)
            }
            None => self.owner.clone(),
        }
    }

    fn max_reusable_tokens(&self, owner: &Owner) -> usize {
        if self.owner.may_reuse(owner) { usize::MAX } else { self.public_tokens }
    }

    fn decode_config(&self) -> &DecodeConfig {
        &self.rules
    }

    fn should_stop(&self, reply: &[u32]) -> bool {
        self.rules.should_stop(&self.tokenizer, reply)
    }

    fn location(&self) -> String {
        format!("choice {}", self.index)
    }
}

impl Client {
    /// Whether the client is still there.
    fn hears(&self, reply: &[u32]) -> bool {
        match self.is_streaming && !reply.is_empty() {
            true => self.events.send((self.index, Event::Grown(reply.to_vec()))).is_ok(),
            false => !self.events.is_closed(),
        }
    }
}

pub struct Engine<'a, B: TransformerOps> {
    model: &'a Pretrained<B>,
    /// Each batch's overlay, and the factor on its value heads.
    batches: Vec<(ActiveAdapters<B>, f32)>,
    /// For each adapter, its batch and its member there.
    seats: Vec<(usize, u32)>,
}

impl<'a, B: TransformerOps> Engine<'a, B> {
    pub fn new(model: &'a Pretrained<B>, adapters: &[Option<&Adapter>], monitor: &dyn Monitor) -> Result<Self> {
        let (mut light, mut batches, mut seats) = (Vec::new(), vec![(ActiveAdapters::default(), 0.0)], Vec::new());
        for &adapter in adapters {
            let overlay = model.activate_with_value_heads(adapter, monitor)?;
            if overlay.is_batchable() {
                seats.push((0, light.len() as u32));
                light.push(overlay);
            } else {
                seats.push((batches.len(), 0));
                batches.push((overlay, model.value_heads_for(adapter).map_or(0.0, |critic| critic.spec.decoding.beta)));
            }
        }
        batches[0].0 = ActiveAdapters::stack(&light);
        Ok(Self { model, batches, seats })
    }

    /// Until no more jobs can come, or `goes_on` says no. That is told whether the engine is idle.
    pub fn run(&self, jobs: Receiver<Job>, mut goes_on: impl FnMut(bool) -> bool) {
        let decoder = &self.model.decoder;
        let mut limits = SchedulerConfig::for_model(&decoder.config);
        limits.max_kv_slots /= self.batches.len();
        let mut schedulers = Vec::from_iter(
            self.batches.iter().map(|(overlay, beta)| Scheduler::new(decoder, overlay, None, *beta, limits)),
        );
        while goes_on(schedulers.iter().all(Scheduler::is_idle)) {
            let first = match schedulers.iter().all(Scheduler::is_idle).then(|| jobs.recv_timeout(POLL)) {
                Some(Err(RecvTimeoutError::Disconnected)) => return,
                first => first.and_then(|first| first.ok()),
            };
            for Job { adapter, prompt, max_new_tokens, stream, client } in first.into_iter().chain(jobs.try_iter()) {
                let (batch, member) = self.seats[adapter];
                schedulers[batch]
                    .push(Request { prompt: &prompt, max_new_tokens, rng: stream, adapter_id: member }, client);
            }
            for scheduler in &mut schedulers {
                scheduler.retain(Client::hears);
                for (Client { events, index, _places: places, .. }, completion) in scheduler.step() {
                    drop(places);
                    // One that has just left needs no answer.
                    let _ = events.send((index, Event::Ended(completion)));
                }
            }
        }
    }
}
