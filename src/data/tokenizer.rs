//! A model's tokenizer together with its chat template.

use std::fmt::Display;

use jiff::civil::Date;
use serde_json::{Map, Value};

use super::{ChatTemplate, Message};
use crate::checkpoint::Source;
use crate::error::{Error, Result};
use crate::files::{read_json, read_text};
use crate::monitor::Monitor;

const FETCH_AGAIN: &str = "download or copy the file again";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub template: ChatTemplate,
    /// The end token that `tokenizer_config.json` names.
    pub end_token: Option<u32>,
    /// Rows of the model's embedding.
    vocabulary: usize,
}

impl Tokenizer {
    pub fn load(source: &Source, vocabulary: usize, date: Date, monitor: &dyn Monitor) -> Result<Self> {
        let remedy = "copy it from the model's repository; `save_pretrained` of a fast tokenizer writes it";
        let path = source.required("tokenizer.json", remedy, monitor)?;
        let damaged = |cause: tokenizers::Error| Error::input(path.display(), cause, FETCH_AGAIN);
        let mut inner: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(damaged)?;
        // Some files were saved with these on, and would cut or pad a prompt in silence.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;

        let config_path = source.optional("tokenizer_config.json", monitor)?;
        let config: Map<String, Value> =
            config_path.as_ref().map_or(Ok(Map::new()), |path| read_json(path, FETCH_AGAIN))?;
        let mut variables = special_tokens(&config);
        if !variables.contains_key("eos_token")
            && let Some(path) = source.optional("special_tokens_map.json", monitor)?
        {
            variables.extend(special_tokens(&read_json(&path, FETCH_AGAIN)?));
        }
        let end_token = variables.get("eos_token").and_then(Value::as_str).and_then(|token| inner.token_to_id(token));

        let (origin, text) = match source.optional("chat_template.jinja", monitor)? {
            Some(path) => (path.clone(), Some(read_text(&path)?)),
            None => {
                (config_path.unwrap_or(path), config.get("chat_template").and_then(default_template).map(str::to_owned))
            }
        };
        if text.is_none() {
            // The plain format opens with a start token only if this tokenizer puts one before plain text.
            let added = inner.encode_fast("", true).ok().and_then(|empty| inner.id_to_token(*empty.get_ids().first()?));
            variables.retain(|name, token| name != "bos_token" || token.as_str() == added.as_deref());
        }
        Ok(Self {
            template: ChatTemplate::new(&origin, text.as_deref(), variables, date),
            inner,
            end_token,
            vocabulary,
        })
    }

    /// Plain text, with whatever special tokens the tokenizer adds by default.
    pub fn encode(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encode_with(text, true, place)
    }

    /// Text to which nothing is added. A template writes its own start token, and a second one would harm the model.
    pub fn encode_bare(&self, text: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encode_with(text, false, place)
    }

    /// A conversation, up to the point where the reply goes on from `prefill`.
    pub fn encode_chat(&self, messages: &[Message], prefill: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.encode_bare(&(self.template.render(messages, true, place)? + prefill), place)
    }

    fn encode_with(&self, text: &str, add_special: bool, place: &dyn Display) -> Result<Vec<u32>> {
        const REMEDY: &str = "change the text, or check that tokenizer.json belongs to this model";
        let encoding = self.inner.encode_fast(text, add_special);
        let encoding =
            encoding.map_err(|cause| Error::input(place, format!("it cannot be tokenised: {cause}"), REMEDY))?;
        match encoding.get_ids().iter().find(|&&token| token as usize >= self.vocabulary) {
            None => Ok(encoding.get_ids().to_vec()),
            Some(token) => Err(Error::input(
                place,
                format!("it holds token {token}, but the model has only {}", self.vocabulary),
                REMEDY,
            )),
        }
    }

    /// The text of a reply, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        // Decoders replace what they cannot read; none of those that models use has a way to fail.
        self.inner.decode(tokens, true).unwrap_or_default()
    }

    pub fn decode_with_special(&self, tokens: &[u32]) -> String {
        self.inner.decode(tokens, false).unwrap_or_default()
    }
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
