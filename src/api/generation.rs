//! Generating replies with one adapter, or with the base model.

use std::collections::BTreeMap;

use super::encoder::PromptEncoder;
use super::model::Model;
use super::options::GenerateOptions;
use super::prompt::{Prompt, PromptInput, PromptStyle};
use crate::adapter::{Adapter, PromptFormat};
use crate::backend::on_thread_pool;
use crate::generate::{HeadInput, Reply, Request, generate, head_completion, head_logits, warn_of_cut_inputs};
use crate::pretrained::VALUE_HEADS_UNUSED;
use crate::train::backends::Backend;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// A formatted prompt with its index among all that the caller gave. The index keys its random numbers, so a reply does
/// not depend on how the prompts are divided into batches.
pub(super) struct IndexedInput {
    pub index: usize,
    pub input: PromptInput,
}

impl<B: Backend> Model<B> {
    /// Returns one reply for each prompt, in order. On the CPU a reply does not depend on the other prompts.
    ///
    /// An adapter is used as it was trained, with its chat template, system turn, prompt and labels.
    /// [`GenerateOptions`] can turn off all but the template.
    pub fn generate(
        &self,
        prompts: &[Prompt],
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Reply>> {
        let all: Vec<usize> = (0..prompts.len()).collect();
        Ok(self.generate_subset(prompts, &all, adapter, options, monitor)?.into_values().collect())
    }

    /// Answers the prompts at `indices`, and returns the replies by index.
    pub(super) fn generate_subset(
        &self,
        prompts: &[Prompt],
        indices: &[usize],
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<BTreeMap<usize, Reply>> {
        options.check()?;
        let mut format = PromptFormat::default();
        let mut style = PromptStyle::Chat;
        if options.as_trained {
            format = self.trained_format(adapter).cloned().unwrap_or_default();
            style = PromptStyle::from_training(&format, self.saved_decoding(adapter));
        }

        // A raw prompt brings its own form, so it takes nothing from an adapter that was trained on conversations.
        let is_chat_adapter = style == PromptStyle::Chat && format.if_recorded().is_some();
        let mut as_trained = Vec::new();
        let mut as_given = Vec::new();
        for &index in indices {
            let Prompt { input, is_formatted } = &prompts[index];
            if is_chat_adapter && input.style() == PromptStyle::Raw {
                as_given.push(IndexedInput { index, input: input.clone() });
            } else if *is_formatted {
                as_trained.push(IndexedInput { index, input: input.clone() });
            } else {
                as_trained.push(IndexedInput { index, input: input.formatted(&format, style) });
            }
        }

        let location_of = |index| format!("prompt {}", index + 1);
        let mut replies = BTreeMap::new();
        if !as_trained.is_empty() {
            replies.extend(self.generate_batch(
                &as_trained,
                &location_of,
                adapter,
                &options.resolve(&format),
                monitor,
            )?);
        }
        if !as_given.is_empty() {
            replies.extend(self.generate_batch(&as_given, &location_of, adapter, options, monitor)?);
        }
        Ok(replies)
    }

    /// Answers formatted prompts with exactly these options, and returns the replies by index. `location_of` names the
    /// prompt at an index for error messages.
    pub(super) fn generate_batch(
        &self,
        prompts: &[IndexedInput],
        location_of: &dyn Fn(usize) -> String,
        adapter: Option<&Adapter>,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<BTreeMap<usize, Reply>> {
        let tokenizer = self.pretrained.tokenizer.for_adapter(adapter);
        let encoder = PromptEncoder::new(self, adapter, &tokenizer, options);
        let all_raw = prompts.iter().all(|prompt| prompt.input.style() == PromptStyle::Raw);
        let style = if all_raw { PromptStyle::Raw } else { PromptStyle::Chat };
        let decode_config = encoder.decode_config(style)?;
        encoder.warn_of_template(style, monitor);
        if self.saved_decoding(adapter).is_none() && self.saved_decoding(None).is_some() {
            monitor.warning(VALUE_HEADS_UNUSED);
        }

        let mut encoded = Vec::new();
        for prompt in prompts {
            encoded.push(encoder.encode(&prompt.input, &decode_config, &location_of(prompt.index))?);
        }
        if let Some(head) = encoder.head {
            let inputs: Vec<&HeadInput> = encoded.iter().filter_map(|encoded| encoded.head_input.as_ref()).collect();
            warn_of_cut_inputs(inputs.iter().filter(|input| input.is_cut).count(), &head.config, monitor);
            self.check_memory(self.memory_for(adapter.as_slice()).with_scoring(head.config.max_tokens))?;
            let decoder = &self.pretrained.decoder;
            let logits = on_thread_pool(|| {
                head_logits(decoder, &self.pretrained.activate(adapter, monitor)?, head, &inputs, monitor)
            })?;
            let mut replies = BTreeMap::new();
            for (IndexedInput { index, .. }, logits) in prompts.iter().zip(logits) {
                let completion =
                    head_completion(&head.config, &logits, &decode_config, &tokenizer, &mut options.rng(*index))?;
                replies
                    .insert(*index, decode_config.decode_reply(&tokenizer, &decoder.config.eos_token_ids, completion));
            }
            return Ok(replies);
        }

        let mut requests = Vec::new();
        for (prompt, encoded) in prompts.iter().zip(&encoded) {
            requests.push(Request {
                prompt: &encoded.tokens,
                max_new_tokens: encoded.max_new_tokens,
                rng: options.rng(prompt.index),
                adapter_id: 0,
            });
        }

        // Value heads can be as large as the model, so they are loaded only if they steer.
        let value_heads = if decode_config.beta == 0.0 { None } else { self.pretrained.value_heads_for(adapter) };
        let longest = requests.iter().map(|request| request.prompt.len() + request.max_new_tokens).max().unwrap_or(0);
        let estimate = self
            .memory_for(adapter.as_slice())
            .with_value_heads(value_heads, adapter.is_some())
            .attributed_to("option max-new-tokens".into(), "lower it, or give fewer or shorter prompts")
            .with_generation(prompts.len() as f64, longest);
        self.check_memory(estimate)?;

        let replies = on_thread_pool(|| {
            let active_adapters = match value_heads {
                Some(_) => self.pretrained.activate_with_value_heads(adapter, monitor)?,
                None => self.pretrained.activate(adapter, monitor)?,
            };
            generate(&self.pretrained.decoder, &tokenizer, &active_adapters, &decode_config, &requests, monitor)
        })?;
        Ok(prompts.iter().map(|prompt| prompt.index).zip(replies).collect())
    }
}
