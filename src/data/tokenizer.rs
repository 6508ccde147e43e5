//! A model's tokenizer together with its chat template.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::civil::Date;
use serde_json::{Map, Value};
use tokenizers::Encoding;

use super::chat::PLAIN;
use super::{ChatTemplate, Conversation, Message, Sample};
use crate::checkpoint::Source;
use crate::checkpoint::vocabulary::{self, byte_pairs};
use crate::error::{Error, Result};
use crate::files::{read_json, read_text};
use crate::monitor::Monitor;
use crate::panics::contained;

const FETCH_AGAIN: &str = "download or copy the file again";

#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    pub template: ChatTemplate,
    choice: Choice,
    /// The token that goes before plain text, if any does.
    pub start_token: Option<u32>,
    /// The end token that `tokenizer_config.json` names, or else the model's first.
    pub end_token: Option<u32>,
    /// What predicts the first token of a text that has no prompt: the start token if there is one, or else the end token.
    opening: Option<u32>,
    /// Whether that goes before raw prompts too.
    pub opens_with_start: bool,
    /// Rows of the model's embedding.
    vocabulary: usize,
}

/// What a template got wrong in a conversation.
#[derive(Default)]
pub struct Flaws {
    /// A trained reply has no end token.
    pub is_endless: bool,
    /// The first turn of which some text was left out.
    pub unshown: Option<usize>,
}

/// How the template came to be the one in use.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Own,
    /// The model has none.
    Fallback,
    Asked,
}

impl Tokenizer {
    /// For a model with this many tokens, whose config names these `end_tokens`.
    pub fn load(
        source: &Source,
        vocabulary: usize,
        end_tokens: &[u32],
        date: Date,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let (path, inner) = read(source, monitor)?;
        let config_path = source.optional("tokenizer_config.json", monitor)?;
        let config: Map<String, Value> =
            config_path.as_ref().map_or(Ok(Map::new()), |path| read_json(path, FETCH_AGAIN))?;
        let mut variables = special_tokens(&config);
        if !variables.contains_key("eos_token")
            && let Some(path) = source.optional("special_tokens_map.json", monitor)?
        {
            variables.extend(special_tokens(&read_json(&path, FETCH_AGAIN)?));
        }
        if let Some(token) = end_tokens.first().and_then(|&token| inner.id_to_token(token)) {
            variables.entry("eos_token").or_insert(token.into());
        }
        let named = |name| variables.get(name).and_then(Value::as_str).and_then(|token| inner.token_to_id(token));
        let [begin, end_token] =
            ["bos_token", "eos_token"].map(|name| named(name).filter(|&token| (token as usize) < vocabulary));

        let (origin, text) = match source.optional("chat_template.jinja", monitor)? {
            Some(path) => (path.clone(), Some(read_text(&path)?)),
            None => {
                (config_path.unwrap_or(path), config.get("chat_template").and_then(default_template).map(str::to_owned))
            }
        };
        let first = |add_special| contained(|| inner.encode_fast("a", add_special))?.ok()?.get_ids().first().copied();
        let start_token = first(true).filter(|&token| Some(token) != first(false) && (token as usize) < vocabulary);
        let opening = start_token.or(begin).or(end_token);
        if let Some(token) = start_token.and_then(|token| inner.id_to_token(token)) {
            variables.entry("bos_token").or_insert(token.into());
        }
        let template =
            ChatTemplate::new(origin.display().to_string(), text.as_deref().unwrap_or_default(), variables, date);
        let own = Self {
            template,
            choice: Choice::Own,
            inner: Arc::new(inner),
            start_token,
            end_token,
            opening,
            opens_with_start: false,
            vocabulary,
        };
        Ok(if text.is_some() { own } else { Self { choice: Choice::Fallback, ..own.with_plain_template() } })
    }

    pub fn with_template(&self, origin: impl Display, source: &str) -> Self {
        Self { template: self.template.replaced(origin.to_string(), source), choice: Choice::Asked, ..self.clone() }
    }

    /// With the template that an adapter was trained with, unless one has been asked for.
    pub fn inheriting(&self, source: Option<&str>) -> Self {
        let source = source.filter(|_| self.choice != Choice::Asked);
        source.map_or_else(|| self.clone(), |source| self.with_template("the adapter", source))
    }

    pub fn with_plain_template(&self) -> Self {
        let start = if self.start_token.is_some() { "{{ bos_token }}" } else { "" };
        self.with_template("the plain format", &format!("{start}{PLAIN}"))
    }

    /// The template, unless it is the model's own.
    pub fn foreign_template(&self) -> Option<&str> {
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

    /// Plain text, with whatever special tokens the tokenizer adds by default.
    pub fn encode(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encode_with(text, true, place)
    }

    /// Text to which nothing is added. A template writes its own start token, and a second one would harm the model.
    pub fn encode_bare(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encode_with(text, false, place)
    }

    /// Turns with no template, each tokenised alone, so that a reply has the tokens which a model would write for it. The
    /// replies are trained. With `opens`, or if there is no prompt, a start token comes first.
    pub fn encode_raw(&self, turns: &[Message], opens: bool, place: &dyn Display) -> Result<Sample> {
        let has_prompt = turns.first().is_some_and(|first| !first.is_trained_reply() && !first.content.is_empty());
        let start = if opens || self.opens_with_start || !has_prompt { self.opening } else { self.start_token };
        let (mut tokens, mut trained) = (Vec::new(), Vec::new());
        for turn in turns {
            tokens.extend(self.encode_bare(&turn.content, place)?);
            trained.resize(tokens.len(), turn.is_trained_reply());
        }
        if let Some(start) = start.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
            trained.insert(0, false);
        }
        Ok(Sample::new(tokens, trained))
    }

