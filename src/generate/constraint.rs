//! Constrained decoding: which tokens may come next.
//!
//! The constraints are a trie of labels (`choice_trie`), a transition mask (`transitions`) and [`MinNewTokens`].
//! `DecodeConfig::allowed_tokens` applies those that a request has.

use std::borrow::Cow;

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

/// The logits of the next token, for the whole vocabulary or for a part of it.
pub(super) struct Logits<'a> {
    pub values: Cow<'a, [f32]>,
    /// The token of each column, in ascending order, or `None` if column `i` is that of token `i`.
    tokens: Option<Cow<'a, [u32]>>,
}

impl<'a> Logits<'a> {
    pub fn new(values: &'a [f32], tokens: Option<&'a [u32]>) -> Self {
        Self { values: values.into(), tokens: tokens.map(Cow::from) }
    }

    /// Returns logits from which only `allowed` tokens can be sampled. Nothing is copied if all tokens are allowed.
    pub fn masked(mut self, allowed: AllowedTokens) -> Self {
        match allowed {
            AllowedTokens::AllExcept(excluded) => {
                for token in excluded {
                    if let Some(column) = self.column(token) {
                        self.values.to_mut()[column] = f32::NEG_INFINITY;
                    }
                }
                self
            }
            AllowedTokens::Only(tokens) => {
                let logit = |&token: &u32| self.column(token).map_or(f32::NEG_INFINITY, |column| self.values[column]);
                Self { values: tokens.iter().map(logit).collect(), tokens: Some(tokens.into()) }
            }
        }
    }

    pub fn token(&self, column: usize) -> u32 {
        match &self.tokens {
            Some(tokens) => tokens[column],
            None => column as u32,
        }
    }

    /// Returns the log-probability of a column among these logits, at temperature 1.
    pub fn log_prob(&self, column: usize) -> f64 {
        let chosen = self.values[column];
        -self.values.iter().map(|logit| f64::from((logit - chosen).exp())).sum::<f64>().ln()
    }

    /// Returns `None` for a token that has no logit here.
    fn column(&self, token: u32) -> Option<usize> {
        match &self.tokens {
            Some(tokens) => tokens.binary_search(&token).ok(),
            None => Some(token as usize).filter(|&column| column < self.values.len()),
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

    const LOGITS: [f32; 4] = [0.0, 1.0, 2.0, 3.0];
    const MIN_ONE_TOKEN: MinNewTokens =
        MinNewTokens { min_new_tokens: 1, eos_token_ids: &[0], stop_token_ids: &[3, 99] };

    /// Returns the tokens that can be sampled as the first of a reply, if another constraint leaves `only` those.
    fn first_tokens(only: Option<Vec<u32>>) -> Vec<u32> {
        let mut allowed = AllowedTokens::default();
        if let Some(only) = only {
            allowed.keep_only(only);
        }
        MIN_ONE_TOKEN.restrict(&[1], &[], &mut allowed);
        let logits = Logits::new(&LOGITS, None).masked(allowed);
        let columns = (0..logits.values.len()).filter(|&column| logits.values[column].is_finite());
        columns.map(|column| logits.token(column)).collect()
    }

    #[test]
    fn min_new_tokens_forbids_end_tokens_unless_nothing_else_is_allowed() {
        assert_eq!(first_tokens(None), [1, 2]);
        assert_eq!(first_tokens(Some(vec![3, 2, 2])), [2]);
        assert_eq!(first_tokens(Some(vec![3, 0])), [0, 3]);
    }

    #[test]
    fn log_probs_are_among_the_allowed_tokens() {
        let logits = Logits::new(&LOGITS, Some(&[10, 20, 30, 40])).masked(AllowedTokens::Only(vec![20, 40]));
        assert_eq!(logits.token(1), 40);
        assert!((logits.log_prob(1) - (3.0 - (1f64.exp() + 3f64.exp()).ln())).abs() < 1e-6);
    }
}
