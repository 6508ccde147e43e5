//! A model's tokenizer together with its chat template. This file has plain text, and `chat_tokens.rs` conversations.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use jiff::civil::Date;
use serde_json::Value;
use tokenizers::{Encoding, Token};

use super::chat::PLAIN;
use super::chat_tokens::ReplyTerminator;
use super::controls::Controls;
use super::encoder::{Encoder, Text};
use super::tokenizer_files::TokenizerFiles;
use super::{ChatTemplate, Message, Sample};
use crate::checkpoint::ModelSource;
use crate::util::error::{Error, Result};
use crate::util::files::REDOWNLOAD_HELP;
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;

/// What a tokenizer must know of its model.
pub struct TokenizerModelInfo<'a> {
    /// Its `model_type`.
    pub model_type: &'a str,
    /// Rows of its embedding.
    pub vocab_size: usize,
    /// The longest sequence, in tokens.
    pub max_position_embeddings: usize,
    /// Those that its configs name.
    pub eos_token_ids: &'a [u32],
}

#[derive(Clone)]
pub struct Tokenizer {
    pub(super) encoder: Arc<Encoder>,
    pub template: ChatTemplate,
    choice: Choice,
    /// Both follow from the template, and are worked out when they are first needed.
    controls: Arc<OnceLock<Controls>>,
    closing: Arc<OnceLock<Option<ReplyTerminator>>>,
    /// What the tokenizer puts around plain text.
    frame: Frame,
    /// The token that goes before plain text, if any does.
    pub bos_token_id: Option<u32>,
    /// The end token that `tokenizer_config.json` names, or else the model's first.
    pub eos_token_id: Option<u32>,
    /// The model's, then the tokenizer's, then the one with which the model's own template closes a reply.
    pub(super) own_end_tokens: Vec<u32>,
    /// Those with names such as `pad_token`.
    named_tokens: Vec<u32>,
    /// What predicts the first token of a text that has no prompt: the start token if there is one, or else the end token.
    opening: Option<u32>,
    /// Whether that goes before raw prompts too.
    pub always_add_bos: bool,
    /// An ordinary token, which stands for the prompt when a reply is decoded.
    lead_in: Option<u32>,
    pub(super) context: usize,
}

/// How the template came to be the one in use.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Own,
    /// The model has none.
    Fallback,
    Asked,
}

#[derive(Clone, Default)]
struct Frame {
    before: Vec<u32>,
    after: Vec<u32>,
}

impl Frame {
    fn of(library: &tokenizers::Tokenizer) -> Option<Self> {
        const TEXT: u32 = u32::MAX;
        let text = Encoding::from_tokens(vec![Token::new(TEXT, "a".to_owned(), (0, 1))], 0);
        let framed = catch_panic(|| library.post_process(text, None, true))?.ok()?;
        let ids = framed.get_ids();
        let at = ids.iter().position(|&id| id == TEXT)?;
        Some(Self { before: ids[..at].to_vec(), after: ids[at + 1..].to_vec() })
    }
}

impl Tokenizer {
    /// A template that asks for the date is told `date`.
    pub fn load(source: &ModelSource, model: &TokenizerModelInfo, date: Date, monitor: &dyn Monitor) -> Result<Self> {
        let files = TokenizerFiles::read(source, model.model_type, monitor)?;
        let (library, mut variables) = (files.tokenizer, files.named_tokens);
        let frame = Frame::of(&library).ok_or_else(|| {
            let problem = "the `post_processor` in its tokenizer.json is faulty";
            Error::input(source.name(), problem, REDOWNLOAD_HELP)
        })?;
        let is_in_model = |token: &u32| (*token as usize) < model.vocab_size;
        let start_token = frame.before.first().copied().filter(is_in_model);
        for (name, token) in [("bos_token", start_token), ("eos_token", model.eos_token_ids.first().copied())] {
            if let Some(text) = token.and_then(|token| library.id_to_token(token)) {
                variables.entry(name).or_insert(text.into());
            }
        }
        let id_of = |text: &Value| library.token_to_id(text.as_str()?);
        let named_tokens = variables.values().filter_map(id_of).collect();
        let [begin, end_token] = ["bos_token", "eos_token"].map(|name| id_of(variables.get(name)?).filter(is_in_model));

        let has_template = files.default_template.is_some();
        let mut template = match files.default_template {
            Some(file) => ChatTemplate::new(file.origin, &file.source, variables, date),
            None => ChatTemplate::new(PLAIN_ORIGIN.to_owned(), &plain_template(start_token), variables, date),
        };
        if let Some(file) = files.tool_template {
            template = template.with_tool_use(file.origin, &file.source);
        }
        let encoder = Encoder { library, vocabulary: model.vocab_size };
        let lead_in = encoder.ids(Text::raw("a"), &"").ok().and_then(|tokens| tokens.last().copied());
        let mut tokenizer = Self {
            encoder: Arc::new(encoder),
            template,
            choice: if has_template { Choice::Own } else { Choice::Fallback },
            controls: Arc::default(),
            closing: Arc::default(),
            frame,
            bos_token_id: start_token,
            eos_token_id: end_token,
            own_end_tokens: model.eos_token_ids.to_vec(),
            named_tokens,
            opening: start_token.or(begin).or(end_token),
            always_add_bos: false,
            lead_in,
            context: model.max_position_embeddings,
        };
        tokenizer.own_end_tokens.extend(end_token.filter(|token| !model.eos_token_ids.contains(token)));
        tokenizer.own_end_tokens = tokenizer.stop_token_ids();
        Ok(tokenizer)
    }

