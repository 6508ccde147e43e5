//! Encodes text without a chat template. A special token that such text spells becomes that token.

use std::fmt::Display;

use super::base::{SpecialAffixes, Tokenizer};
use super::encoder_input::EncoderInput;
use crate::data::conversation::Message;
use crate::data::sample::Sample;
use crate::util::error::Result;

impl Tokenizer {
    /// Encodes a raw prompt or a text to score, with whatever special tokens the tokenizer adds by default.
    ///
    /// A text that is far too long for the model's context is an error.
    pub fn encode(&self, text: &str, location: &dyn Display) -> Result<Vec<u32>> {
        let SpecialAffixes { prefix, suffix } = &self.special_affixes;
        self.encoder.check_ids(prefix, location)?;
        self.encoder.check_ids(suffix, location)?;
        let ids = self.encoder.encode_within(EncoderInput::trusted(text), self.max_position_embeddings, location)?;
        let ids = ids.ok_or_else(|| self.too_long_error(location))?;
        Ok([&prefix[..], &ids, suffix].concat())
    }

    /// Encodes a text of any length, as `add_special_tokens=False` does in `transformers`.
    pub fn encode_without_special_tokens(&self, text: &str, location: &dyn Display) -> Result<Vec<u32>> {
        self.encoder.encode(EncoderInput::trusted(text), location)
    }

    /// Encodes a text of any length to train on. It gets the tokenizer's start token and an end token, unless it has
    /// them.
    pub fn encode_document(&self, text: &str, location: &dyn Display) -> Result<Vec<u32>> {
        let mut ids = self.encode_without_special_tokens(text, location)?;
        let prefix = &self.special_affixes.prefix;
        if !ids.starts_with(prefix) {
            self.encoder.check_ids(prefix, location)?;
            ids.splice(0..0, prefix.iter().copied());
        }

        // A text that went through a template may have a line break after its end token, which is cut off.
        let stop_ids = self.stop_token_ids();
        let is_whitespace = |id: u32| self.decode(&[id]).trim().is_empty();
        if let Some(last) = ids.iter().rposition(|id| stop_ids.contains(id) || !is_whitespace(*id))
            && last > 0
            && stop_ids.contains(&ids[last])
        {
            ids.truncate(last + 1);
        } else if let Some(eos_id) = self.eos_token_id.or(stop_ids.first().copied()) {
            ids.push(eos_id);
        }
        Ok(ids)
    }

    /// Encodes turns end to end, without a template, with the replies as the targets.
    ///
    /// No token spans two turns, so a reply has the tokens that a model would generate for it. With `add_bos`, or if
    /// there is no prompt, a start token comes first even if the tokenizer would add none. Turns without a reply are a
    /// prompt, and are an error if they are far too long for the model's context.
    pub fn encode_raw(&self, turns: &[Message], add_bos: bool, location: &dyn Display) -> Result<Sample> {
        self.try_encode_raw(turns, add_bos, location)?.ok_or_else(|| self.too_long_error(location))
    }

    /// Encodes turns as [`Self::encode_raw`] does, but returns `None` for a prompt that is far too long.
    pub fn try_encode_raw(&self, turns: &[Message], add_bos: bool, location: &dyn Display) -> Result<Option<Sample>> {
        let has_reply = turns.iter().any(Message::is_trained_reply);
        let max_tokens = if has_reply { usize::MAX } else { self.max_position_embeddings };
        let mut tokens = Vec::new();
        let mut loss_mask = Vec::new();
        for turn in turns {
            let input = EncoderInput::trusted(&turn.content);
            let tokens_left = max_tokens.saturating_sub(tokens.len());
            let turn_tokens = if tokens.is_empty() {
                self.encoder.encode_within(input, tokens_left, location)?
            } else {
                self.encoder.encode_continuation(input, tokens_left, location)?
            };
            let Some(turn_tokens) = turn_tokens else { return Ok(None) };
            tokens.extend(turn_tokens);
            loss_mask.resize(tokens.len(), turn.is_trained_reply());
        }

        let has_prompt = turns.first().is_some_and(|first| !first.is_trained_reply() && !first.content.is_empty());
        let needs_start = add_bos || self.always_add_bos || !has_prompt;
        let start_id = if needs_start { self.bos_or_eos_id } else { self.bos_token_id };
        if let Some(start_id) = start_id
            && tokens.first() != Some(&start_id)
        {
            tokens.insert(0, start_id);
            loss_mask.insert(0, false);
        }
        Ok(Some(Sample::new(tokens, loss_mask)))
    }

    /// Returns the one token that `text` encodes to, or else the token that the vocabulary lists under `text`.
    pub fn single_token_id(&self, text: &str) -> Option<u32> {
        if let Ok(ids) = self.encode_without_special_tokens(text, &"")
            && let [id] = ids[..]
        {
            return Some(id);
        }
        self.encoder.inner.token_to_id(text).filter(|&id| (id as usize) < self.encoder.vocab_size)
    }
}
