//! The settings of decoding: which tokens a reply may have, when it stops, and how its tokens become text.

use super::choice_trie::ChoiceTrie;
use super::constraint::{AllowedTokens, Constraint, MinNewTokens};
use super::json_grammar::{JsonGrammar, JsonMatcher};
use super::reply::{Completion, FinishReason, Reply};
use crate::adapter::value_heads::TransitionMask;
use crate::backend::SamplingParams;
use crate::data::Tokenizer;

/// The settings that hold for every request of one call, like the `GenerationConfig` of `transformers`.
#[derive(Default)]
pub struct DecodeConfig {
    pub sampling: SamplingParams,
    pub min_new_tokens: usize,
    /// A reply ends at the first of these strings, which is no part of its text.
    pub stop: Vec<String>,
    /// Tokens that end a reply as the model's end tokens do, and like them are no part of its text. They do not apply
    /// to choices.
    pub stop_token_ids: Vec<u32>,
    /// Whether special tokens are left out of a reply's text, where stop strings then do not find them.
    pub skip_special_tokens: bool,
    /// The special tokens that stay in the text all the same, because they mark thoughts or tool calls.
    pub markup_token_ids: Vec<u32>,
    /// If set, every reply is one of these labels.
    pub choices: Option<ChoiceTrie>,
    /// If set, a choice is cut to this many tokens and at stop strings, as a free reply would be. Otherwise it is
    /// whole.
    pub max_choice_tokens: Option<usize>,
    /// If set, every reply keeps to this grammar: it is JSON under a schema, or calls of tools.
    pub json: Option<JsonGrammar>,
    /// Whether JSON that reaches the limit on new tokens is left unfinished. Otherwise its text is closed.
    pub leaves_json_open: bool,
    /// ILQL's β: the factor with which the Q-values of an adapter's value heads are added to the logits.
    pub beta: f32,
    /// The tokens that may follow each token. They do not apply to choices.
    pub transitions: TransitionMask,
    /// Whether each completion is to carry its log-probability.
    pub with_log_probs: bool,
    /// If set, each completion carries the log-probability of every token, and of this many of the likeliest.
    pub top_log_probs: Option<usize>,
}

impl DecodeConfig {
    /// Returns the tokens that the constraints allow after `prompt` and the `reply` so far. `json` has read
    /// that reply, if there is a schema.
    pub(super) fn allowed_tokens(
        &self,
        prompt: &[u32],
        reply: &[u32],
        json: Option<&JsonMatcher>,
        eos_token_ids: &[u32],
    ) -> AllowedTokens {
        let min_new_tokens =
            MinNewTokens { min_new_tokens: self.min_new_tokens, eos_token_ids, stop_token_ids: &self.stop_token_ids };
        let constraints: &[&dyn Constraint] = match (&self.choices, json) {
            (Some(choices), _) => &[choices],
            (None, Some(json)) => &[json],
            (None, None) => &[&self.transitions, &min_new_tokens],
        };
        let mut allowed = AllowedTokens::default();
        for constraint in constraints {
            constraint.restrict(prompt, reply, &mut allowed);
        }
        allowed
    }

    /// Returns whether `token` ends a free reply.
    pub(super) fn is_stop_token(&self, token: u32, eos_token_ids: &[u32]) -> bool {
        eos_token_ids.contains(&token) || self.stop_token_ids.contains(&token)
    }

    /// Returns whether `reply` has just reached a stop string, or the token with which the chat template ends replies.
    pub fn should_stop(&self, tokenizer: &Tokenizer, reply: &[u32]) -> bool {
        if self.ends_with_terminator(tokenizer, reply) {
            return true;
        }
        // A visible token has at least one byte, so a new stop string lies within this many of the last ones.
        let Some(window) = self.stop.iter().map(|stop| stop.len() + 2).max() else {
            return false;
        };
        let newest_first = reply.iter().rev().copied().filter(|&token| self.is_visible(tokenizer, token));
        let mut last_tokens: Vec<u32> = newest_first.take(window).collect();
        last_tokens.reverse();
        self.find_stop_string(&tokenizer.decode(&last_tokens)).is_some()
    }

    /// Turns a finished completion into text.
    pub fn decode_reply(&self, tokenizer: &Tokenizer, eos_token_ids: &[u32], completion: Completion) -> Reply {
        let Completion { token_ids, finish_reason, .. } = completion;
        let Some(choices) = &self.choices else {
            let mut text_tokens = token_ids.clone();
            if let Some(json) = &self.json
                && finish_reason == FinishReason::Length
                && !self.leaves_json_open
            {
                text_tokens.extend(json.closing_tokens(&token_ids));
            }
            return Reply { text: self.free_text(tokenizer, eos_token_ids, &text_tokens), token_ids, finish_reason };
        };
        let mut reply = Reply { text: choices.label(&token_ids).to_owned(), token_ids, finish_reason };
        if let Some(max_tokens) = self.max_choice_tokens {
            self.truncate_choice(&mut reply, max_tokens, tokenizer);
        }
        reply
    }

    /// Returns a finished reply without the token that ended it, if one did.
    pub fn without_end_token<'a>(&self, tokenizer: &Tokenizer, eos_token_ids: &[u32], reply: &'a [u32]) -> &'a [u32] {
        match reply.split_last() {
            Some((&last, before_last))
                if self.is_stop_token(last, eos_token_ids) || self.ends_with_terminator(tokenizer, reply) =>
            {
                before_last
            }
            _ => reply,
        }
    }

    /// Returns the text of a reply that is no choice, without its end token and up to its first stop string.
    fn free_text(&self, tokenizer: &Tokenizer, eos_token_ids: &[u32], reply: &[u32]) -> String {
        let mut text = self.decode_visible(tokenizer, self.without_end_token(tokenizer, eos_token_ids, reply));
        if let Some(offset) = self.find_stop_string(&text) {
            text.truncate(offset);
        }
        text
    }

    fn truncate_choice(&self, reply: &mut Reply, max_tokens: usize, tokenizer: &Tokenizer) {
        // The end token is no part of the label, and needs no room.
        let label_len = reply.token_ids.len() - 1;
        if label_len > max_tokens {
            reply.token_ids.truncate(max_tokens);
            reply.text = self.decode_visible(tokenizer, &reply.token_ids).trim_start().to_owned();
            reply.finish_reason = FinishReason::Length;
        }
        if let Some(offset) = self.find_stop_string(&reply.text) {
            reply.text.truncate(offset);
            reply.finish_reason = FinishReason::Stop;
        }
    }

    /// Returns whether the last token is the one with which the chat template ends a reply. With an adapter's own
    /// template, that need not be among the model's end tokens.
    fn ends_with_terminator(&self, tokenizer: &Tokenizer, reply: &[u32]) -> bool {
        reply.len() > self.min_new_tokens
            && tokenizer.reply_terminator().is_some_and(|terminator| reply.last() == Some(&terminator.token))
    }

    /// Returns the byte offset of the first stop string in `text`.
    fn find_stop_string(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|stop| text.find(stop)).min()
    }

    fn is_visible(&self, tokenizer: &Tokenizer, token: u32) -> bool {
        !(self.skip_special_tokens && tokenizer.is_special(token)) || self.markup_token_ids.contains(&token)
    }

    pub(super) fn decode_visible(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
        let visible: Vec<u32> = tokens.iter().copied().filter(|&token| self.is_visible(tokenizer, token)).collect();
        tokenizer.decode(&visible)
    }
}
