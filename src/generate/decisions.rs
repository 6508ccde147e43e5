//! The places in a sample at which the model chose, as scoring and training both see them.

use super::ChoiceTrie;
use crate::backend::lm_head::ChunkedLmHead;
use crate::backend::{Param, TransformerOps};
use crate::data::Sample;

#[derive(Debug, Clone)]
pub struct TargetToken {
    /// The position of the token that was chosen. The state before it decides.
    pub position: usize,
    /// That token, or its column among the tokens of a choice.
    pub target: u32,
    /// The columns that a choice allowed.
    pub allowed: Vec<u32>,
}

/// What a sample's trained tokens decide. Without `choices` each is a decision, and any token is allowed.
pub fn target_tokens(sample: &Sample, choices: Option<&ChoiceTrie>) -> Vec<TargetToken> {
    match choices {
        None => sample
            .target_positions()
            .map(|at| TargetToken { position: at, target: sample.tokens[at], allowed: Vec::new() })
            .collect(),
        Some(choices) => {
            choices.target_tokens(&sample.tokens, sample.target_positions().next().unwrap_or(sample.len())).collect()
        }
    }
}

/// What was decided, to be scored by `head` at temperature 1 and with nothing else.
pub fn lm_head_for_targets<'a, B: TransformerOps>(
    head: Param<B, B::Weight>,
    decisions: impl Iterator<Item = &'a TargetToken>,
    is_choice: bool,
) -> ChunkedLmHead<B> {
    let (taken, allowed) = decisions.map(|decision| (decision.target, decision.allowed.clone())).unzip();
    ChunkedLmHead { allowed: is_choice.then_some(allowed), ..ChunkedLmHead::new(head, taken) }
}
