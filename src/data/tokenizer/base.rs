//! The [`Tokenizer`] type: its choice of chat template, its special tokens, and decoding.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use super::control_tokens::ControlTokens;
use super::encoder::Encoder;
use super::encoder_input::EncoderInput;
use super::word_cache::WordCache;
use crate::data::chat_template::{ChatTemplate, Frames, PLACEHOLDER, PLAIN_TEMPLATE};
use crate::data::conversation::{Conversation, Message};
use crate::data::thinking::{CLOSE_TAG, OPEN_TAG, Thinking};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;

/// What messages call the template for base models.
pub const PLAIN_TEMPLATE_ORIGIN: &str = "the plain format";

/// A model's tokenizer and the chat template in use. Clones share the vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    pub(in crate::data) encoder: Arc<Encoder>,
    pub template: ChatTemplate,
    pub(super) template_choice: TemplateChoice,
    pub(super) template_cache: Arc<TemplateCache>,
    pub(super) special_affixes: SpecialAffixes,
    /// The token that the tokenizer puts before plain text, if it puts any there.
    pub bos_token_id: Option<u32>,
    /// The end token that `tokenizer_config.json` names, or else the model's first.
    pub eos_token_id: Option<u32>,
    /// The model's end tokens, then the tokenizer's, then the one with which the model's own template closes a reply.
    pub(super) model_stop_token_ids: Vec<u32>,
    /// The tokens that have names such as `pad_token`.
    pub(super) named_token_ids: Vec<u32>,
    /// The token from which the first token of a text without a prompt is predicted: the start token if there is one,
    /// or else the end token.
    pub bos_or_eos_id: Option<u32>,
    /// Whether that token goes before raw prompts too, though the tokenizer itself would put none there.
    pub always_add_bos: bool,
    /// An ordinary token, which stands in for the prompt when a reply is decoded.
    pub(super) decode_prefix_id: Option<u32>,
    /// The model's context length.
    pub(super) max_position_embeddings: usize,
}

/// How the template came to be the one in use.
#[derive(Clone, Copy, PartialEq)]
pub enum TemplateChoice {
    /// It is in the model's files.
    Model,
    /// The model has none, so it is the plain one.
    PlainFallback,
    /// A setting or an adapter asked for it.
    Override,
}

/// What follows from the template in use, and is computed when it is first needed.
#[derive(Default)]
pub struct TemplateCache {
    control_tokens: OnceLock<ControlTokens>,
    reply_terminator: OnceLock<Option<ReplyTerminator>>,
    pub(super) frames: Frames,
    pub(super) parser_factory: OnceLock<std::result::Result<llguidance::ParserFactory, String>>,
}

/// The special tokens that the tokenizer's post-processor puts around plain text.
#[derive(Clone)]
pub struct SpecialAffixes {
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

/// How a template closes a reply.
pub struct ReplyTerminator {
    /// The end-of-turn token.
    pub token: u32,
    /// What the template writes between the reply and that token, which is usually nothing.
    pub text_before: String,
}

/// Returns the source of the template for base models.
pub fn plain_template_source(bos_token_id: Option<u32>) -> String {
    let bos = if bos_token_id.is_some() { "{{ bos_token }}" } else { "" };
    format!("{bos}{PLAIN_TEMPLATE}")
}

impl Tokenizer {
    /// Returns this tokenizer with another chat template. `origin` names that in messages.
    pub fn with_template(&self, origin: impl Display, source: &str) -> Self {
        Self {
            template: self.template.replaced(origin.to_string(), source),
            template_choice: TemplateChoice::Override,
            template_cache: Arc::default(),
            ..self.clone()
        }
    }

    /// Returns this tokenizer with the template that writes turns as `User:` and `Assistant:`.
    pub fn with_plain_template(&self) -> Self {
        self.with_template(PLAIN_TEMPLATE_ORIGIN, &plain_template_source(self.bos_token_id))
    }

