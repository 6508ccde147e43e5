//! On-policy distillation (Agarwal et al., 2023).
//!
//! The model samples its own replies, and the loss is the mean over their tokens of the exact KL divergence between its
//! next-token distribution and the teacher's. No gradient flows through the sampling.

use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Objective, Policy, Sequence, StepBatch, StepContext, TokenStatsOptions};
use crate::config::DistillConfig;
use crate::util::error::Result;

/// The objective of `method.kind = "distill"`.
pub struct Distill {
    pub config: DistillConfig,
}

impl<B: AutodiffBackend> Objective<B> for Distill {
    type Item = Sequence;

    fn name(&self) -> String {
        "distill".into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<Sequence>> {
        let mut replies = step.sampled_replies()?;
        // Among labels, the constrained targets teach which is right, and the others teach to answer with one.
        if !step.labels().is_empty() {
            replies = replies.into_iter().map(Sequence::with_unconstrained_targets).collect();
        }
        Ok(StepBatch::per_token(replies))
    }

    fn loss(&self, policy: &Policy<B>, _: &[&Sequence]) -> LossOutput<B> {
        let stats = policy.token_stats(TokenStatsOptions::default().with_teacher_kl(self.config.kl_direction));
        LossOutput::new(stats.kl.expect("a run of this method has a teacher").sum())
    }
}
