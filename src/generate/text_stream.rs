//! Decodes a reply while it grows, as `TextStreamer` does in `transformers`. Each token is decoded about once.

use super::decode_config::DecodeConfig;
use crate::data::Tokenizer;

#[derive(Clone, Default)]
pub struct TextStream {
    /// The text of all tokens but the `pending` ones.
    text: String,
    /// The last tokens, whose text ends in the middle of a character.
    pending: Vec<u32>,
    /// No stop string can begin within this many bytes of `text`.
    stable_len: usize,
}

impl TextStream {
    /// Takes the reply's next tokens, and returns the start of its text that no later token can change.
    ///
    /// Half a character, or what may yet become a stop string, is held back. So is all of a choice.
    pub fn push(&mut self, tokens: &[u32], config: &DecodeConfig, tokenizer: &Tokenizer) -> &str {
        if config.choices.is_some() {
            return "";
        }
        self.pending.extend(tokens);
        let decoded = config.decode_visible(tokenizer, &self.pending);
        if !decoded.ends_with(char::REPLACEMENT_CHARACTER) {
            self.text.push_str(&decoded);
            self.pending.clear();
        }
        for character in self.text[self.stable_len..].chars() {
            let rest = &self.text[self.stable_len..];
            if config.stop.iter().any(|stop| stop.starts_with(rest) || rest.starts_with(stop)) {
                break;
            }
            self.stable_len += character.len_utf8();
        }
        &self.text[..self.stable_len]
    }
}
