//! A conversation with a model: replies are streamed, and the KV cache lasts from one turn to the next.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::encoder::{EncodedPrompt, PromptEncoder};
use super::model::Model;
use super::options::GenerateOptions;
use super::prompt::{PromptInput, PromptStyle};
use crate::adapter::{Adapter, PromptFormat};
use crate::backend::on_thread_pool;
use crate::data::{Message, Tokenizer};
use crate::generate::{
    Completion, DecodeConfig, Reply, Request, RequestHandle, Scheduler, SchedulerConfig, TextStream, head_completion,
    head_logits,
};
use crate::train::backends::{Backend, Preferred};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, check_stop};

/// What error messages call the prompt.
const LOCATION: &str = "the conversation";
/// A long prompt is read in chunks of this many tokens, between which the work can be stopped.
const MAX_PREFILL_TOKENS: usize = 256;

/// Answers one turn after another, as [`Model::generate`] would, and reads only what is new in each conversation.
///
/// ```no_run
/// use temper::{GenerateOptions, Message, Model, Precision};
///
/// let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", Precision::Auto, &())?;
/// let mut chat = model.chat(None, &GenerateOptions::default(), &())?;
/// let mut turns = Vec::new();
/// for question in ["Name a planet.", "How far away is it?"] {
///     turns.push(Message::new("user", question));
///     let reply = chat.reply(&turns, |text| print!("{text}"), &())?;
///     turns.push(Message::new("assistant", reply.text));
/// }
/// # Ok::<(), temper::Error>(())
/// ```
#[doc(alias = "TextStreamer")]
pub struct Chat<'a, B: Backend = Preferred> {
    model: &'a Model<B>,
    adapter: Option<&'a Adapter>,
    prompting: ChatPrompting,
    decode_config: Arc<DecodeConfig>,
    scheduler: Scheduler<'a, B::Burn, ChatHandle>,
    /// The number of replies so far, which keys the random numbers of the next.
    num_replies: usize,
}

#[derive(Clone)]
struct ChatPrompting {
    tokenizer: Arc<Tokenizer>,
    format: PromptFormat,
    style: PromptStyle,
    options: GenerateOptions,
}

impl<B: Backend> fmt::Debug for Chat<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chat").field("model", self.model).finish_non_exhaustive()
    }
}

impl<B: Backend> Model<B> {
    /// Begins a conversation with `adapter`, or with the base model. The options are those of [`Model::generate`].
    pub fn chat<'a>(
        &'a self,
        adapter: Option<&'a Adapter>,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<Chat<'a, B>> {
        let format = self.trained_format(adapter).filter(|_| options.as_trained).cloned().unwrap_or_default();
        let prompting = ChatPrompting {
            tokenizer: Arc::new(self.pretrained.tokenizer.for_adapter(adapter)),
            style: PromptStyle::from_training(&format, self.saved_decoding(adapter).filter(|_| options.as_trained)),
            options: options.resolve(&format),
            format,
        };
        let chat = Chat::new(self, adapter, prompting, monitor)?;
        chat.encoder().warn_of_template(chat.prompting.style, monitor);
        Ok(chat)
    }
}

impl<'a, B: Backend> Chat<'a, B> {
    fn new(
        model: &'a Model<B>,
        adapter: Option<&'a Adapter>,
        prompting: ChatPrompting,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let encoder = PromptEncoder::new(model, adapter, &prompting.tokenizer, &prompting.options);
        let decode_config = Arc::new(encoder.decode_config(prompting.style)?);
        let value_heads = model.pretrained.value_heads_for(adapter);
        model.check_memory(model.memory_for(adapter.as_slice()).with_value_heads(value_heads, adapter.is_some()))?;
        let active = on_thread_pool(|| model.pretrained.activate_with_value_heads(adapter, monitor))?;
        let decoder = &model.pretrained.decoder;
        let config = SchedulerConfig::for_decoder(decoder);
        let scheduler = Scheduler::new(decoder, Cow::Owned(active), None, decode_config.beta, config);
        Ok(Self { model, adapter, prompting, decode_config, scheduler, num_replies: 0 })
    }

    /// Returns a conversation with the model alone, which is prompted as this one is.
    pub fn without_adapter(&self, monitor: &dyn Monitor) -> Result<Self> {
        let mut prompting = self.prompting.clone();
        prompting.options.uses_head = false;
        prompting.options.beta = None;
        Self::new(self.model, None, prompting, monitor)
    }