    /// Returns this tokenizer with the template that an adapter was trained with, unless it already has an override.
    pub fn with_adapter_template(&self, source: Option<&str>) -> Self {
        match source {
            Some(source) if self.template_choice != TemplateChoice::Override => {
                self.with_template("the adapter", source)
            }
            _ => self.clone(),
        }
    }

    /// Returns this tokenizer with `map` applied to the source of each template. They still count as the model's own if
    /// they did before.
    pub fn map_templates(&self, map: &dyn Fn(&str) -> String) -> Self {
        Self { template: self.template.map_sources(map), template_cache: Arc::default(), ..self.clone() }
    }

    /// Prepares for encoding this many texts. For many, it pays to remember the tokens of each word.
    pub fn expect_texts(&self, count: usize) {
        const MIN_TEXTS_FOR_CACHE: usize = 1000;
        if count >= MIN_TEXTS_FOR_CACHE {
            self.encoder.word_cache.get_or_init(|| catch_panic(|| WordCache::new(&self.encoder.inner))?);
        }
    }

    /// Returns the source of the template in use, unless it is the model's own.
    pub fn template_override(&self) -> Option<&str> {
        match self.template_choice {
            TemplateChoice::Model => None,
            TemplateChoice::PlainFallback | TemplateChoice::Override => Some(&self.template.source),
        }
    }

    /// Returns `false` if the plain template is in use only because the model has none.
    pub fn has_template(&self) -> bool {
        self.template_choice != TemplateChoice::PlainFallback
    }

    /// Warns the user if the plain template is in use only because the model has none.
    pub fn warn_if_plain(&self, monitor: &dyn Monitor) {
        if !self.has_template() {
            monitor.warning("the model has no chat template, so turns are written as `User:` and `Assistant:`");
        }
    }

    /// Returns every token that ends a reply: the model's, the tokenizer's, and the one that closes a reply in the
    /// template in use.
    pub fn stop_token_ids(&self) -> Vec<u32> {
        let mut ids = self.model_stop_token_ids.clone();
        if let Some(terminator) = self.reply_terminator()
            && !ids.contains(&terminator.token)
        {
            ids.push(terminator.token);
        }
        ids
    }

    /// Returns how the template in use closes a reply, if it does so with a token.
    pub fn reply_terminator(&self) -> Option<&ReplyTerminator> {
        self.template_cache.reply_terminator.get_or_init(|| self.find_reply_terminator()).as_ref()
    }

    /// Finds the first special token or end token that the template writes after a reply.
    fn find_reply_terminator(&self) -> Option<ReplyTerminator> {
        /// How far after the reply the token is looked for.
        const MAX_TAIL_BYTES: usize = 256;
        let messages = vec![Message::new("user", "a"), Message::new("assistant", PLACEHOLDER)];
        let rendered = self.template.render(&messages.into(), false, &"").ok()?;
        let (_, tail) = rendered.split_once(PLACEHOLDER)?;
        let tail = &tail[..tail.floor_char_boundary(MAX_TAIL_BYTES)];
        let tail_ids = self.encoder.encode(EncoderInput::trusted(tail), &"").ok()?;
        let token = tail_ids.into_iter().find(|id| self.is_special(*id) || self.model_stop_token_ids.contains(id))?;

        let (mut text_before, _) = tail.split_once(&self.token_text(token))?;
        // A token with `lstrip` takes in the whitespace before it.
        if self.encoder.added_token(token).is_some_and(|added_token| added_token.lstrip) {
            text_before = text_before.trim_end();
        }
        Some(ReplyTerminator { token, text_before: text_before.to_owned() })
    }

    pub(super) fn control_tokens(&self) -> &ControlTokens {
        self.template_cache.control_tokens.get_or_init(|| {
            let SpecialAffixes { prefix, suffix } = &self.special_affixes;
            let reserved_ids = [&self.stop_token_ids()[..], &self.named_token_ids, prefix, suffix].concat();
            ControlTokens::new(&self.encoder.inner, &self.template, &reserved_ids)
        })
    }

