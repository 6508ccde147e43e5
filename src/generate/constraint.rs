//! Constrained decoding: which tokens may come next.
//!
//! The constraints are a trie of labels (`choice_trie`), a JSON schema (`json_grammar`), a transition mask
//! (`transitions`) and [`MinNewTokens`]. `DecodeConfig::allowed_tokens` applies those that a request has.

use super::token_log_probs::ScoredToken;
use crate::backend::AllowedColumns;

/// A rule on the next token of a reply, like a `LogitsProcessor` of `transformers` that only masks.
pub(super) trait Constraint {
    /// Narrows `allowed` to the tokens that may follow `prompt` and the `reply` so far.
    fn restrict(&self, prompt: &[u32], reply: &[u32], allowed: &mut AllowedTokens);
}

/// A set of tokens. By default it is the whole vocabulary.
pub(super) enum AllowedTokens {
    AllExcept(Vec<u32>),
    /// These tokens are sorted, and none is repeated.
    Only(Vec<u32>),
}

impl Default for AllowedTokens {
    fn default() -> Self {
        Self::AllExcept(Vec::new())
    }
}

impl AllowedTokens {
    /// Forbids every token but `tokens`.
    pub fn keep_only(&mut self, mut tokens: Vec<u32>) {
        tokens.retain(|token| self.contains(token));
        tokens.sort_unstable();
        tokens.dedup();
        *self = Self::Only(tokens);
    }

    /// Forbids `tokens`, unless they are all that earlier constraints have left.
    pub fn exclude_if_possible(&mut self, tokens: &[u32]) {
        match self {
            Self::AllExcept(excluded) => excluded.extend_from_slice(tokens),
            Self::Only(allowed) => {
                if allowed.iter().any(|token| !tokens.contains(token)) {
                    allowed.retain(|token| !tokens.contains(token));
                }
            }
        }
    }

    fn contains(&self, token: &u32) -> bool {
        match self {
            Self::AllExcept(excluded) => !excluded.contains(token),
            Self::Only(allowed) => allowed.binary_search(token).is_ok(),
        }
    }
}

/// The tokens for which there are logits.
#[derive(Clone, Copy)]
pub(super) enum LogitColumns<'a> {
    /// Column `i` is that of token `i`.
    Vocabulary { vocab_size: usize },
    /// The token of each column, in ascending order.
    Tokens(&'a [u32]),
}

impl LogitColumns<'_> {
    /// Returns the columns of the `allowed` tokens. A token without a logit is left out.
    pub fn of(&self, allowed: &AllowedTokens) -> AllowedColumns {
        let columns = |tokens: &[u32]| tokens.iter().filter_map(|&token| self.column(token)).collect();
        match allowed {
            AllowedTokens::AllExcept(excluded) => AllowedColumns::AllExcept(columns(excluded)),
            AllowedTokens::Only(tokens) => AllowedColumns::Only(columns(tokens)),
        }
    }

    /// Returns the `allowed` ones of a row's logits, each with its token.
    pub fn logits_by_token(&self, row_logits: &[f32], allowed: &AllowedColumns) -> Vec<ScoredToken> {
        let scored = |column: u32| ScoredToken { token: self.token(column), score: row_logits[column as usize] };
        match allowed {
            AllowedColumns::Only(columns) => columns.iter().copied().map(scored).collect(),
            AllowedColumns::AllExcept(excluded) => {
                (0..row_logits.len() as u32).filter(|column| !excluded.contains(column)).map(scored).collect()
            }
        }
    }

    pub fn token(&self, column: u32) -> u32 {
        match self {
            Self::Vocabulary { .. } => column,
            Self::Tokens(tokens) => tokens[column as usize],
        }
    }

    fn column(&self, token: u32) -> Option<u32> {
        match *self {
            Self::Vocabulary { vocab_size } => ((token as usize) < vocab_size).then_some(token),
            Self::Tokens(tokens) => tokens.binary_search(&token).ok().map(|column| column as u32),
        }
    }
}

/// Forbids the tokens that end a reply until it has `min_new_tokens`, unless no other token is allowed.
pub(super) struct MinNewTokens<'a> {
    pub min_new_tokens: usize,
    pub eos_token_ids: &'a [u32],
    pub stop_token_ids: &'a [u32],
}

impl Constraint for MinNewTokens<'_> {
    fn restrict(&self, _prompt: &[u32], reply: &[u32], allowed: &mut AllowedTokens) {
        if reply.len() < self.min_new_tokens {
            allowed.exclude_if_possible(&[self.eos_token_ids, self.stop_token_ids].concat());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIN_ONE_TOKEN: MinNewTokens =
        MinNewTokens { min_new_tokens: 1, eos_token_ids: &[0], stop_token_ids: &[3, 99] };

    /// Returns the tokens that can be sampled as the first of a reply, if another constraint leaves `only` those.
    fn first_tokens(only: Option<Vec<u32>>) -> Vec<u32> {
        let mut allowed = AllowedTokens::default();
        if let Some(only) = only {
            allowed.keep_only(only);
        }
        MIN_ONE_TOKEN.restrict(&[1], &[], &mut allowed);
        (0..4).filter(|token| allowed.contains(token)).collect()
    }

    #[test]
    fn min_new_tokens_forbids_end_tokens_unless_nothing_else_is_allowed() {
        assert_eq!(first_tokens(None), [1, 2]);
        assert_eq!(first_tokens(Some(vec![3, 2, 2])), [2]);
        assert_eq!(first_tokens(Some(vec![3, 0])), [0, 3]);
    }

    #[test]
    fn tokens_without_a_logit_have_no_column() {
        let columns = LogitColumns::Tokens(&[10, 20, 30, 40]);
        let allowed = columns.of(&AllowedTokens::Only(vec![20, 25, 40]));
        assert!(matches!(allowed, AllowedColumns::Only(only) if only == [1, 3]));
        assert_eq!(columns.token(3), 40);
    }
}
