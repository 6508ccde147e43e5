//! Takes an order: finds its adapter, encodes its prompts, and hands them to the engine.

use std::sync::{Arc, mpsc};

use axum::http::StatusCode;
use serde_json::json;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Settings;
use super::answer::Answer;
use super::engine::{Client, Job};
use super::prefix_cache::{Owner, Sender};
use super::refusal::Refusal;
use super::request::{CompletionRequest, Endpoint};
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::api::{Asked, GenerateOptions, Model, is_raw};
use crate::data::Tokenizer;
use crate::generate::DecodeConfig;
use crate::model::common_prefix_len;
use crate::task::dispatch::{AdapterRouter, RoutingPrompt};
use crate::util::error::{Result as Outcome, did_you_mean, excerpt};

/// The names that always mean the untouched model, and dispatch.
pub const BASE: &str = "base";
pub const AUTO: &str = "auto";

pub struct Counter {
    pub model: Model,
    pub experts: AdapterRouter,
    /// Or why there is no dispatch.
    pub question: Outcome<RoutingPrompt>,
    pub settings: Settings,
    /// For each of the [`adapters`].
    pub tokenizers: Vec<Arc<Tokenizer>>,
    pub jobs: mpsc::Sender<Job>,
    /// One for each reply that may be waiting or under way.
    pub places: Arc<Semaphore>,
}

/// Prompts that are ready for the engine.
struct Encoded {
    adapter: usize,
    rules: Arc<DecodeConfig>,
    prompts: Vec<EncodedPrompt>,
}

struct EncodedPrompt {
    tokens: Vec<u32>,
    max_new_tokens: usize,
    /// As [`Client::public_tokens`].
    public_tokens: usize,
    owner: Owner,
}

/// What `encode` writes before any input: the start that the prompts of two different inputs have in common.
fn public_prefix(encode: impl Fn(&str) -> Outcome<Vec<u32>>) -> Vec<u32> {
    let [mut first, second] = ["a", "0"].map(|input| encode(input).unwrap_or_default());
    first.truncate(common_prefix_len(&first, &second));
    first
}

/// The base model, the experts, and what picks among them.
pub fn adapters(experts: &AdapterRouter) -> Vec<Option<&Adapter>> {
    let own = experts.targets.iter().map(|expert| Some(&expert.adapter));
    [None].into_iter().chain(own).chain(experts.classifier().map(Some)).collect()
}

impl Counter {
    /// In the order of [`adapters`], and then the further ones.
    pub fn names(&self) -> Vec<&str> {
        let experts = self.experts.targets.iter().map(|expert| &expert.name[..]);
        [&self.settings.source[..]]
            .into_iter()
            .chain(experts)
            .chain([BASE])
            .chain(self.question.is_ok().then_some(AUTO))
            .collect()
    }

    pub fn unknown(&self, name: &str) -> Refusal {
        let message = format!("there is no model {}; {}", excerpt(name), did_you_mean(&excerpt(name), &self.names()));
        Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
    }

    fn expert(&self, name: &str) -> Option<usize> {
        self.experts.targets.iter().position(|expert| expert.name == name).map(|index| index + 1)
    }