    /// Returns whether the adapter was trained on single inputs, so that it answers best without earlier turns.
    pub fn takes_single_inputs(&self) -> bool {
        self.prompting.format.prompt.is_some() || self.prompting.style == PromptStyle::Raw
    }

    /// Returns the reply to `turns`, and gives each piece of its text to `on_text` as soon as it is known.
    pub fn reply(&mut self, turns: &[Message], mut on_text: impl FnMut(&str), monitor: &dyn Monitor) -> Result<Reply> {
        if turns.is_empty() {
            return Err(Error::input(LOCATION, "it has no turns", "give at least one"));
        }
        let ChatPrompting { tokenizer, format, style, options } = &self.prompting;
        let input = PromptInput::Chat(turns.to_vec().into()).formatted(format, *style);
        let encoder = self.encoder();
        let EncodedPrompt { tokens, max_new_tokens, head_input } =
            encoder.encode(&input, &self.decode_config, LOCATION)?;
        let mut rng = options.rng(self.num_replies);
        let decoder = &self.model.pretrained.decoder;
        let tokenizer = Arc::clone(tokenizer);

        let mut streamed = String::new();
        let completion = if let Some((head, input)) = encoder.head.zip(head_input) {
            let adapters = self.scheduler.adapters();
            let logits = on_thread_pool(|| head_logits(decoder, adapters, head, &[&input], &()))?;
            head_completion(&head.config, &logits[0], &self.decode_config, &tokenizer, &mut rng)?
        } else {
            let estimate = self.model.memory_for(&[]).with_generation(1.0, tokens.len() + max_new_tokens);
            self.model.check_memory(estimate)?;
            let on_stable_text = |text: &str| {
                on_text(&text[streamed.len()..]);
                streamed.push_str(&text[streamed.len()..]);
            };
            self.generate(Request { prompt: &tokens, max_new_tokens, rng, adapter_id: 0 }, on_stable_text, monitor)?
        };
        self.num_replies += 1;
        let reply = self.decode_config.decode_reply(&tokenizer, &decoder.config.eos_token_ids, completion);
        on_text(reply.text.strip_prefix(&streamed).unwrap_or_default());
        Ok(reply)
    }

    /// Runs one request. After each step, `on_stable_text` gets the start of the reply that can no longer change.
    fn generate(
        &mut self,
        request: Request,
        mut on_stable_text: impl FnMut(&str),
        monitor: &dyn Monitor,
    ) -> Result<Completion> {
        let handle = ChatHandle {
            decode_config: Arc::clone(&self.decode_config),
            tokenizer: Arc::clone(&self.prompting.tokenizer),
        };
        // A reply that was interrupted is still there.
        self.scheduler.retain(|_, _| false);
        self.scheduler.push(request, handle);
        let mut stream = TextStream::default();
        let mut num_streamed = 0;
        loop {
            check_stop(monitor)?;
            let scheduler = &mut self.scheduler;
            if let Some((_, completion)) = on_thread_pool(|| scheduler.step(MAX_PREFILL_TOKENS)).finished.pop() {
                return completion;
            }
            scheduler.retain(|handle, reply| {
                on_stable_text(stream.push(&reply.token_ids[num_streamed..], &handle.decode_config, &handle.tokenizer));
                num_streamed = reply.token_ids.len();
                true
            });
        }
    }

    fn encoder(&self) -> PromptEncoder<'_> {
        PromptEncoder::new(self.model, self.adapter, &self.prompting.tokenizer, &self.prompting.options)
    }
}

struct ChatHandle {
    decode_config: Arc<DecodeConfig>,
    tokenizer: Arc<Tokenizer>,
}

/// One caller has all the turns, so each may reuse any prefix of the last.
impl RequestHandle for ChatHandle {
    type Owner = ();

    const CACHED_SEQUENCES: usize = 1;

    fn owner(&self, _: Option<&Completion>) {}

    fn max_reusable_tokens(&self, (): &()) -> usize {
        usize::MAX
    }

    fn decode_config(&self) -> &DecodeConfig {
        &self.decode_config
    }

    fn should_stop(&self, reply: &[u32]) -> bool {
        self.decode_config.should_stop(&self.tokenizer, reply)
    }

    fn location(&self) -> String {
        LOCATION.to_owned()
    }
}
