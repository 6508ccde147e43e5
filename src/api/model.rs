//! A loaded model, for generating and scoring.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::backends::{Backend, Preferred};
use super::options::no_heads;
use super::{Asked, GenerateOptions, Prompt, is_raw};
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, BaseModel, CustomAdapter, LinearAdapter, MixOptions, PromptFormat, TargetModule};
use crate::backend::{on_thread_pool, open_device};
use crate::config::Precision;
use crate::data::{Message, Tokenizer};
use crate::generate::{
    ChoiceTrie, DecodeConfig, Reply, Request, SCORE_BATCH_TOKENS, SamplingParams, generate, log_probs, read_transitions,
};
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Pretrained, VALUE_HEADS_UNUSED};
use crate::task::check_prompt_length;
use crate::task::dispatch::{AdapterRouter, RoutedInputs};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// A frozen pretrained model. It exists once in memory, and any number of adapters can be used with it.
pub struct Model<B: Backend = Preferred>(pub(crate) Pretrained<B::Burn>);

impl<B: Backend> fmt::Debug for Model<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("source", &self.0.identity.source).finish_non_exhaustive()
    }
}

/// A text's tokens and how likely the model finds them.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scored {
    /// As the tokenizer gives them by default.
    pub token_ids: Vec<u32>,
    /// The natural logarithm of the probability of each token after the first.
    pub logprobs: Vec<f32>,
}

impl Model {
    /// Loads a folder, a checkpoint of trlX or NeMo, or a Hugging Face name with an optional `@revision`, which is downloaded if it is not cached.
    pub fn load(source: &str, precision: Precision, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_on(source, precision, monitor)
    }
}

impl<B: Backend> Model<B> {
    /// [`Model::load`] on a chosen backend.
    pub fn load_on(source: &str, precision: Precision, monitor: &dyn Monitor) -> Result<Self> {
        let device = open_device::<B::Burn>()?;
        on_thread_pool(|| {
            let mut files = ModelFiles::open(source, None, monitor)?;
            let (weights, storage) = files.open_weights(precision, monitor)?;
            MemoryEstimate::new::<B::Burn>(&files.config, storage).with_model_weights(&files.ranks).check(source)?;
            files.load(weights, storage, device, monitor).map(Self)
        })
    }

    /// Lets the model run stored adapters of a custom type. The type is recognised by its [`LinearAdapter::name`].
    pub fn with_adapter_type(mut self, implementation: impl LinearAdapter) -> Self {
        self.0.custom_adapters.insert(0, CustomAdapter::new(implementation));
        self
    }

    /// One reply for each prompt, in order. On the CPU a reply does not depend on the other prompts.
    ///
    /// An adapter is used as it was trained, with its chat template, system turn, prompt and labels. [`GenerateOptions`]
    /// can turn off all but the template.
    pub fn generate(
        &self,
        prompts: &[Prompt],
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Reply>> {
        let place = |index| format!("prompt {}", index + 1);
        let untrained = PromptFormat::default();
        let usage = self.usage(adapter).filter(|_| options.as_trained).unwrap_or(&untrained);
        let stays_raw = options.as_trained && is_raw(usage, self.decoding(adapter));
        // A raw prompt brings its own form, so it takes nothing from an adapter that was trained on turns.
        let (mut trained, mut untouched) = (Vec::new(), Vec::new());
        for (index, Prompt { asked, is_final }) in prompts.iter().enumerate() {
            match asked {
                Asked::Raw(_) if !stays_raw && usage.if_recorded().is_some() => untouched.push((index, asked.clone())),
                _ if *is_final => trained.push((index, asked.clone())),
                _ => trained.push((index, asked.framed(usage, stays_raw))),
            }
        }
        options.check()?;
        let mut replies = BTreeMap::new();
        for (group, options) in [(trained, options.clone().filled_in(usage)), (untouched, options.clone())] {
            if !group.is_empty() {
                let indices = group.iter().map(|(index, _)| *index);
                replies.extend(indices.zip(self.generate_at(&group, &place, adapter, &options, monitor)?));
            }
        }
        Ok(replies.into_values().collect())
    }

    /// Scores each text, in order.
    pub fn score(&self, texts: &[&str], adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<Vec<Scored>> {
        self.score_at(texts, &|index| format!("text {}", index + 1), adapter, monitor)
    }

    pub(crate) fn identity(&self) -> &BaseModel {
        &self.0.identity
    }

    /// How `adapter` was prompted in training, or else the adapter that an export merged into the model, if that is known.
    pub(crate) fn usage<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a PromptFormat> {
        adapter.and_then(|adapter| adapter.manifest.usage.if_recorded()).or(self.0.usage.if_recorded())
    }

    /// That of the value heads which steer with `adapter`.
    pub(crate) fn decoding<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a IlqlDecoding> {
        self.0.value_heads_for(adapter).map(|critic| &critic.spec.decoding)
    }

    pub(crate) fn sites(&self) -> Vec<TargetModule> {
        self.0.decoder.config.target_modules().collect()
    }

    pub(crate) fn mix(
        &self,
        experts: &[(String, Adapter)],
        blend: MixOptions,
        weights: &[f32],
        monitor: &dyn Monitor,
    ) -> Result<Adapter> {
        self.check_memory(&Vec::from_iter(experts.iter().map(|(_, expert)| expert)), |estimate| estimate)?;
        Ok(self.0.mix(experts, blend, monitor)?.to_stored(self.identity(), weights))
    }

    /// The first pass of dispatch.
    pub(crate) fn sort<'a>(
        &self,
        experts: &'a AdapterRouter,
        inputs: &[&str],
        monitor: &dyn Monitor,
    ) -> Result<Vec<RoutedInputs<'a>>> {
        self.check_memory(&experts.adapters(), |estimate| estimate)?;
        on_thread_pool(|| experts.route(&self.0, inputs, monitor))
    }