    pub fn with_template(&self, origin: impl Display, source: &str) -> Self {
        Self {
            template: self.template.replaced(origin.to_string(), source),
            choice: Choice::Asked,
            controls: Arc::default(),
            closing: Arc::default(),
            ..self.clone()
        }
    }

    /// With `change` applied to the source of each template. They count as the model's own if they did before.
    pub fn map_templates(&self, change: &dyn Fn(&str) -> String) -> Self {
        let template = self.template.with_changed_sources(change);
        Self { template, controls: Arc::default(), closing: Arc::default(), ..self.clone() }
    }

    /// With the template that an adapter was trained with, unless one has been asked for.
    pub fn with_adapter_template(&self, source: Option<&str>) -> Self {
        let source = source.filter(|_| self.choice != Choice::Asked);
        source.map_or_else(|| self.clone(), |source| self.with_template("the adapter", source))
    }

    pub fn with_plain_template(&self) -> Self {
        self.with_template(PLAIN_ORIGIN, &plain_template(self.bos_token_id))
    }

    /// The template, unless it is the model's own.
    pub fn template_override(&self) -> Option<&str> {
        (self.choice != Choice::Own).then_some(&self.template.source)
    }

    pub fn has_template(&self) -> bool {
        self.choice != Choice::Fallback
    }

    pub fn warn_if_plain(&self, monitor: &dyn Monitor) {
        if self.choice == Choice::Fallback {
            monitor.warning("the model has no chat template, so turns are written as `User:` and `Assistant:`");
        }
    }

    /// Every token that ends a reply: the model's, the tokenizer's, and the one that closes a reply in the template in use.
    pub fn stop_token_ids(&self) -> Vec<u32> {
        let closing =
            self.reply_terminator().map(|closing| closing.token).filter(|token| !self.own_end_tokens.contains(token));
        self.own_end_tokens.iter().copied().chain(closing).collect()
    }

    /// How the template in use closes a reply, if it does so with a token.
    pub fn reply_terminator(&self) -> Option<&ReplyTerminator> {
        self.closing.get_or_init(|| self.find_closing()).as_ref()
    }

    pub(super) fn controls(&self) -> &Controls {
        self.controls.get_or_init(|| {
            let reserved =
                [&self.stop_token_ids()[..], &self.named_tokens, &self.frame.before, &self.frame.after].concat();
            Controls::new(&self.encoder.library, &self.template, &reserved)
        })
    }

    /// A `tokenizer.json` for the tokenizer in use, with all that the model's other files add to it or change.
    pub fn to_json(&self, place: &dyn Display) -> Result<String> {
        self.encoder.library.to_string(false).map_err(|cause| {
            Error::input(place, format!("the tokenizer cannot be written: {cause}"), "check the model's tokenizer.json")
        })
    }

    /// A digest of all that decides token ids, apart from the templates. How the files are formatted does not change it.
    pub fn digest(&self, place: &dyn Display) -> Result<String> {
        let mut named_tokens = Vec::from_iter(self.template.variables());
        named_tokens.sort_by_key(|(name, _)| *name);
        let splits_special_tokens = self.encoder.library.get_encode_special_tokens();
        let settings = serde_json::json!([named_tokens, self.own_end_tokens, splits_special_tokens]);
        let mut digest = blake3::Hasher::new();
        digest.update(self.to_json(place)?.as_bytes()).update(settings.to_string().as_bytes());
        Ok(digest.finalize().to_hex().to_string())
    }

    /// A raw prompt or a text to score, with whatever special tokens the tokenizer adds by default.
    /// One that is far too long for the model's context is refused.
    pub fn encode(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        let Frame { before, after } = &self.frame;
        before.iter().chain(after).try_for_each(|&token| self.encoder.check_id(token, place))?;
        let tokens = self.encoder.ids_within(Text::raw(text), self.context, place)?;
        Ok([&before[..], &tokens.ok_or_else(|| self.too_long(place))?, after].concat())
    }

    /// Text of any length, to which nothing is added.
    pub fn encode_without_special_tokens(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encoder.ids(Text::raw(text), place)
    }