    /// The one token that is written as `text`, or that the vocabulary lists under it.
    pub fn token(&self, text: &str) -> Option<u32> {
        let written = self.encode_bare(text, &"").ok().filter(|tokens| tokens.len() == 1).map(|tokens| tokens[0]);
        written.or_else(|| self.inner.token_to_id(text).filter(|&token| (token as usize) < self.vocabulary))
    }

    /// A conversation, up to the point where the reply goes on from `prefill`.
    pub fn encode_chat(&self, conversation: &Conversation, prefill: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encode_bare(&(self.template.render(conversation, true, place)? + prefill), place)
    }

    /// A whole conversation, in which each reply is trained with the end token that closes it. Without `mask_prompt` so
    /// is everything but masked turns.
    pub fn encode_sample(
        &self,
        conversation: &Conversation,
        mask_prompt: bool,
        end_tokens: &[u32],
        place: &dyn Display,
    ) -> Result<(Sample, Flaws)> {
        let text = self.template.render(conversation, false, place)?;
        let encoding = self.checked(|| self.inner.encode(&text[..], false), place)?;
        let (tokens, offsets) = (encoding.get_ids(), encoding.get_offsets());
        let (mut trained, mut all_end) = (vec![!mask_prompt; tokens.len()], true);
        for (index, reply) in conversation.messages.iter().enumerate() {
            let differs_from_rest = if reply.is_masked { !mask_prompt } else { reply.role == "assistant" };
            if !differs_from_rest {
                continue;
            }
            let bytes = self.template.locate(conversation, index, &text, place)?;
            let first = offsets.partition_point(|&(_, end)| end <= bytes.start);
            let after = first + offsets[first..].partition_point(|&(start, _)| start < bytes.end);
            let is_blank = |&token: &usize| {
                text.get(offsets[token].0..offsets[token].1).is_some_and(|text| text.trim().is_empty())
            };
            let closing = [(after..tokens.len()).find(|token| !is_blank(token)), (after > first).then(|| after - 1)];
            let closing = closing.into_iter().flatten().find(|&token| end_tokens.contains(&tokens[token]));
            trained[first..closing.map_or(after, |token| token + 1)].fill(!reply.is_masked);
            all_end &= closing.is_some() || reply.is_masked;
        }
        let lower = text.to_lowercase();
        let unshown = conversation.messages.iter().position(|turn| !turn.shows_in(&lower));
        Ok((Sample::new(tokens.to_vec(), trained), Flaws { is_endless: !all_end, unshown }))
    }

    fn encode_with(&self, text: &str, add_special: bool, place: &dyn Display) -> Result<Vec<u32>> {
        Ok(self.checked(|| self.inner.encode_fast(text, add_special), place)?.get_ids().to_vec())
    }

    fn checked(&self, encode: impl FnOnce() -> tokenizers::Result<Encoding>, place: &dyn Display) -> Result<Encoding> {
        const REMEDY: &str = "change the text, or check that tokenizer.json belongs to this model";
        let encoding = contained(encode).unwrap_or_else(|| Err("the tokenizer is faulty".into()));
        let encoding =
            encoding.map_err(|cause| Error::input(place, format!("it cannot be tokenised: {cause}"), REMEDY))?;
        match encoding.get_ids().iter().find(|&&token| token as usize >= self.vocabulary) {
            None => Ok(encoding),
            Some(token) => Err(Error::input(
                place,
                format!("it holds token {token}, but the model has only {}", self.vocabulary),
                REMEDY,
            )),
        }
    }

    /// The text of a reply, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.decoded(tokens, true)
    }

    pub fn decode_with_special(&self, tokens: &[u32]) -> String {
        self.decoded(tokens, false)
    }

    /// Decoders replace what they cannot read, so only a faulty one fails, and then there is no text.
    fn decoded(&self, tokens: &[u32], skips_special: bool) -> String {
        contained(|| self.inner.decode(tokens, skips_special).ok()).flatten().unwrap_or_default()
    }
}

/// From `tokenizer.json`, or else from GPT-2's older files. Also returns its file.
fn read(source: &Source, monitor: &dyn Monitor) -> Result<(PathBuf, tokenizers::Tokenizer)> {
    const FILE: &str = "tokenizer.json";
    let remedy = "copy it from the model's repository; `save_pretrained` of a fast tokenizer writes it";
    let path = match source.required(FILE, remedy, monitor) {
        Ok(path) => path,
        Err(missing) => {
            let found = |name| source.optional(name, monitor).ok().flatten();
            let config = found("tokenizer_config.json").and_then(|path| read_json::<Value>(&path, FETCH_AGAIN).ok());
            // Other tokenizers have files of these names, and split their text differently.
            let class = config.as_ref().and_then(|config| config["tokenizer_class"].as_str());
            let files = found("vocab.json")
                .zip(found("merges.txt"))
                .filter(|_| class.is_none_or(|class| class.starts_with("GPT2")));
            let (vocabulary, merges) = files.ok_or(missing)?;
            return byte_pairs(&vocabulary, &merges).map(|tokenizer| (vocabulary, tokenizer));
        }
    };
    vocabulary::read(&path).map(|tokenizer| (path, tokenizer))
}

/// The entries such as `bos_token`, each a string or an object with `content`.
fn special_tokens(config: &Map<String, Value>) -> Map<String, Value> {
    let tokens = config.iter().filter(|(name, _)| name.ends_with("_token"));
    tokens
        .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
        .collect()
}

/// The template itself, or the one named `default` in a list of them.
fn default_template(entry: &Value) -> Option<&str> {
    match entry {
        Value::Array(named) => named.iter().find(|template| template["name"] == "default")?["template"].as_str(),
        single => single.as_str(),
    }
}
