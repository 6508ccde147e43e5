//! Encodes a whole conversation for training, with its loss mask.

use std::fmt::Display;
use std::ops::Range;

use super::base::Tokenizer;
use super::encoder_input::EncoderInput;
use crate::data::conversation::{Conversation, Message};
use crate::data::sample::Sample;
use crate::util::error::Result;

/// What a chat template got wrong in a conversation, for the caller to warn about.
#[derive(Default)]
pub struct TemplateIssues {
    /// Whether some trained reply is not closed by an end token.
    pub lacks_end_token: bool,
    /// The index of the first turn of which some text was left out.
    pub omitted_turn: Option<usize>,
}

impl Tokenizer {
    /// Encodes a conversation of any length as a training sample.
    ///
    /// With `mask_prompt` the targets are the replies that are not masked, each with the end token that closes it.
    /// Without it they are everything but the masked turns. `extra_stop_ids` count as end tokens beside the
    /// tokenizer's.
    pub fn encode_sample(
        &self,
        conversation: &Conversation,
        mask_prompt: bool,
        extra_stop_ids: &[u32],
        location: &dyn Display,
    ) -> Result<(Sample, TemplateIssues)> {
        let encoded = self.encode_with_offsets(conversation, location)?;
        let stop_ids = [extra_stop_ids, &self.stop_token_ids()].concat();
        let text_before_end = self.reply_terminator().map_or("", |terminator| &terminator.text_before);

        // The mask starts with one value everywhere, so only the turns that may differ from it have to be located.
        let mut loss_mask = vec![!mask_prompt; encoded.ids.len()];
        let needs_span = |message: &Message| if message.is_masked { !mask_prompt } else { message.role == "assistant" };
        let messages = &conversation.messages;
        let turns: Vec<usize> = (0..messages.len()).filter(|&turn| needs_span(&messages[turn])).collect();
        let (spans, omitted_turn) =
            match self.template_cache.frames.turn_spans(&self.template, conversation, &encoded.text) {
                Some(all_spans) => (turns.iter().map(|&turn| all_spans[turn].clone()).collect(), None),
                None => (
                    self.template.turn_spans(conversation, &turns, &encoded.text, location)?,
                    conversation.first_omitted_turn(&encoded.text),
                ),
            };

        let mut lacks_end_token = false;
        for (&turn, span) in turns.iter().zip(&spans) {
            let is_trained = !messages[turn].is_masked;
            let mut positions = encoded.positions_in(span);
            match encoded.end_token_position(span, text_before_end, &stop_ids) {
                Some(end_position) => positions.end = end_position + 1,
                None => lacks_end_token |= is_trained,
            }
            loss_mask[positions].fill(is_trained);
        }
        let issues = TemplateIssues { lacks_end_token, omitted_turn };
        Ok((Sample::new(encoded.ids, loss_mask), issues))
    }

    fn encode_with_offsets(&self, conversation: &Conversation, location: &dyn Display) -> Result<EncodedText> {
        let render = |conversation: &Conversation| self.template.render(conversation, false, location);
        let text = render(conversation)?;
        let control_tokens = self.control_tokens();
        let untrusted = control_tokens.untrusted_mask(conversation, &text, render, location)?;
        let input = EncoderInput { text: &text, untrusted: &untrusted, control_ids: &control_tokens.ids };
        let mut ids = Vec::with_capacity(text.len() / 4);
        let mut offsets = Vec::with_capacity(text.len() / 4);
        self.encoder.for_each_token(input, usize::MAX, location, |token| {
            ids.push(token.id);
            offsets.push(token.bytes.start as u32..token.bytes.end as u32);
        })?;
        Ok(EncodedText { text, ids, offsets })
    }
}

/// A rendered conversation and its tokens.
struct EncodedText {
    text: String,
    ids: Vec<u32>,
    /// The bytes of `text` that each token covers. The limit on a rendered text lets them fit in `u32`.
    offsets: Vec<Range<u32>>,
}

impl EncodedText {
    /// Returns the positions of the tokens that cover any byte of `span`.
    fn positions_in(&self, span: &Range<usize>) -> Range<usize> {
        let first = self.offsets.partition_point(|token| token.end as usize <= span.start);
        let count = self.offsets[first..].partition_point(|token| (token.start as usize) < span.end);
        first..first + count
    }

    fn is_whitespace(&self, position: usize) -> bool {
        let bytes = &self.offsets[position];
        self.text.get(bytes.start as usize..bytes.end as usize).is_some_and(|text| text.trim().is_empty())
    }

    /// Returns the position of the end token that closes the turn in `span`.
    ///
    /// That is the first token after the span, apart from the template's `text_before_end` and whitespace, or else the
    /// span's own last token.
    fn end_token_position(&self, span: &Range<usize>, text_before_end: &str, stop_ids: &[u32]) -> Option<usize> {
        let is_stop = |position: usize| stop_ids.contains(&self.ids[position]);
        let skipped_bytes =
            if self.text[span.end..].starts_with(text_before_end) { text_before_end.trim_end().len() } else { 0 };
        let first_after = self.positions_in(&(span.start..span.end + skipped_bytes)).end;
        for position in first_after..self.ids.len() {
            if is_stop(position) {
                return Some(position);
            }
            if !self.is_whitespace(position) {
                break;
            }
        }
        self.positions_in(span).next_back().filter(|&last| is_stop(last))
    }
}
