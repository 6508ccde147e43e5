//! The places in a sample at which the model chose, as scoring and training both see them.

use super::Choices;
use crate::backend::head::Outcomes;
use crate::backend::{Kernels, Part};
use crate::data::Sample;

pub struct Decision {
    /// The position of the token that was chosen. The state before it decides.
    pub at: usize,
    /// That token, or its column among the tokens of a choice.
    pub taken: u32,
    /// The columns that a choice allowed.
    pub allowed: Vec<u32>,
}

/// What a sample's trained tokens decide. Without `choices` each is a decision, and any token is allowed.
pub fn decisions(sample: &Sample, choices: Option<&Choices>) -> Vec<Decision> {
    match choices {
        None => sample.targets().map(|at| Decision { at, taken: sample.tokens[at], allowed: Vec::new() }).collect(),
        Some(choices) => choices.decisions(&sample.tokens, sample.targets().next().unwrap_or(sample.len())).collect(),
    }
}

/// What was decided, to be scored by `head` at temperature 1 and with nothing else.
pub fn outcomes<'a, B: Kernels>(
    head: Part<B, B::Weight>,
    decisions: impl Iterator<Item = &'a Decision>,
    is_choice: bool,
) -> Outcomes<B> {
    let (taken, allowed) = decisions.map(|decision| (decision.taken, decision.allowed.clone())).unzip();
    Outcomes { allowed: is_choice.then_some(allowed), ..Outcomes::new(head, taken) }
}
