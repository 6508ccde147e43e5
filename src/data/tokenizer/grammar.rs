//! The tokenizer as `llguidance` needs it: a trie of every token's bytes.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};

use super::base::Tokenizer;
use super::encoder::Encoder;
use super::encoder_input::EncoderInput;
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic;

struct GrammarTokenizer {
    encoder: Arc<Encoder>,
    trie: TokTrie,
}

impl TokenizerEnv for GrammarTokenizer {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Encodes bytes that a grammar forces, such as the key of a field, as they were encoded in training.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            match self.encoder.encode_continuation(EncoderInput::trusted(text), usize::MAX, &"") {
                // A normaliser may have changed the text, or the text may spell a special token.
                Ok(Some(tokens)) if self.trie.decode_raw(&tokens) == text.as_bytes() => tokens,
                _ => self.trie.greedy_tokenize(text.as_bytes()),
            }
        })
    }
}

impl Tokenizer {
    /// Returns what compiles grammars for this vocabulary. It is built once, which takes a fraction of a second.
    pub fn parser_factory(&self, location: &dyn Display) -> Result<&ParserFactory> {
        let build = || catch_panic(|| self.build_parser_factory()).unwrap_or_else(|| Err("it is malformed".to_owned()));
        self.template_cache.parser_factory.get_or_init(build).as_ref().map_err(|cause| {
            let problem = format!("replies cannot be kept to a schema with this model's tokenizer: {cause}");
            Error::input(location, problem, "use a model whose tokenizer is a BPE that covers all bytes")
        })
    }

    /// Returns the bytes of one token, which need not be whole characters.
    #[cfg(feature = "serve")]
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let text = self.token_text(token);
        if text.contains(char::REPLACEMENT_CHARACTER)
            && let Ok(factory) = self.parser_factory(&"")
        {
            return factory.tok_env().tok_trie().token(token).to_vec();
        }
        text.into_bytes()
    }

    fn build_parser_factory(&self) -> std::result::Result<ParserFactory, String> {
        let json = serde_json::to_value(&self.encoder.inner).map_err(|cause| cause.to_string())?;
        let mut token_bytes = token_bytes_from_tokenizer_json(&json).map_err(|cause| cause.to_string())?;
        token_bytes.resize(self.encoder.vocab_size, Vec::new());
        // A token that ends a reply is never part of its text, even if the tokenizer does not mark it as special.
        let stop_token_ids = self.stop_token_ids();
        for &token in &stop_token_ids {
            if let Some(bytes) = token_bytes.get_mut(token as usize) {
                *bytes = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<end{token}>").as_bytes()].concat();
            }
        }
        let eos_token_id = *stop_token_ids.first().ok_or("it has no end token")?;
        let trie = TokTrie::from(&TokRxInfo::new(token_bytes.len() as u32, eos_token_id), &token_bytes);
        let environment: TokEnv = Arc::new(GrammarTokenizer { encoder: Arc::clone(&self.encoder), trie });
        let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
        factory.quiet();
        Ok(factory)
    }
}
