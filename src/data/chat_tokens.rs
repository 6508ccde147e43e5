//! A conversation as tokens, in which the text of a turn stays text.

use std::fmt::Display;
use std::ops::Range;

use super::chat::STAND_IN;
use super::encoder::{Text, WINDOW_BYTES};
use super::{Conversation, Message, Sample, Tokenizer};
use crate::util::error::{Error, Result};

/// What a template got wrong in a conversation.
#[derive(Default)]
pub struct TemplateIssues {
    /// A trained reply has no end token.
    pub lacks_end_token: bool,
    /// The first turn of which some text was left out.
    pub omitted_turn: Option<usize>,
}

/// How a template closes a reply.
pub struct ReplyTerminator {
    pub token: u32,
    /// What it writes between the reply and that token, which is mostly nothing.
    pub text_before: String,
}

impl Tokenizer {
    /// A conversation, up to the point where the reply goes on from `prefill`. Special tokens in `prefill` are tokens.
    ///
    /// One that is far too long for the model's context is refused. One that is only somewhat too long is returned, so
    /// that the caller can say by how much.
    pub fn encode_chat(&self, conversation: &Conversation, prefill: &str, place: &dyn Display) -> Result<Vec<u32>> {
        self.try_encode_chat(conversation, prefill, place)?.ok_or_else(|| self.too_long(place))
    }

    /// [`Self::encode_chat`], with `None` in place of the refusal of a conversation that is too long.
    pub fn try_encode_chat(
        &self,
        conversation: &Conversation,
        prefill: &str,
        place: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        let render = |conversation: &Conversation| Ok(self.template.render(conversation, true, place)? + prefill);
        self.encode_rendered(conversation, render, self.context, place)
    }

    /// [`Self::encode_chat`] at any length, for the prompt of a sample that may yet be cut.
    pub fn encode_chat_unbounded(
        &self,
        conversation: &Conversation,
        prefill: &str,
        place: &dyn Display,
    ) -> Result<Vec<u32>> {
        let render = |conversation: &Conversation| Ok(self.template.render(conversation, true, place)? + prefill);
        Ok(self.encode_rendered(conversation, render, usize::MAX, place)?.unwrap_or_default())
    }

    /// A conversation whose last turn is left open, as with `continue_final_message` in `transformers`.
    pub fn encode_continued_chat(&self, conversation: &Conversation, place: &dyn Display) -> Result<Vec<u32>> {
        let render = |conversation: &Conversation| {
            let mut marked = conversation.clone();
            let Some(last) = marked.messages.last_mut() else {
                return Err(Error::input(place, "there is no turn to continue", "give at least one"));
            };
            // The space shows whether the template trims the turn.
            last.content += STAND_IN;
            last.content.push(' ');
            let text = self.template.render(&marked, false, place)?;
            match text.rsplit_once(STAND_IN) {
                Some((open, rest)) if rest.starts_with(' ') => Ok(open.to_owned()),
                Some((open, _)) => Ok(open.trim_end().to_owned()),
                None => Err(self.template.leaves_out(conversation, conversation.messages.len() - 1, place)),
            }
        };
        self.encode_rendered(conversation, render, self.context, place)?.ok_or_else(|| self.too_long(place))
    }

    fn encode_rendered(
        &self,
        conversation: &Conversation,
        render: impl Fn(&Conversation) -> Result<String>,
        limit: usize,
        place: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        let string = render(conversation)?;
        // Typed control tokens only add to the count, so a text that is too long need not be searched for them.
        let may_be_too_long = string.len() > WINDOW_BYTES.max(limit);
        if may_be_too_long && !self.encoder.read(Text::raw(&string), limit, &"", |_| ()).unwrap_or(true) {
            return Ok(None);
        }
        let controls = self.controls();
        let typed = controls.typed(conversation, &string, render, place)?;
        self.encoder.ids_within(Text { string: &string, typed: &typed, control_tokens: &controls.ids }, limit, place)
    }

    /// The tokens of `reply` where it follows `prompt`, which is rendered text. Control tokens in the reply are text.
    pub fn encode_reply(&self, prompt: &str, reply: &str, place: &dyn Display) -> Result<Vec<u32>> {
        // The last token of the prompt may take in the whitespace after it, and is no less a token for that.
        let mut typed = vec![false; prompt.len() + reply.len() - reply.trim_start().len()];
        typed.resize(prompt.len() + reply.len(), true);
        let string = [prompt, reply].concat();
        let whole = Text { string: &string, typed: &typed, control_tokens: &self.controls().ids };
        if let Some(own) =
            self.encoder.ids(whole, place)?.strip_prefix(&self.encode_without_special_tokens(prompt, place)?[..])
        {
            return Ok(own.to_vec());
        }
        // A token spans both, but the model is given the prompt's tokens as they are.
        let alone = Text { string: reply, typed: &typed[prompt.len()..], ..whole };
        Ok(self.continuation(alone, usize::MAX, place)?.unwrap_or_default())
    }

