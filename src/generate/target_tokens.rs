//! The tokens of a sample that the model is scored or trained on.

use std::sync::Arc;

use super::choice_trie::ChoiceTrie;
use crate::backend::TransformerOps;
use crate::backend::lm_head::{ChunkedLmHead, LmHead};
use crate::data::Sample;

/// A token whose log-probability counts.
#[derive(Debug, Clone)]
pub struct TargetToken {
    /// The token's position in its sample. The hidden state at the position before it predicts it.
    pub position: usize,
    /// The token's id or, in a choice, its column among [`ChoiceTrie::tokens`].
    pub target: u32,
    /// In a choice or under a schema, the columns among which the model chooses here. It is empty otherwise.
    pub allowed: Arc<[u32]>,
}

/// Returns the targets of a sample. Without `choices`, they are all tokens under its loss mask. With `choices`, they
/// are only those tokens of its reply at which the trie branches.
pub fn target_tokens(sample: &Sample, choices: Option<&ChoiceTrie>) -> Vec<TargetToken> {
    let Some(choices) = choices else {
        let target = |position| TargetToken { position, target: sample.tokens[position], allowed: Arc::default() };
        return sample.target_positions().map(target).collect();
    };
    let reply_start = sample.target_positions().next().unwrap_or(sample.len());
    choices.target_tokens(&sample.tokens, reply_start).collect()
}

impl ChoiceTrie {
    /// Returns the tokens at which the trie branches, in the reply that begins at `reply_start` of `tokens`.
    pub fn target_tokens<'a>(
        &'a self,
        tokens: &'a [u32],
        reply_start: usize,
    ) -> impl Iterator<Item = TargetToken> + 'a {
        let target = move |position| TargetToken {
            position,
            target: self.column(tokens[position]),
            allowed: self.allowed_columns(&tokens[reply_start..position]).into(),
        };
        (reply_start..tokens.len()).map(target).filter(|target| !target.allowed.is_empty())
    }
}

/// Returns an LM head that scores `targets` at temperature 1, with no other term. In a choice, each softmax covers only
/// the target's allowed columns.
pub fn lm_head_for_targets<'a, B: TransformerOps>(
    LmHead { weight, softcap }: LmHead<B>,
    targets: impl Iterator<Item = &'a TargetToken>,
    is_choice: bool,
    chunk_rows: usize,
) -> ChunkedLmHead<B> {
    let (targets, allowed) = targets.map(|token| (token.target, token.allowed.clone())).unzip();
    ChunkedLmHead { allowed: is_choice.then_some(allowed), softcap, ..ChunkedLmHead::new(weight, targets, chunk_rows) }
}
