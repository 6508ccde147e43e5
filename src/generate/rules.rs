//! What a reply may be, and how its tokens become text.

use super::{Choices, Completion, Reply, Sampling};
use crate::adapter::critic::Transitions;
use crate::data::Tokenizer;

/// What holds for every request of one call.
#[derive(Default)]
pub struct Rules {
    pub sampling: Sampling,
    pub min_new_tokens: usize,
    pub stop: Vec<String>,
    pub choices: Option<Choices>,
    /// The factor with which an overlay's value heads are added to the logits.
    pub beta: f32,
    /// They do not bind choices.
    pub transitions: Transitions,
    /// Whether greedy replies should know their log-probability.
    pub with_log_probs: bool,
}

impl Rules {
    fn first_stop(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|stop| text.find(stop)).min()
    }

    /// Whether a reply has just reached a stop string.
    pub fn stops(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> bool {
        // A token has at least one byte, so a new stop string lies within this many of the last ones.
        let window = self.stop.iter().map(|stop| stop.len() + 2).max();
        window.is_some_and(|window| {
            self.first_stop(&tokenizer.decode(&tokens[tokens.len().saturating_sub(window)..])).is_some()
        })
    }

    pub fn reply(
        &self,
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        Completion { token_ids, finish_reason, .. }: Completion,
    ) -> Reply {
        let text = match &self.choices {
            Some(choices) => choices.label(&token_ids).to_owned(),
            None => {
                let ended = token_ids.last().is_some_and(|last| end_tokens.contains(last));
                let mut text = tokenizer.decode(&token_ids[..token_ids.len() - usize::from(ended)]);
                text.truncate(self.first_stop(&text).unwrap_or(text.len()));
                text
            }
        };
        Reply { text, token_ids, finish_reason }
    }

    /// The start of an unfinished reply's text that no later token can change. Half a character, or what may yet become
    /// a stop string, is held back.
    pub fn settled(&self, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
        let text = if self.choices.is_some() { String::new() } else { tokenizer.decode(tokens) };
        let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let is_open = |&(at, _): &(usize, char)| {
            self.stop.iter().any(|stop| stop.starts_with(&text[at..]) || text[at..].starts_with(stop))
        };
        text[..text.char_indices().find(is_open).map_or(text.len(), |(at, _)| at)].to_owned()
    }
}