    /// Each prompt comes with its number, which keys its draws and which `place` describes for messages.
    pub(crate) fn generate_at(
        &self,
        prompts: &[(usize, Asked)],
        place: &dyn Fn(usize) -> String,
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Reply>> {
        let (decoder, tokenizer) = (&self.0.decoder, &self.0.tokenizer.for_adapter(adapter));
        let raw = prompts.iter().all(|(_, prompt)| matches!(prompt, Asked::Raw(_)));
        let rules = self.rules(tokenizer, adapter, options, raw)?;
        if !raw {
            tokenizer.warn_if_plain(monitor);
        }
        if self.decoding(adapter).is_none() && self.decoding(None).is_some() {
            monitor.warning(VALUE_HEADS_UNUSED);
        }
        let encoded = prompts
            .iter()
            .map(|(index, prompt)| self.encode(tokenizer, prompt, adapter, options, &rules, &place(*index)));
        let encoded = encoded.collect::<Result<Vec<_>>>()?;
        let requests = Vec::from_iter(prompts.iter().zip(&encoded).map(|(&(index, _), (prompt, max_new_tokens))| {
            Request { prompt, max_new_tokens: *max_new_tokens, rng: options.stream(index), adapter_id: 0 }
        }));
        let longest = requests.iter().map(|request| request.prompt.len() + request.max_new_tokens).max().unwrap_or(0);
        let critic = self.0.value_heads_for(adapter).filter(|_| rules.beta != 0.0);
        self.check_memory(adapter.as_slice(), |estimate| {
            let estimate = estimate.with_value_heads(critic, adapter.is_some());
            let estimate =
                estimate.attributed_to("option max-new-tokens".into(), "lower it, or give fewer or shorter prompts");
            estimate.with_generation(prompts.len() as f64, longest)
        })?;
        on_thread_pool(|| {
            let overlay = if critic.is_some() {
                self.0.activate_with_value_heads(adapter, monitor)
            } else {
                self.0.activate(adapter, monitor)
            };
            generate(decoder, tokenizer, &overlay?, &rules, &requests, monitor)
        })
    }

    /// For prompts that are all `raw`, or none.
    pub(crate) fn rules(
        &self,
        tokenizer: &Tokenizer,
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        raw: bool,
    ) -> Result<DecodeConfig> {
        options.check()?;
        if options.min_new_tokens > 0 && options.cuts_choices && !options.choices.is_empty() {
            let remedy = "leave it out, or turn off as-trained";
            return Err(Error::input("option min-new-tokens", "the adapter answers with one of its labels", remedy));
        }
        let (architecture, saved) = (&self.0.decoder.config, self.decoding(adapter));
        if saved.is_none() && options.beta.is_some_and(|beta| beta != 0.0) {
            return Err(no_heads());
        }
        let mask = options.mask.as_ref().map(|path| read_transitions(path, tokenizer, architecture.vocab_size));
        let top_k = options.top_k.or(saved.and_then(|saved| saved.top_k)).filter(|&count| count > 0);
        Ok(DecodeConfig {
            beta: options.beta.or(saved.map(|saved| saved.beta)).unwrap_or(0.0),
            transitions: mask.transpose()?.or(saved.map(|saved| saved.transitions.clone())).unwrap_or_default(),
            sampling: SamplingParams { temperature: options.temperature, top_k, top_p: options.top_p },
            min_new_tokens: options.min_new_tokens,
            stop: options.stop.clone(),
            choices: options.usage().choices(raw, tokenizer, &architecture.eos_token_ids, "option choices")?,
            max_choice_tokens: options.cuts_choices.then_some(options.max_new_tokens),
            ..DecodeConfig::default()
        })
    }

    /// A prompt's tokens, and the most that its reply may have.
    pub(crate) fn encode(
        &self,
        tokenizer: &Tokenizer,
        prompt: &Asked,
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        rules: &DecodeConfig,
        place: &str,
    ) -> Result<(Vec<u32>, usize)> {
        let (usage, context) = (options.usage(), self.0.decoder.config.max_position_embeddings);
        let has_tools = prompt.conversation().is_some_and(|conversation| conversation.tools.is_some());
        if has_tools && !tokenizer.template.renders_tools() {
            let remedy = "leave them out, describe them in the system turn, or use a model whose template shows tools";
            return Err(Error::input(place, "the chat template has no place for `tools`", remedy));
        }
        let tokens = match prompt {
            Asked::Continued(conversation) => {
                let mut conversation = conversation.clone();
                if let Some(last) = conversation.messages.last_mut().filter(|last| last.role == "assistant") {
                    last.content.insert_str(0, usage.effective_prefill());
                }
                tokenizer.encode_continued_chat(&conversation, &place)?
            }
            Asked::Chat(conversation) => tokenizer.encode_chat(conversation, usage.effective_prefill(), &place)?,
            Asked::Raw(text) => {
                let text = format!("{text}{}", usage.effective_prefill());
                match self.decoding(adapter) {
                    Some(_) => tokenizer.encode_raw(&[Message::new("user", text)], false, &place)?.tokens,
                    None => tokenizer.encode(&text, &place)?,
                }
            }
        };
        let longest_choice = rules.choices.as_ref().map(ChoiceTrie::max_reply_len);
        let room = longest_choice.unwrap_or(options.min_new_tokens.max(1));
        check_prompt_length(&tokens, room, context, &place, "shorten it, or use a model with a longer context")?;
        let most = longest_choice.unwrap_or(options.max_new_tokens).min(context - tokens.len());
        Ok((tokens, most))
    }

    pub(crate) fn score_at(
        &self,
        texts: &[&str],
        place: &dyn Fn(usize) -> String,
        adapter: Option<&Adapter>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Scored>> {
        let Pretrained { decoder, tokenizer, .. } = &self.0;
        let context = decoder.config.max_position_embeddings;
        let mut sequences = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let tokens = tokenizer.encode(text, &place(index))?;
            if tokens.len() > context {
                let problem = format!(
                    "the text is too long: it has {} tokens, but the model's context is {context}",
                    tokens.len()
                );
                return Err(Error::input(place(index), problem, "split it into shorter texts"));
            }
            sequences.push(tokens);
        }
        let rows = sequences.iter().map(Vec::len).fold(SCORE_BATCH_TOKENS, usize::max);
        let longest = (0..sequences.len()).max_by_key(|&index| sequences[index].len());
        self.check_memory(adapter.as_slice(), |estimate| {
            estimate
                .attributed_to(longest.map(place).unwrap_or_default(), "split it into shorter texts")
                .with_scoring(rows)
        })?;
        let scores = on_thread_pool(|| log_probs(decoder, &self.0.activate(adapter, monitor)?, &sequences, monitor))?;
        Ok(sequences.into_iter().zip(scores).map(|(token_ids, logprobs)| Scored { token_ids, logprobs }).collect())
    }

    /// Refuses adapters and `work` that do not fit beside the weights.
    pub(crate) fn check_memory(
        &self,
        adapters: &[&Adapter],
        work: impl FnOnce(MemoryEstimate) -> MemoryEstimate,
    ) -> Result<()> {
        let Pretrained { decoder, identity, svd_cache: factors, .. } = &self.0;
        let sites = factors.uncached(&Adapter::svf_targets(adapters, decoder.config.target_modules()));
        work(MemoryEstimate::new::<B::Burn>(&decoder.config, decoder.weight_dtype).with_svd(&sites))
            .check(&identity.source)
            .map(drop)
    }
}
