//! What a reply may be, and how its tokens become text.

use super::{ChoiceTrie, Completion, FinishReason, Reply, SamplingParams};
use crate::adapter::value_heads::TransitionMask;
use crate::data::Tokenizer;

/// What holds for every request of one call.
#[derive(Default)]
pub struct DecodeConfig {
    pub sampling: SamplingParams,
    pub min_new_tokens: usize,
    pub stop: Vec<String>,
    /// Tokens that end a reply as the model's end tokens do, and like them are no part of its text. They do not bind choices.
    pub stop_token_ids: Vec<u32>,
    /// Whether special tokens are left out of a reply's text, where stop strings then do not find them.
    pub skip_special_tokens: bool,
    pub choices: Option<ChoiceTrie>,
    /// If set, a choice is cut to so many tokens and at stop strings, as a free reply would be. Otherwise it is whole.
    pub max_choice_tokens: Option<usize>,
    /// The factor with which an overlay's value heads are added to the logits.
    pub beta: f32,
    /// They do not bind choices.
    pub transitions: TransitionMask,
    /// Whether greedy replies should know their log-probability.
    pub with_log_probs: bool,
}

impl DecodeConfig {
    fn first_stop(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|stop| text.find(stop)).min()
    }

    fn is_shown(&self, tokenizer: &Tokenizer, token: u32) -> bool {
        !(self.skip_special_tokens && tokenizer.is_special(token))
    }

    fn text(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
        let shown = tokens.iter().copied().filter(|&token| self.is_shown(tokenizer, token));
        tokenizer.decode(&Vec::from_iter(shown))
    }

    /// Whether the last token is the one with which the template closes a reply. With an adapter's own template, that need
    /// not be among the model's end tokens.
    fn is_closed(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> bool {
        let closing = tokenizer.reply_terminator().filter(|_| tokens.len() > self.min_new_tokens);
        closing.is_some_and(|closing| tokens.last() == Some(&closing.token))
    }

    /// Whether a reply has just reached a stop string, or has been closed as its template closes replies.
    pub fn should_stop(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> bool {
        if self.is_closed(tokenizer, tokens) {
            return true;
        }
        // A token that is shown has at least one byte, so a new stop string lies within this many of the last ones.
        let Some(window) = self.stop.iter().map(|stop| stop.len() + 2).max() else { return false };
        let shown = tokens.iter().rev().copied().filter(|&token| self.is_shown(tokenizer, token));
        let mut latest = Vec::from_iter(shown.take(window));
        latest.reverse();
        self.first_stop(&tokenizer.decode(&latest)).is_some()
    }

    pub fn decode_reply(
        &self,
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        Completion { mut token_ids, mut finish_reason, .. }: Completion,
    ) -> Reply {
        let text = match &self.choices {
            Some(choices) => {
                let mut label = choices.label(&token_ids).to_owned();
                if let Some(most) = self.max_choice_tokens {
                    // The end token is no part of the label, and needs no room.
                    if token_ids.len() - 1 > most {
                        token_ids.truncate(most);
                        label = self.text(tokenizer, &token_ids).trim_start().to_owned();
                        finish_reason = FinishReason::Length;
                    }
                    if let Some(at) = self.first_stop(&label) {
                        label.truncate(at);
                        finish_reason = FinishReason::Stop;
                    }
                }
                label
            }
            None => {
                let is_end = |token| end_tokens.contains(token) || self.stop_token_ids.contains(token);
                let ended = token_ids.last().is_some_and(is_end) || self.is_closed(tokenizer, &token_ids);
                let mut text = self.text(tokenizer, &token_ids[..token_ids.len() - usize::from(ended)]);
                text.truncate(self.first_stop(&text).unwrap_or(text.len()));
                text
            }
        };
        Reply { text, token_ids, finish_reason }
    }

    /// The start of an unfinished reply's text that no later token can change. Half a character, or what may yet become
    /// a stop string, is held back.
    pub fn stable_prefix(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
        let text = if self.choices.is_some() { String::new() } else { self.text(tokenizer, tokens) };
        let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let is_open = |&(at, _): &(usize, char)| {
            self.stop.iter().any(|stop| stop.starts_with(&text[at..]) || text[at..].starts_with(stop))
        };
        text[..text.char_indices().find(is_open).map_or(text.len(), |(at, _)| at)].to_owned()
    }
}