    /// A text of any length to learn from. It gets the tokenizer's start token and an end token, unless it has them.
    pub fn encode_document(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        let mut tokens = self.encode_without_special_tokens(text, place)?;
        if !tokens.starts_with(&self.frame.before) {
            self.frame.before.iter().try_for_each(|&token| self.encoder.check_id(token, place))?;
            tokens.splice(0..0, self.frame.before.iter().copied());
        }
        // Templates put a line break after the token that closes a turn.
        let end_tokens = self.stop_token_ids();
        let last = tokens.iter().rposition(|token| end_tokens.contains(token) || !self.is_blank(*token));
        match last.filter(|&last| last > 0 && end_tokens.contains(&tokens[last])) {
            Some(last) => tokens.truncate(last + 1),
            None => tokens.extend(self.eos_token_id.or(end_tokens.first().copied())),
        }
        Ok(tokens)
    }

    /// Turns with no template. No token spans two of them, so that a reply has the tokens which a model would write for
    /// it. The replies are trained. With `opens`, or if there is no prompt, a start token comes first.
    ///
    /// Without a reply the turns are a prompt, and are refused if they are far too long for the model's context.
    pub fn encode_raw(&self, turns: &[Message], opens: bool, place: &dyn Display) -> Result<Sample> {
        self.try_encode_raw(turns, opens, place)?.ok_or_else(|| self.too_long(place))
    }

    /// [`Self::encode_raw`], with `None` in place of the refusal of a prompt that is too long.
    pub fn try_encode_raw(&self, turns: &[Message], opens: bool, place: &dyn Display) -> Result<Option<Sample>> {
        let has_prompt = turns.first().is_some_and(|first| !first.is_trained_reply() && !first.content.is_empty());
        let start = if opens || self.always_add_bos || !has_prompt { self.opening } else { self.bos_token_id };
        let limit = if turns.iter().any(Message::is_trained_reply) { usize::MAX } else { self.context };
        let (mut tokens, mut trained) = (Vec::new(), Vec::new());
        for turn in turns {
            let room = limit.saturating_sub(tokens.len());
            let more = match tokens.is_empty() {
                true => self.encoder.ids_within(Text::raw(&turn.content), room, place)?,
                false => self.continuation(Text::raw(&turn.content), room, place)?,
            };
            let Some(more) = more else { return Ok(None) };
            tokens.extend(more);
            trained.resize(tokens.len(), turn.is_trained_reply());
        }
        if let Some(start) = start.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
            trained.insert(0, false);
        }
        Ok(Some(Sample::new(tokens, trained)))
    }

    /// The tokens of a text that follows another, so without the space that some tokenizers put before a text.
    pub(super) fn continuation(&self, text: Text, limit: usize, place: &dyn Display) -> Result<Option<Vec<u32>>> {
        // It is tokenised after a character with which its start does not merge.
        for opening in ["\n", "0", "."] {
            let Ok(opening_tokens) = self.encode_without_special_tokens(opening, place) else { continue };
            let string = [opening, text.string].concat();
            let typed = [&[false], text.typed].concat();
            let limit = limit.saturating_add(opening_tokens.len());
            let tokens = self.encoder.ids_within(Text { string: &string, typed: &typed, ..text }, limit, place)?;
            let Some(tokens) = tokens else { return Ok(None) };
            if let Some(own) = tokens.strip_prefix(&opening_tokens[..]) {
                return Ok(Some(own.to_vec()));
            }
        }
        self.encoder.ids_within(text, limit, place)
    }

    pub(super) fn too_long(&self, place: &dyn Display) -> Error {
        let problem = format!("the text is too long: it has more tokens than the model's context of {}", self.context);
        Error::input(place, problem, "shorten it, or use a model with a longer context")
    }

    /// The one token that is written as `text`, or that the vocabulary lists under it.
    pub fn single_token_id(&self, text: &str) -> Option<u32> {
        let written = self
            .encode_without_special_tokens(text, &"")
            .ok()
            .filter(|tokens| tokens.len() == 1)
            .map(|tokens| tokens[0]);
        let listed = || self.encoder.library.token_to_id(text);
        written.or_else(|| listed().filter(|&token| (token as usize) < self.encoder.vocabulary))
    }

    pub fn is_special(&self, token: u32) -> bool {
        let added = self.encoder.library.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token).is_some_and(|token| token.special)
    }

    fn is_blank(&self, token: u32) -> bool {
        self.decode(&[token]).trim().is_empty()
    }

    /// The text that `tokens` add to a prompt, special tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        // SentencePiece's decoders drop the space that opens a text, so the tokens must not come first.
        if let Some(lead_in) = self.lead_in {
            let text = self.decode_from_start(&[&[lead_in], tokens].concat());
            if let Some(added) = text.strip_prefix(&self.decode_from_start(&[lead_in])) {
                return added.to_owned();
            }
        }
        self.decode_from_start(tokens)
    }

    /// A text from its first token on. Decoders replace what they cannot read, so only a faulty one gives no text.
    pub fn decode_from_start(&self, tokens: &[u32]) -> String {
        catch_panic(|| self.encoder.library.decode(tokens, false).ok()).flatten().unwrap_or_default()
    }
}

const PLAIN_ORIGIN: &str = "the plain format";

fn plain_template(start_token: Option<u32>) -> String {
    let start = if start_token.is_some() { "{{ bos_token }}" } else { "" };
    format!("{start}{PLAIN}")
}
