//! The constraint that a reply is JSON under a schema, or calls tools with such JSON. `llguidance` computes the tokens
//! that may come next.
//!
//! Tokens that the schema forces, such as those of a key, cost no decoding step and have no gradient.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::Matcher;

use super::assistant_format::AssistantFormat;
use super::constraint::{AllowedTokens, Constraint};
use super::json_schema::compile;
use super::reply_rules::ReplyRules;
use super::target_tokens::TargetToken;
use crate::data::Tokenizer;
use crate::util::error::Result;

/// The most tokens that are added to close a reply that was cut off.
const MAX_CLOSING_TOKENS: usize = 4096;
/// The first bytes of the tokens that bring a value to its end soonest, the best first.
const CLOSING_BYTES: &[u8] = b"]}\",n0f";
const CLOSING_BYTES_IN_STRING: &[u8] = b"\"";

/// [`ReplyRules`], compiled for one model's tokens.
pub struct JsonGrammar {
    start: Mutex<Matcher>,
    end_token: u32,
}

/// The state of one reply under a [`JsonGrammar`].
pub(super) struct JsonMatcher {
    matcher: Matcher,
    end_token: u32,
    /// The tokens that may come next, in ascending order. There are none if the matcher has failed.
    allowed: Vec<u32>,
}

impl JsonGrammar {
    /// Compiles the grammar of replies in a chat that follow `prefill`, or a raw prompt if that is `None`.
    pub fn new(
        rules: &ReplyRules,
        prefill: Option<&str>,
        tokenizer: &Tokenizer,
        eos_token_ids: &[u32],
        location: &str,
    ) -> Result<Self> {
        let format = AssistantFormat::new(prefill, tokenizer, eos_token_ids, location)?;
        let factory = tokenizer.parser_factory(&location)?;
        let start = compile(rules.to_lark(&format, tokenizer, location)?, factory, &location)?;
        Ok(Self { start: Mutex::new(start), end_token: format.end_token })
    }

    pub(super) fn matcher(&self) -> JsonMatcher {
        let matcher = self.start.lock().unwrap_or_else(PoisonError::into_inner).deep_clone();
        let mut matcher = JsonMatcher { matcher, end_token: self.end_token, allowed: Vec::new() };
        matcher.update_allowed();
        matcher
    }

    /// Returns the tokens that make valid JSON of a `reply` that was cut off, without the end token.
    ///
    /// Open strings and lists end at once, and a field that is still required gets an empty value. There are
    /// no tokens if that leads to no end, as under some patterns.
    pub(super) fn closing_tokens(&self, reply: &[u32]) -> Vec<u32> {
        let mut state = self.matcher();
        let Ok(environment) = state.matcher.tok_env() else { return Vec::new() };
        if state.matcher.consume_tokens(reply).is_err() {
            return Vec::new();
        }
        state.update_allowed();
        let trie = environment.tok_trie();
        let mut tokens = Vec::new();
        while !state.allowed.contains(&self.end_token) {
            let is_in_string = state.allowed.len() > trie.vocab_size() / 4;
            let closing_bytes = if is_in_string { CLOSING_BYTES_IN_STRING } else { CLOSING_BYTES };
            let soonest = state.allowed.iter().min_by_key(|&&token| {
                let bytes = trie.token(token);
                let rank = closing_bytes.iter().position(|byte| Some(byte) == bytes.trim_ascii_start().first());
                (rank.unwrap_or(usize::MAX), bytes.len())
            });
            let Some(&token) = soonest.filter(|_| tokens.len() < MAX_CLOSING_TOKENS) else { return Vec::new() };
            tokens.push(token);
            state.advance(token);
        }
        tokens
    }

    /// Returns the tokens at which the model had a choice, in the reply that begins at `reply_start` of `tokens`.
    ///
    /// Within a string nearly all tokens are allowed, so equal sets are shared through `known_sets`.
    pub fn target_tokens(
        &self,
        tokens: &[u32],
        reply_start: usize,
        known_sets: &mut HashSet<Arc<[u32]>>,
    ) -> Vec<TargetToken> {
        let mut state = self.matcher();
        let mut targets = Vec::new();
        for (position, &token) in tokens.iter().enumerate().skip(reply_start) {
            if state.allowed.len() > 1 {
                let allowed = known_sets.get(&state.allowed[..]).cloned().unwrap_or_else(|| state.allowed[..].into());
                known_sets.insert(Arc::clone(&allowed));
                targets.push(TargetToken { position, target: token, allowed });
            }
            state.advance(token);
        }
        targets
    }
}

impl JsonMatcher {
    /// Takes the next token of the reply, which must be allowed.
    pub fn advance(&mut self, token: u32) {
        if token != self.end_token && self.matcher.consume_token(token).is_ok() {
            self.update_allowed();
        } else {
            self.allowed.clear();
        }
    }

    /// Returns the next token, if the schema leaves no other.
    pub fn forced_token(&self) -> Option<u32> {
        match self.allowed[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    pub fn is_end_token(&self, token: u32) -> bool {
        token == self.end_token
    }

    /// Returns why no token is allowed, if that is so.
    pub fn failure(&self) -> Option<String> {
        if !self.allowed.is_empty() {
            return None;
        }
        let message = self.matcher.get_error().unwrap_or_else(|| "no token fits".to_owned());
        Some(message.lines().next().unwrap_or_default().to_owned())
    }

    fn update_allowed(&mut self) {
        let (Ok(mut mask), Ok(environment)) = (self.matcher.compute_mask_or_eos(), self.matcher.tok_env()) else {
            return self.allowed.clear();
        };
        // The chat template may end a reply with another token than the one that `llguidance` was told of.
        let eos_token = environment.eos_token();
        if mask.is_allowed(eos_token) {
            mask.disallow_token(eos_token);
            mask.allow_token(self.end_token);
        }
        self.allowed = mask.to_list();
    }
}

/// Only a token that leads on to a valid value may come next.
impl Constraint for JsonMatcher {
    fn restrict(&self, _prompt: &[u32], _reply: &[u32], allowed: &mut AllowedTokens) {
        allowed.keep_only(self.allowed.clone());
    }
}
