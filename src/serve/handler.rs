//! The way of a request: it takes its places in the queue, finds its adapter, and becomes jobs for the engine.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::catalog::{AUTO, BASE_INDEX, Catalog};
use super::error::ApiError;
use super::job::{Job, ReplyDecoder, ReplyHandle};
use super::metrics::{Metrics, ReplyMetrics};
use super::prefix_cache::Requester;
use super::prepare::{PreparedRequest, prepare_completion, prepare_dispatch};
use super::replies::ReplyReceiver;
use super::request::CompletionRequest;
use super::response::ResponseStream;
use crate::api::GenerateOptions;

/// The state that all requests share.
pub struct RequestHandler {
    pub catalog: Catalog,
    pub metrics: Arc<Metrics>,
    jobs: mpsc::Sender<Job>,
    /// It has one permit for each reply that may be waiting or under way.
    queue: Arc<Semaphore>,
}

/// A request's places in the queue.
struct Ticket {
    permits: Arc<OwnedSemaphorePermit>,
    issued_at: Instant,
}

impl RequestHandler {
    pub fn new(catalog: Catalog, jobs: mpsc::Sender<Job>) -> Self {
        let queue = Arc::new(Semaphore::new(catalog.options.max_queue));
        Self { catalog, metrics: Arc::new(Metrics::new()), jobs, queue }
    }

    /// Returns the number of replies that are waiting or under way.
    pub fn num_queued_replies(&self) -> usize {
        self.catalog.options.max_queue - self.queue.available_permits()
    }

    /// Hands the replies of `request` to the engine, and returns the response that they will arrive in.
    pub async fn handle(
        self: &Arc<Self>,
        request: CompletionRequest,
        requester: Requester,
    ) -> Result<ResponseStream, ApiError> {
        let ticket = Ticket { permits: Arc::new(self.reserve(request.num_replies())?), issued_at: Instant::now() };
        let (adapter_index, model_name) = if request.model == AUTO {
            let index = self.dispatch(&request, &requester, &ticket).await?;
            (index, self.catalog.name_at(index).to_owned())
        } else {
            let index = self.catalog.index_of(&request.model);
            (index.ok_or_else(|| self.catalog.unknown_model_error(&request.model))?, request.model.clone())
        };

        // A long prompt takes long to tokenise, and the thread that speaks HTTP must not wait for that.
        let request_id = requester.request_id;
        let request = Arc::new(request);
        let preparing = tokio::task::spawn_blocking({
            let handler = Arc::clone(self);
            let request = Arc::clone(&request);
            move || prepare_completion(&handler.catalog, &request, &requester, adapter_index)
        });
        let prepared = preparing.await.map_err(|_| ApiError::server_stopping())??;
        let replies = self.submit(prepared, &request.options, &ticket);
        Ok(ResponseStream::new(&request, request_id, model_name, replies))
    }

    fn reserve(&self, num_replies: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        Arc::clone(&self.queue).try_acquire_many_owned(num_replies as u32).map_err(|_| {
            let max_queue = self.catalog.options.max_queue;
            let message = format!("the queue of {max_queue} replies has no room for this request; try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Runs the first pass of `auto`, and returns the adapter index that it picks.
    async fn dispatch(
        &self,
        request: &CompletionRequest,
        requester: &Requester,
        ticket: &Ticket,
    ) -> Result<usize, ApiError> {
        let prepared = prepare_dispatch(&self.catalog, request, requester)?;
        let replies = self.submit(prepared, &request.options, ticket).finished_replies().await?;
        Ok(self.catalog.index_of(&replies[0].content).unwrap_or(BASE_INDEX))
    }

    /// Sends the engine one job for each reply. The replies to a prompt have consecutive indices.
    fn submit(&self, prepared: PreparedRequest, options: &GenerateOptions, ticket: &Ticket) -> ReplyReceiver {
        let PreparedRequest { adapter_index, decode_config, parser, prompts, replies_per_prompt, is_streaming } =
            prepared;
        let decoder = Arc::new(ReplyDecoder {
            config: decode_config,
            tokenizer: Arc::clone(&self.catalog.prompting[adapter_index].tokenizer),
            eos_token_ids: self.catalog.model.pretrained.decoder.config.eos_token_ids.clone(),
            parser,
        });
        let model_name = self.catalog.adapter_label(adapter_index);
        let (event_sender, event_receiver) = unbounded_channel();
        let num_replies = prompts.len() * replies_per_prompt;
        for index in 0..num_replies {
            let prompt = &prompts[index / replies_per_prompt];
            let handle = ReplyHandle {
                index,
                decoder: Arc::clone(&decoder),
                events: event_sender.clone(),
                is_streaming,
                owner: prompt.owner.clone(),
                num_public_tokens: prompt.num_public_tokens,
                queue_permits: Arc::clone(&ticket.permits),
                metrics: ReplyMetrics::new(&self.metrics, model_name, ticket.issued_at),
                num_reported_tokens: 0,
            };
            let job = Job {
                adapter_index,
                prompt: prompt.encoded.tokens.clone(),
                max_new_tokens: prompt.encoded.max_new_tokens,
                head_input: prompt.encoded.head_input.clone(),
                rng: options.rng(index),
                handle,
            };
            // If the engine has stopped, the receiver finds its channel closed and says so.
            let _ = self.jobs.send(job);
        }
        let prompt_tokens = prompts.iter().map(|prompt| prompt.encoded.tokens.len()).sum();
        self.metrics.count_prompt_tokens(model_name, prompt_tokens);
        ReplyReceiver::new(event_receiver, decoder, num_replies, prompt_tokens)
    }
}
