//! Tokens for the model to read, and the targets among them.

use crate::data::Sample;
use crate::generate::{ChoiceTrie, TargetToken, target_tokens};

/// A token sequence with its *targets*: the tokens whose log-probabilities a loss gets.
///
/// A target is *constrained* if it belongs to a label of a `choice` task and is scored only against the other labels'
/// tokens. Tokens that every remaining label shares are then no targets at all.
#[derive(Debug, Clone)]
pub struct Sequence {
    sample: Sample,
    /// The last has the highest position.
    pub(crate) targets: Vec<TargetToken>,
    /// Set if a forward pass of this step has already read the sequence.
    pub(crate) shared_forward: Option<SharedForwardPosition>,
}

/// Where a sequence stands in the forward pass that a step's rollouts were sampled from.
#[derive(Debug, Clone, Copy)]
pub struct SharedForwardPosition {
    pub step: usize,
    /// The data-parallel rank that ran it.
    pub rank: usize,
    /// Its index among that rank's sequences.
    pub index: usize,
}

impl Sequence {
    /// Joins the token ids of a prompt and its reply. Every token of the reply is a target, except that nothing
    /// predicts the first token of a sequence.
    pub fn new(prompt: &[u32], reply: &[u32]) -> Self {
        Self::from_sample(Sample::from_prompt_and_reply(prompt, reply), None)
    }

    /// Makes targets of the sample's trained tokens, constrained by `labels` if there are any.
    pub(crate) fn from_sample(sample: Sample, labels: Option<&ChoiceTrie>) -> Self {
        Self { targets: target_tokens(&sample, labels), sample, shared_forward: None }
    }

    /// Joins a sample with targets that a schema constrains.
    pub(crate) fn with_targets(sample: Sample, targets: Vec<TargetToken>) -> Self {
        Self { sample, targets, shared_forward: None }
    }

    /// Returns all its token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.sample.tokens
    }

    /// Returns the number of its targets.
    pub fn num_targets(&self) -> usize {
        self.targets.len()
    }

    /// Returns the tokens that the model must read to predict every target: those before the last one.
    pub fn input_tokens(&self) -> &[u32] {
        let end = self.targets.last().map_or(0, |target| target.position);
        &self.sample.tokens[..end]
    }

    /// Adds every token of the reply as a further, unconstrained target. This is for a sequence whose own targets are
    /// constrained, so that a loss can also teach the model to answer with a label when nothing constrains it.
    pub fn with_unconstrained_targets(mut self) -> Self {
        self.targets.extend(target_tokens(&self.sample, None));
        self.shared_forward = None;
        self
    }
}

/// Lets a sequence be an [`Objective::Item`](crate::Objective::Item) on its own.
impl AsRef<[Sequence]> for Sequence {
    fn as_ref(&self) -> &[Sequence] {
        std::slice::from_ref(self)
    }
}

#[cfg(test)]
mod tests {
    use super::Sequence;

    #[test]
    fn every_generated_id_is_a_target_and_the_eos_token_too() {
        const EOS: u32 = 4;
        let sequence = Sequence::new(&[0, 11, 12], &[20, 21, EOS]);
        assert_eq!(sequence.input_tokens(), [0, 11, 12, 20, 21]);
        let targets: Vec<_> = sequence.targets.iter().map(|target| (target.position, target.target)).collect();
        assert_eq!(targets, [(3, 20), (4, 21), (5, EOS)]);
    }
}