    /// A whole conversation, in which each reply is trained with the end token that closes it. Without `mask_prompt` so
    /// is everything but masked turns.
    pub fn encode_sample(
        &self,
        conversation: &Conversation,
        mask_prompt: bool,
        end_tokens: &[u32],
        place: &dyn Display,
    ) -> Result<(Sample, TemplateIssues)> {
        let render = |conversation: &Conversation| self.template.render(conversation, false, place);
        let string = render(conversation)?;
        let controls = self.controls();
        let typed = controls.typed(conversation, &string, render, place)?;
        let mut rendered = Rendered { text: &string, tokens: Vec::new(), offsets: Vec::new() };
        let text = Text { string: &string, typed: &typed, control_tokens: &controls.ids };
        self.encoder.read(text, usize::MAX, place, |token| {
            rendered.tokens.push(token.id);
            rendered.offsets.push(token.bytes.start as u32..token.bytes.end as u32);
        })?;

        let differs_from_rest = |turn: &Message| if turn.is_masked { !mask_prompt } else { turn.role == "assistant" };
        let messages = &conversation.messages;
        let turns = Vec::from_iter((0..messages.len()).filter(|&index| differs_from_rest(&messages[index])));
        let end_tokens = [end_tokens, &self.stop_token_ids()].concat();
        let gap = self.reply_terminator().map_or("", |closing| &closing.text_before);
        let mut trained = vec![!mask_prompt; rendered.tokens.len()];
        let mut is_endless = false;
        for (&index, bytes) in turns.iter().zip(self.template.locate_all(conversation, &turns, &string, place)?) {
            let own = rendered.tokens_of(&bytes);
            let end_token = rendered.end_token_of(&bytes, gap, &end_tokens);
            trained[own.start..end_token.map_or(own.end, |token| token + 1)].fill(!messages[index].is_masked);
            is_endless |= end_token.is_none() && !messages[index].is_masked;
        }
        let flaws = TemplateIssues { lacks_end_token: is_endless, omitted_turn: conversation.first_unshown(&string) };
        Ok((Sample::new(rendered.tokens, trained), flaws))
    }

    /// The first special token or end token that the template writes after a reply.
    pub(super) fn find_closing(&self) -> Option<ReplyTerminator> {
        /// Room for any closing.
        const TAIL_BYTES: usize = 256;
        let turns = vec![Message::new("user", "a"), Message::new("assistant", STAND_IN)];
        let text = self.template.render(&turns.into(), false, &"").ok()?;
        let (_, tail) = text.split_once(STAND_IN)?;
        let tail = &tail[..tail.floor_char_boundary(TAIL_BYTES)];
        let tokens = self.encode_without_special_tokens(tail, &"").ok()?;
        let &token = tokens.iter().find(|&token| self.is_special(*token) || self.own_end_tokens.contains(token))?;
        let added = self.encoder.library.get_added_vocabulary().get_added_tokens_decoder().get(&token);
        let spelling = added.map_or_else(|| self.decode(&[token]), |added| added.content.clone());
        let (gap, _) = tail.split_once(&spelling)?;
        let takes_in_whitespace = added.is_some_and(|added| added.lstrip);
        Some(ReplyTerminator { token, text_before: if takes_in_whitespace { gap.trim_end() } else { gap }.to_owned() })
    }
}

/// A conversation as text and as tokens.
struct Rendered<'a> {
    text: &'a str,
    tokens: Vec<u32>,
    /// The bytes of each token. The limit on a rendering keeps them small.
    offsets: Vec<Range<u32>>,
}

impl Rendered<'_> {
    /// The positions of the tokens that have any of these `bytes`.
    fn tokens_of(&self, bytes: &Range<usize>) -> Range<usize> {
        let first = self.offsets.partition_point(|token| token.end as usize <= bytes.start);
        first..first + self.offsets[first..].partition_point(|token| (token.start as usize) < bytes.end)
    }

    fn is_blank(&self, position: usize) -> bool {
        let bytes = &self.offsets[position];
        self.text.get(bytes.start as usize..bytes.end as usize).is_some_and(|text| text.trim().is_empty())
    }

    /// The position of the end token that closes the reply in these `bytes`. The template's `gap` may stand before it.
    fn end_token_of(&self, bytes: &Range<usize>, gap: &str, end_tokens: &[u32]) -> Option<usize> {
        let own = self.tokens_of(bytes);
        let gap_bytes = if self.text[bytes.end..].starts_with(gap) { gap.trim_end().len() } else { 0 };
        let after_gap = self.tokens_of(&(bytes.start..bytes.end + gap_bytes)).end;
        let is_end = |position: &usize| end_tokens.contains(&self.tokens[*position]);
        let next = (after_gap..self.tokens.len()).find(|position| is_end(position) || !self.is_blank(*position));
        next.filter(is_end).or(own.last().filter(is_end))
    }
}
