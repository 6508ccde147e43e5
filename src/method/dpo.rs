//! Direct preference optimisation (Rafailov et al., 2023).
//!
//! The *implicit reward* of a reply `y` is `r(y) = β (log π(y) - log π₀(y))`, where `π₀` is the base model: the same
//! weights with the adapter off. The loss is the mean over the step's pairs of `-log σ(r(chosen) - r(rejected))`.

use burn::tensor::activation::log_sigmoid;
use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Objective, Policy, Sequence, StepBatch, StepContext};
use crate::config::DpoConfig;
use crate::util::error::Result;

/// The objective of `method.kind = "dpo"`.
pub struct Dpo {
    pub config: DpoConfig,
}

impl<B: AutodiffBackend> Objective<B> for Dpo {
    /// The chosen reply and then the rejected one. In one item, they share the computation of their prompt.
    type Item = [Sequence; 2];

    fn name(&self) -> String {
        "dpo".into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<Self::Item>> {
        Ok(StepBatch::per_item(step.pairs()?))
    }

    fn loss(&self, policy: &Policy<B>, pairs: &[&Self::Item]) -> LossOutput<B> {
        let log_ratios = policy.sum_per_sequence(policy.log_probs() - policy.reference_log_probs());
        let rewards = (log_ratios * self.config.beta).reshape([pairs.len(), 2]);
        let chosen = rewards.clone().narrow(1, 0, 1).reshape([pairs.len()]);
        let rejected = rewards.narrow(1, 1, 1).reshape([pairs.len()]);
        let margins = chosen.clone() - rejected.clone();
        // A tie counts as half right, as it does in evaluation.
        let is_right = (margins.clone().detach().sign() + 1.0) / 2.0;
        LossOutput::new(-log_sigmoid(margins.clone()).sum())
            .with_mean("preference_accuracy", is_right)
            .with_mean("reward_margin", margins)
            .with_mean("reward_chosen", chosen)
            .with_mean("reward_rejected", rejected)
    }
}