    pub async fn take(
        self: &Arc<Self>,
        order: CompletionRequest,
        route: Endpoint,
        sender: Sender,
    ) -> Result<Answer, Refusal> {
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
            AUTO => self.dispatch(&order, &sender, &places).await?,
            name if name == BASE || name == self.settings.source => 0,
            name => self.expert(name).ok_or_else(|| self.unknown(name))?,
        };
        let (this, own, id) = (Arc::clone(self), Arc::clone(&order), sender.request);
        let encoded = tokio::task::spawn_blocking(move || this.encode(&own, &sender, adapter))
            .await
            .map_err(|_| Refusal::stopping())??;
        let mut answer = self.submit(encoded, order.n, &order.options, order.is_streaming, &places);
        let name = if order.model == AUTO { self.names()[adapter] } else { &order.model };
        let id = format!("{}-{id:016x}", if route == Endpoint::Chat { "chatcmpl" } else { "cmpl" });
        (answer.route, answer.heading) =
            (route, json!({ "id": id, "created": jiff::Timestamp::now().as_second(), "model": name }));
        Ok(answer)
    }

    async fn dispatch(
        &self,
        order: &CompletionRequest,
        sender: &Sender,
        places: &Arc<OwnedSemaphorePermit>,
    ) -> Result<usize, Refusal> {
        let question = self.question.as_ref().map_err(|error| Refusal::from(error.clone()).about("model"))?;
        let [input] = &order.prompts[..] else {
            return Err(Refusal::of_field("prompt", "must be one text for `auto`"));
        };
        let adapter = if self.experts.classifier().is_some() { self.experts.targets.len() + 1 } else { 0 };
        let encode = |input: &str| question.encode(&self.model.0, input);
        let tokens = encode(input.request())?;
        let public_tokens = common_prefix_len(&tokens, &public_prefix(encode));
        let owner = Owner::new(sender.clone(), &Asked::Raw(input.request().into()));
        let prompts = vec![EncodedPrompt { tokens, max_new_tokens: question.max_new_tokens, public_tokens, owner }];
        let encoded = Encoded { adapter, rules: Arc::clone(&question.decode_config), prompts };
        let chosen = self.submit(encoded, 1, &order.options, false, places).reply().await?;
        Ok(chosen.and_then(|(_, reply)| self.expert(&reply.text)).unwrap_or(0))
    }

    fn encode(&self, order: &CompletionRequest, sender: &Sender, index: usize) -> Result<Encoded, Refusal> {
        let (adapter, tokenizer) = (adapters(&self.experts)[index], &self.tokenizers[index]);
        let trained = self.model.usage(adapter).filter(|_| self.settings.as_trained);
        let saved = self.model.decoding(adapter).filter(|_| self.settings.as_trained);
        let usage = trained.cloned().unwrap_or_default();
        let options = self.options(order, trained, saved);
        // A text is the input of an adapter that was trained on turns. Without such training it is continued as it is.
        let stays_raw = trained.is_none() || is_raw(&usage, saved);
        let framed = Vec::from_iter(order.prompts.iter().map(|prompt| prompt.framed(&usage, stays_raw)));
        let is_raw = matches!(framed[0], Asked::Raw(_));
        let rules = DecodeConfig {
            stop_token_ids: order.stop_token_ids.clone(),
            skip_special_tokens: order.skip_special_tokens,
            ..self.model.rules(tokenizer, adapter, &options, is_raw)?
        };
        Self::check_fields(&framed[0], &rules, tokenizer)?;
        let encode = |prompt: &Asked| self.model.encode(tokenizer, prompt, adapter, &options, &rules, "the request");
        let public = public_prefix(|input| Ok(encode(&Asked::Raw(input.into()).framed(&usage, is_raw))?.0));

        let mut prompts = Vec::new();
        for (given, framed) in order.prompts.iter().zip(&framed) {
            let (tokens, max_new_tokens) = encode(framed)?;
            let (public_tokens, owner) = (common_prefix_len(&tokens, &public), Owner::new(sender.clone(), given));
            prompts.push(EncodedPrompt { tokens, max_new_tokens, public_tokens, owner });
        }
        Ok(Encoded { adapter: index, prompts, rules: Arc::new(rules) })
    }

    /// Refuses the fields that this adapter cannot honour.
    fn check_fields(prompt: &Asked, rules: &DecodeConfig, tokenizer: &Tokenizer) -> Result<(), Refusal> {
        const HAS_LABELS: &str = "cannot be used with an adapter that answers with one of its labels";
        if prompt.conversation().is_some_and(|talk| talk.tools.is_some()) && !tokenizer.template.renders_tools() {
            return Err(Refusal::of_field("tools", "have no place in this model's chat template; leave them out"));
        }
        let Some(choices) = &rules.choices else { return Ok(()) };
        let label_tokens = || choices.replies().into_iter().flat_map(|reply| &reply[..reply.len() - 1]);
        if matches!(prompt, Asked::Continued(_)) {
            return Err(Refusal::of_field("continue_final_message", HAS_LABELS));
        }
        if label_tokens().any(|token| rules.stop_token_ids.contains(token)) {
            return Err(Refusal::of_field("stop_token_ids", HAS_LABELS));
        }
        if rules.skip_special_tokens && label_tokens().any(|&token| tokenizer.is_special(token)) {
            return Err(Refusal::of_field("skip_special_tokens", HAS_LABELS));
        }
        Ok(())
    }

    /// The request's options, and for what it leaves out those that an adapter was `trained` with or `saved` with value heads.
    fn options(
        &self,
        order: &CompletionRequest,
        trained: Option<&PromptFormat>,
        saved: Option<&IlqlDecoding>,
    ) -> GenerateOptions {
        let mut options = order.options.clone();
        let usual = GenerateOptions::of(trained.unwrap_or(&PromptFormat::default()), saved);
        if !order.has_temperature && (trained.is_some() || saved.is_some()) {
            options.temperature = usual.temperature;
        }
        if !order.has_length && trained.is_some_and(|usage| usage.max_new_tokens.is_some() || !usage.labels.is_empty())
        {
            options.max_new_tokens = usual.max_new_tokens.min(self.settings.max_tokens);
        }
        options.cuts_choices = order.has_length || !options.stop.is_empty();
        options.min_new_tokens = usual.min_new_tokens.min(options.max_new_tokens);
        options.stop.extend(usual.stop);
        GenerateOptions { prefill: usual.prefill, choices: usual.choices, ..options }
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
        let end_tokens: Arc<[u32]> = self.model.0.decoder.config.eos_token_ids.clone().into();
        for index in 0..count {
            let EncodedPrompt { tokens, max_new_tokens, public_tokens, owner } = &prompts[index / n];
            let client = Client {
                index,
                rules: Arc::clone(&rules),
                tokenizer: Arc::clone(tokenizer),
                events: sender.clone(),
                is_streaming,
                end_tokens: Arc::clone(&end_tokens),
                owner: owner.clone(),
                public_tokens: *public_tokens,
                _places: Arc::clone(places),
            };
            let (prompt, max_new_tokens) = (tokens.clone(), *max_new_tokens);
            // If the engine has stopped, the answer finds its events at an end.
            let _ = self.jobs.send(Job { adapter, prompt, max_new_tokens, stream: options.stream(index), client });
        }
        Answer {
            route: Endpoint::Text,
            heading: json!({}),
            events,
            rules,
            tokenizer: Arc::clone(tokenizer),
            end_tokens,
            sent: vec![None; count],
            unfinished: count,
            tokens: [prompts.iter().map(|prompt| prompt.tokens.len()).sum(), 0],
        }
    }
}
