//! Takes an order: finds its adapter, encodes its prompts, and hands them to the engine.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use axum::http::StatusCode;
use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Settings;
use super::answer::Answer;
use super::engine::{Client, Job};
use super::order::{Order, Route};
use super::refusal::Refusal;
use crate::adapter::Adapter;
use crate::api::{Asked, GenerateOptions, Model};
use crate::data::Tokenizer;
use crate::error::{Result as Outcome, excerpt, suggest};
use crate::generate::Rules;
use crate::task::dispatch::{Experts, Question};

/// The names that always mean the untouched model, and dispatch.
pub const BASE: &str = "base";
pub const AUTO: &str = "auto";

pub struct Counter {
    pub model: Model,
    pub experts: Experts,
    /// Or why there is no dispatch.
    pub question: Outcome<Question>,
    pub settings: Settings,
    /// For each of the [`adapters`].
    pub tokenizers: Vec<Arc<Tokenizer>>,
    pub jobs: Sender<Job>,
    /// One for each reply that may be waiting or under way.
    pub places: Arc<Semaphore>,
}

/// Prompts that are ready for the engine.
struct Encoded {
    adapter: usize,
    rules: Arc<Rules>,
    /// Each with the most tokens in a reply.
    prompts: Vec<(Vec<u32>, usize)>,
}

/// The base model, the experts, and what picks among them.
pub fn adapters(experts: &Experts) -> Vec<Option<&Adapter>> {
    let own = experts.all.iter().map(|expert| Some(&expert.adapter));
    [None].into_iter().chain(own).chain(experts.classifier.as_ref().map(Some)).collect()
}

impl Counter {
    /// In the order of [`adapters`], and then the further ones.
    pub fn names(&self) -> Vec<&str> {
        let experts = self.experts.all.iter().map(|expert| &expert.name[..]);
        [&self.settings.source[..]]
            .into_iter()
            .chain(experts)
            .chain([BASE])
            .chain(self.question.is_ok().then_some(AUTO))
            .collect()
    }

    pub fn unknown(&self, name: &str) -> Refusal {
        let message = format!("there is no model {}; {}", excerpt(name), suggest(&excerpt(name), &self.names()));
        Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
    }

    fn expert(&self, name: &str) -> Option<usize> {
        self.experts.all.iter().position(|expert| expert.name == name).map(|index| index + 1)
    }

    pub async fn take(self: &Arc<Self>, order: Order, route: Route, id: u64) -> Result<Answer, Refusal> {
        let places =
            Arc::clone(&self.places).try_acquire_many_owned((order.prompts.len() * order.n) as u32).map_err(|_| {
                let message = format!(
                    "the queue of {} replies has no room for this request; try again shortly",
                    self.settings.max_queue
                );
                Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
            })?;
        let (places, order) = (Arc::new(places), Arc::new(order));
        let adapter = match &order.model[..] {
            AUTO => self.dispatch(&order, &places).await?,
            name if name == BASE || name == self.settings.source => 0,
            name => self.expert(name).ok_or_else(|| self.unknown(name))?,
        };
        let (this, own) = (Arc::clone(self), Arc::clone(&order));
        let encoded = tokio::task::spawn_blocking(move || this.encode(&own, adapter))
            .await
            .map_err(|_| Refusal::stopping())??;
        let mut answer = self.submit(encoded, order.n, &order.options, order.is_streaming, &places);
        let name = if order.model == AUTO { self.names()[adapter] } else { &order.model };
        let id = format!("{}-{id:016x}", if route == Route::Chat { "chatcmpl" } else { "cmpl" });
        (answer.route, answer.heading) =
            (route, json!({ "id": id, "created": jiff::Timestamp::now().as_second(), "model": name }));
        Ok(answer)
    }

    async fn dispatch(&self, order: &Order, places: &Arc<OwnedSemaphorePermit>) -> Result<usize, Refusal> {
        let question = self.question.as_ref().map_err(|error| Refusal::from(error.clone()).about("model"))?;
        let [input] = &order.prompts[..] else {
            return Err(Refusal::of_field("prompt", "must be one text for `auto`"));
        };
        let adapter = if self.experts.classifier.is_some() { self.experts.all.len() + 1 } else { 0 };
        let prompts = vec![(question.prompt(&self.model.0, input.request())?, question.room)];
        let encoded = Encoded { adapter, rules: Arc::clone(&question.rules), prompts };
        let chosen = self.submit(encoded, 1, &order.options, false, places).reply().await?;
        Ok(chosen.and_then(|(_, reply)| self.expert(&reply.text)).unwrap_or(0))
    }

    fn encode(&self, order: &Order, index: usize) -> Outcome<Encoded> {
        let (adapter, tokenizer) = (adapters(&self.experts)[index], &self.tokenizers[index]);
        let (saved, trained) = (self.model.decoding(adapter), adapter.filter(|_| self.settings.as_trained));
        let usage = trained.map(|adapter| adapter.manifest.usage.clone()).unwrap_or_default();
        let (usual, mut options) = (GenerateOptions::of(&usage, saved), order.options.clone());
        (options.prefill, options.choices) = (usual.prefill, usual.choices);
        options.stop.extend(usual.stop);
        if usage.max_new_tokens.is_some() && !order.has_length {
            options.max_new_tokens = usual.max_new_tokens.min(self.settings.max_tokens);
        }
        if trained.is_some() && !order.has_temperature {
            options.temperature = usual.temperature;
        }
        let rules = self.model.rules(tokenizer, adapter, &options, matches!(order.prompts[0], Asked::Raw(_)))?;
        let prompts = order.prompts.iter().map(|prompt| {
            self.model.encode(tokenizer, &prompt.framed(&usage, true), adapter, &options, &rules, "the request")
        });
        Ok(Encoded { adapter: index, prompts: prompts.collect::<Outcome<_>>()?, rules: Arc::new(rules) })
    }

    fn submit(
        &self,
        encoded: Encoded,
        n: usize,
        options: &GenerateOptions,
        is_streaming: bool,
        places: &Arc<OwnedSemaphorePermit>,
    ) -> Answer {
        let (Encoded { adapter, rules, prompts }, (sender, events)) = (encoded, unbounded_channel());
        let (tokenizer, count) = (&self.tokenizers[adapter], prompts.len() * n);
        for index in 0..count {
            let (prompt, max_new_tokens) = prompts[index / n].clone();
            let (rules, tokenizer) = (Arc::clone(&rules), Arc::clone(tokenizer));
            let client =
                Client { index, rules, tokenizer, events: sender.clone(), is_streaming, _places: Arc::clone(places) };
            // If the engine has stopped, the answer finds its events at an end.
            let _ = self.jobs.send(Job { adapter, prompt, max_new_tokens, stream: options.stream(index), client });
        }
        Answer {
            route: Route::Text,
            heading: json!({}),
            events,
            rules,
            tokenizer: Arc::clone(tokenizer),
            end_tokens: self.model.0.decoder.architecture.end_tokens.clone(),
            sent: vec![None; count],
            unfinished: count,
            tokens: [prompts.iter().map(|(prompt, _)| prompt.len()).sum(), 0],
        }
    }
}