    /// Returns a token as the vocabulary spells it, or `None` for an id that only pads the embeddings.
    pub fn vocabulary_entry(&self, token: u32) -> Option<String> {
        self.encoder.inner.id_to_token(token)
    }

    /// Returns whether `token` is an added token that is marked as special.
    pub fn is_special(&self, token: u32) -> bool {
        self.encoder.added_token(token).is_some_and(|added_token| added_token.special)
    }

    /// Returns the special tokens that a text of the chat template spells, in order.
    pub fn special_tokens_in(&self, markup: &str) -> Vec<u32> {
        let mut tokens = self.encoder.encode(EncoderInput::trusted(markup), &"").unwrap_or_default();
        tokens.retain(|&token| self.is_special(token));
        tokens
    }

    /// Returns the text of one token, wherever it stands.
    pub fn token_text(&self, token: u32) -> String {
        match self.encoder.added_token(token) {
            Some(added_token) => added_token.content.clone(),
            None => self.decode(&[token]),
        }
    }

    /// Returns whether the reply to `conversation` begins with thoughts, if it goes on from `prefill`.
    pub fn thinking_after(&self, conversation: &Conversation, prefill: &str) -> Thinking {
        let prompt = self.template.render(conversation, true, &"").unwrap_or_default();
        let is_opened_by_template = prompt.trim_end().ends_with(OPEN_TAG);
        if (is_opened_by_template || prefill.contains(OPEN_TAG)) && !prefill.contains(CLOSE_TAG) {
            return Thinking::OpenedByPrompt;
        }
        let is_reasoning_model =
            self.template.source.contains(CLOSE_TAG) && self.encoder.inner.token_to_id(OPEN_TAG).is_some();
        if is_reasoning_model && prefill.is_empty() && !prompt.trim_end().ends_with(CLOSE_TAG) {
            Thinking::Possible
        } else {
            Thinking::Off
        }
    }

    /// Returns the text that `tokens` add to a prompt, special tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        // SentencePiece's decoders drop the space that opens a text, so the tokens must not come first.
        if let Some(prefix_id) = self.decode_prefix_id {
            let text = self.decode_from_start(&[&[prefix_id], tokens].concat());
            if let Some(added_text) = text.strip_prefix(&self.decode_from_start(&[prefix_id])) {
                return added_text.to_owned();
            }
        }
        self.decode_from_start(tokens)
    }

    /// Decodes a text from its first token on, special tokens included. Decoders replace what they cannot read, so only
    /// a faulty one fails, and the text is then empty.
    pub fn decode_from_start(&self, tokens: &[u32]) -> String {
        match catch_panic(|| self.encoder.inner.decode(tokens, false)) {
            Some(Ok(text)) => text,
            _ => String::new(),
        }
    }

    /// Returns a `tokenizer.json` for this tokenizer, with all that the model's other files add to it or change.
    pub fn to_json(&self, location: &dyn Display) -> Result<String> {
        self.encoder.inner.to_string(false).map_err(|cause| {
            let problem = format!("the tokenizer cannot be written: {cause}");
            Error::input(location, problem, "check the model's tokenizer.json")
        })
    }

    /// Returns a hash of all that decides token ids, apart from the templates. The files' formatting does not change
    /// it.
    pub fn digest(&self, location: &dyn Display) -> Result<String> {
        let mut named_tokens: Vec<_> = self.template.variables().iter().collect();
        named_tokens.sort_by_key(|&(name, _)| name);
        let split_special_tokens = self.encoder.inner.get_encode_special_tokens();
        let settings = serde_json::json!([named_tokens, self.model_stop_token_ids, split_special_tokens]);
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.to_json(location)?.as_bytes());
        hasher.update(settings.to_string().as_bytes());
        Ok(hasher.finalize().to_hex().to_string())
    }

    pub(super) fn too_long_error(&self, location: &dyn Display) -> Error {
        let context_len = self.max_position_embeddings;
        let problem = format!("the text is too long: it has more tokens than the model's context of {context_len}");
        Error::input(location, problem, "shorten it, or use a model with a longer context")
    }
}
