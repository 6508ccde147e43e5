//! The content of `tokenizer_config.json`, and the special tokens that it names.

use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::util::error::Result;
use crate::util::files::{REDOWNLOAD_HELP, read_json};

/// The usual names of special tokens, in the order in which `transformers` gives new ones their ids.
pub const STANDARD_TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The entries of a `tokenizer_config.json` or a `special_tokens_map.json`.
#[derive(Default)]
pub struct TokenizerConfig {
    entries: Map<String, Value>,
}

/// A special token with the name under which templates know it, such as `bos_token`.
pub struct NamedToken<'a> {
    pub name: &'a str,
    pub token: AddedToken,
}

impl TokenizerConfig {
    /// Reads the file, or returns an empty config if the model has none.
    pub fn read(path: Option<&Path>) -> Result<Self> {
        match path {
            Some(path) => Ok(Self { entries: read_json(path, REDOWNLOAD_HELP)? }),
            None => Ok(Self::default()),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.get(key)
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key)?.as_bool()
    }

    /// Sets an entry, unless the config has it already, even as null.
    pub fn set_default(&mut self, key: &str, text: &str) {
        self.entries.entry(key).or_insert(text.into());
    }

    /// Merges in `special_tokens_map.json`. Its lists extend the config's, and its other entries replace the config's.
    pub fn merge_special_tokens_map(&mut self, special_tokens_map: Self) {
        for (key, value) in special_tokens_map.entries {
            match (self.entries.get_mut(&key), value) {
                (Some(Value::Array(tokens)), Value::Array(more_tokens)) => tokens.extend(more_tokens),
                (_, value) => _ = self.entries.insert(key, value),
            }
        }
    }

    /// Returns the tokens with standard names, then any other entries that end in `_token`, and then those in
    /// `extra_special_tokens` if that gives them names.
    pub fn named_tokens(&self) -> Vec<NamedToken<'_>> {
        let mut entries: Vec<(&String, &Value)> =
            STANDARD_TOKEN_NAMES.into_iter().filter_map(|name| self.entries.get_key_value(name)).collect();
        for (name, entry) in &self.entries {
            if name.ends_with("_token") && !STANDARD_TOKEN_NAMES.contains(&name.as_str()) {
                entries.push((name, entry));
            }
        }
        if let Some(Value::Object(extra_tokens)) = self.get("extra_special_tokens") {
            entries.extend(extra_tokens);
        }

        let mut named_tokens = Vec::new();
        for (name, entry) in entries {
            if let Some(token) = parse_token(entry, TokenKind::Special) {
                named_tokens.push(NamedToken { name, token: token.special(true) });
            }
        }
        named_tokens
    }

    /// Returns the named tokens, and then those in the first of the two lists of special tokens that is not empty.
    pub fn special_tokens(&self) -> Vec<AddedToken> {
        let mut tokens: Vec<AddedToken> = self.named_tokens().into_iter().map(|named| named.token).collect();
        for key in ["extra_special_tokens", "additional_special_tokens"] {
            if let Some(Value::Array(list)) = self.get(key)
                && !list.is_empty()
            {
                tokens.extend(list.iter().filter_map(|entry| parse_token(entry, TokenKind::Special)));
                break;
            }
        }
        tokens
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum TokenKind {
    Special,
    Ordinary,
}

/// Parses a token in a config, which is its text or an object with `content`. It is of the `default_kind` unless the
/// object has `special`.
pub fn parse_token(entry: &Value, default_kind: TokenKind) -> Option<AddedToken> {
    let content = entry.get("content").unwrap_or(entry).as_str()?;
    let flag = |name: &str| entry[name].as_bool();
    let is_special = flag("special").unwrap_or(default_kind == TokenKind::Special);
    let token = AddedToken::from(content, is_special)
        .normalized(flag("normalized").unwrap_or(!is_special))
        .single_word(flag("single_word").unwrap_or(false))
        .lstrip(flag("lstrip").unwrap_or(false))
        .rstrip(flag("rstrip").unwrap_or(false));
    Some(token)
}
