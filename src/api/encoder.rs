//! From prompts and options to what the scheduler takes: token ids and a [`DecodeConfig`].

use super::model::Model;
use super::options::{GenerateOptions, check_can_steer};
use super::prompt::{PromptInput, PromptStyle};
use crate::adapter::Adapter;
use crate::adapter::classification_head::ClassificationHead;
use crate::adapter::value_heads::IlqlDecoding;
use crate::backend::SamplingParams;
use crate::data::thinking::Thinking;
use crate::data::{Conversation, Message, Tokenizer, template_variables};
use crate::generate::{ChoiceTrie, DecodeConfig, HeadInput, JsonGrammar, ReplyRules, read_transitions};
use crate::model::ModelConfig;
use crate::task::check_prompt_length;
use crate::train::backends::Backend;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// A prompt that is ready for the scheduler.
pub(crate) struct EncodedPrompt {
    pub tokens: Vec<u32>,
    /// The most tokens that the reply may have, which the model's context limits too.
    pub max_new_tokens: usize,
    /// Set if a classification head answers, and the scheduler has nothing to do.
    pub head_input: Option<HeadInput>,
}

/// Encodes prompts for one adapter and one set of options.
pub(crate) struct PromptEncoder<'a> {
    model_config: &'a ModelConfig,
    tokenizer: &'a Tokenizer,
    /// The settings that were saved with the value heads, if there are any.
    saved: Option<&'a IlqlDecoding>,
    options: &'a GenerateOptions,
    /// The classification head that answers in place of generation, if one does.
    pub head: Option<&'a ClassificationHead>,
}

impl<'a> PromptEncoder<'a> {
    /// Creates an encoder. `tokenizer` is the model's, with the chat template of `adapter`.
    pub fn new<B: Backend>(
        model: &'a Model<B>,
        adapter: Option<&'a Adapter>,
        tokenizer: &'a Tokenizer,
        options: &'a GenerateOptions,
    ) -> Self {
        let model_config = &model.pretrained.decoder.config;
        let head = adapter.and_then(|adapter| adapter.classification_head.as_deref()).filter(|_| options.uses_head);
        Self { model_config, tokenizer, saved: model.saved_decoding(adapter), options, head }
    }

    /// Checks the options, and returns how to decode the replies to prompts of this `style`.
    pub fn decode_config(&self, style: PromptStyle) -> Result<DecodeConfig> {
        let Self { model_config, tokenizer, saved, options, .. } = *self;
        options.check()?;
        if options.min_new_tokens > 0 && options.limits_bind_labels && !options.choices.is_empty() {
            let help = "leave it out, or turn off as-trained";
            return Err(Error::input("option min-new-tokens", "the adapter answers with one of its labels", help));
        }
        check_can_steer(options.beta, saved)?;

        let transitions = match &options.mask {
            Some(path) => read_transitions(path, tokenizer, model_config.vocab_size)?,
            None => saved.map(|saved| saved.transitions.clone()).unwrap_or_default(),
        };
        let top_k = options.top_k.or(saved.and_then(|saved| saved.top_k)).filter(|&count| count > 0);
        let format = options.reply_format();
        let location = "option choices";
        let choices = if style == PromptStyle::Raw {
            format.raw_choices(tokenizer, &model_config.eos_token_ids, location)?
        } else {
            format.chat_choices(tokenizer, &model_config.eos_token_ids, location)?
        };
        Ok(DecodeConfig {
            beta: options.beta.or(saved.map(|saved| saved.beta)).unwrap_or(0.0),
            transitions,
            sampling: SamplingParams { temperature: options.temperature, top_k, top_p: options.top_p },
            min_new_tokens: options.min_new_tokens,
            stop: options.stop.clone(),
            choices,
            json: self.json_grammar(style)?,
            leaves_json_open: options.limits_bind_labels || options.schema.is_some(),
            max_choice_tokens: options.limits_bind_labels.then_some(options.max_new_tokens),
            ..DecodeConfig::default()
        })
    }

