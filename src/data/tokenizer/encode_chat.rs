//! Encodes prompts and replies through the chat template. A control token that a turn spells stays ordinary text.

use std::fmt::Display;

use super::base::Tokenizer;
use super::encoder::WINDOW_BYTES;
use super::encoder_input::EncoderInput;
use crate::data::chat_template::PLACEHOLDER;
use crate::data::conversation::Conversation;
use crate::util::error::{Error, Result};

impl Tokenizer {
    /// Encodes a conversation, the generation prompt, and the `prefill` from which the reply goes on. Special tokens in
    /// `prefill` become tokens.
    ///
    /// A prompt that is far too long for the model's context is an error. One that is only somewhat too long is
    /// returned, so that the caller can say by how much.
    pub fn encode_chat(&self, conversation: &Conversation, prefill: &str, location: &dyn Display) -> Result<Vec<u32>> {
        self.try_encode_chat(conversation, prefill, location)?.ok_or_else(|| self.too_long_error(location))
    }

    /// Encodes a prompt as [`Self::encode_chat`] does, but returns `None` for one that is far too long.
    pub fn try_encode_chat(
        &self,
        conversation: &Conversation,
        prefill: &str,
        location: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        self.encode_prompt_within(conversation, prefill, self.max_position_embeddings, location)
    }

    /// Encodes a prompt as [`Self::encode_chat`] does, but at any length, for a sample that may yet be truncated.
    pub fn encode_chat_unbounded(
        &self,
        conversation: &Conversation,
        prefill: &str,
        location: &dyn Display,
    ) -> Result<Vec<u32>> {
        Ok(self.encode_prompt_within(conversation, prefill, usize::MAX, location)?.unwrap_or_default())
    }

    /// Encodes a conversation whose last turn is left open, as `continue_final_message` does in `transformers`.
    pub fn encode_continued_chat(&self, conversation: &Conversation, location: &dyn Display) -> Result<Vec<u32>> {
        let render = |conversation: &Conversation| self.render_with_open_last_turn(conversation, location);
        let ids = self.encode_rendered(conversation, render, self.max_position_embeddings, location)?;
        ids.ok_or_else(|| self.too_long_error(location))
    }

    /// Returns the tokens that `reply` has where it follows `prompt`, which is rendered text. A control token that the
    /// reply spells stays ordinary text.
    pub fn encode_reply(&self, prompt: &str, reply: &str, location: &dyn Display) -> Result<Vec<u32>> {
        let text = [prompt, reply].concat();
        // The prompt's last control token may take in the whitespace after it, and must still count as the template's.
        let trusted_len = text.len() - reply.trim_start().len();
        let mut untrusted = vec![false; trusted_len];
        untrusted.resize(text.len(), true);
        let input = EncoderInput { text: &text, untrusted: &untrusted, control_ids: &self.control_tokens().ids };

        let ids = self.encoder.encode(input, location)?;
        let prompt_ids = self.encoder.encode(EncoderInput::trusted(prompt), location)?;
        if let Some(reply_ids) = ids.strip_prefix(prompt_ids.as_slice()) {
            return Ok(reply_ids.to_vec());
        }
        // A token spans both, but the model is given the prompt's tokens as they are.
        let reply_input = input.slice(prompt.len()..text.len());
        Ok(self.encoder.encode_continuation(reply_input, usize::MAX, location)?.unwrap_or_default())
    }

    /// Encodes a user's text with no template around it. A control token that it spells stays ordinary text.
    pub fn encode_untrusted(&self, text: &str, location: &dyn Display) -> Result<Vec<u32>> {
        let untrusted = vec![true; text.len()];
        self.encoder
            .encode(EncoderInput { text, untrusted: &untrusted, control_ids: &self.control_tokens().ids }, location)
    }

    fn encode_prompt_within(
        &self,
        conversation: &Conversation,
        prefill: &str,
        max_tokens: usize,
        location: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        let render = |conversation: &Conversation| Ok(self.template.render(conversation, true, location)? + prefill);
        self.encode_rendered(conversation, render, max_tokens, location)
    }

    /// Renders a conversation up to the end of its last turn's content.
    fn render_with_open_last_turn(&self, conversation: &Conversation, location: &dyn Display) -> Result<String> {
        let mut marked = conversation.clone();
        let Some(last) = marked.messages.last_mut() else {
            return Err(Error::input(location, "there is no turn to continue", "give at least one"));
        };
        // The space after the placeholder shows whether the template trims the turn.
        last.content.push_str(PLACEHOLDER);
        last.content.push(' ');
        let rendered = self.template.render(&marked, false, location)?;
        let Some((before, after)) = rendered.rsplit_once(PLACEHOLDER) else {
            return Err(self.template.omitted_turn_error(conversation, conversation.messages.len() - 1, location));
        };
        let template_trims = !after.starts_with(' ');
        Ok(if template_trims { before.trim_end() } else { before }.to_owned())
    }

    /// Encodes what `render` makes of a conversation. Returns `None` if that has far more than `max_tokens`.
    fn encode_rendered(
        &self,
        conversation: &Conversation,
        render: impl Fn(&Conversation) -> Result<String>,
        max_tokens: usize,
        location: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        let text = render(conversation)?;
        // Encoding a control token as text only adds to the count, so a text that is too long without that need not be
        // searched for them.
        let may_be_too_long = text.len() > WINDOW_BYTES.max(max_tokens);
        if may_be_too_long && self.encoder.is_far_too_long(EncoderInput::trusted(&text), max_tokens) {
            return Ok(None);
        }
        let control_tokens = self.control_tokens();
        let untrusted = control_tokens.untrusted_mask(conversation, &text, render, location)?;
        let input = EncoderInput { text: &text, untrusted: &untrusted, control_ids: &control_tokens.ids };
        self.encoder.encode_within(input, max_tokens, location)
    }
}