    /// Returns the grammar of the caller's schema, or else of the one that the adapter was trained with.
    fn json_grammar(&self, style: PromptStyle) -> Result<Option<JsonGrammar>> {
        const LOCATION: &str = "the schema";
        let Self { model_config, tokenizer, options, .. } = *self;
        let is_raw = style == PromptStyle::Raw;
        let Some(schema) = &options.schema else {
            return options.reply_format().json_grammar(is_raw, tokenizer, &model_config.eos_token_ids, LOCATION);
        };
        let mut rules = ReplyRules::for_schema(schema);
        let probe = self.with_variables(&vec![Message::new("user", "a")].into());
        if !is_raw && tokenizer.thinking_after(&probe, &options.prefill) == Thinking::OpenedByPrompt {
            rules.thinking = Thinking::OpenedByPrompt;
        }
        let prefill = if is_raw { None } else { Some(options.prefill.as_str()) };
        JsonGrammar::new(&rules, prefill, tokenizer, &model_config.eos_token_ids, LOCATION).map(Some)
    }

    fn with_variables(&self, conversation: &Conversation) -> Conversation {
        let mut conversation = conversation.clone();
        conversation.template_variables.extend(self.options.template_variables.clone());
        conversation
    }

    /// Warns of what the options or the model's files leave without effect on prompts of this `style`.
    pub fn warn_of_template(&self, style: PromptStyle, monitor: &dyn Monitor) {
        let variables = &self.options.template_variables;
        if style == PromptStyle::Raw || self.head.is_some() {
            if !variables.is_empty() {
                monitor.warning("the template's variables have no effect, since no chat template is used");
            }
            return;
        }
        self.tokenizer.warn_if_plain(monitor);
        for warning in template_variables::unused_warnings(&self.tokenizer.template.combined_source(), variables) {
            monitor.warning(&warning);
        }
    }

    /// Tokenises a prompt, and checks that the model's context has room for a reply to it.
    pub fn encode(&self, input: &PromptInput, decode_config: &DecodeConfig, location: &str) -> Result<EncodedPrompt> {
        if let Some(head) = self.head {
            let head_input = HeadInput::new(input.dispatch_text().to_owned(), &head.config, self.tokenizer, &location)?;
            return Ok(EncodedPrompt {
                tokens: head_input.tokens.clone(),
                max_new_tokens: 1,
                head_input: Some(head_input),
            });
        }
        let tokens = self.tokenize(input, location)?;
        let context = self.model_config.max_position_embeddings;
        let longest_choice = decode_config.choices.as_ref().map(ChoiceTrie::max_reply_len);
        let reserved = longest_choice.unwrap_or(self.options.min_new_tokens.max(1));
        check_prompt_length(&tokens, reserved, context, &location, "shorten it, or use a model with a longer context")?;
        let max_new_tokens = longest_choice.unwrap_or(self.options.max_new_tokens).min(context - tokens.len());
        Ok(EncodedPrompt { tokens, max_new_tokens, head_input: None })
    }

    /// Returns the tokens of a prompt, with the prefill at the start of the reply.
    pub fn tokenize(&self, input: &PromptInput, location: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer;
        if input.has_tools() && !tokenizer.template.renders_tools() {
            let help = "leave them out, describe them in the system turn, or use a model whose template shows tools";
            return Err(Error::input(location, "the chat template has no place for `tools`", help));
        }
        let reply_format = self.options.reply_format();
        let prefill = reply_format.effective_prefill();
        match input {
            PromptInput::Chat(conversation) => {
                tokenizer.encode_chat(&self.with_variables(conversation), prefill, &location)
            }
            PromptInput::Continued(conversation) => {
                let mut conversation = self.with_variables(conversation);
                if let Some(last) = conversation.messages.last_mut()
                    && last.role == "assistant"
                {
                    last.content.insert_str(0, prefill);
                }
                tokenizer.encode_continued_chat(&conversation, &location)
            }
            // Value heads get a text tokenised as it was in their training.
            PromptInput::Raw(text) if self.saved.is_some() => {
                let message = Message::new("user", format!("{text}{prefill}"));
                Ok(tokenizer.encode_raw(&[message], false, &location)?.tokens)
            }
            PromptInput::Raw(text) => tokenizer.encode(&format!("{text}{prefill}"), &location),
        }
    }
}
