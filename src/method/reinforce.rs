//! REINFORCE on graded replies.
//!
//! With N replies `y` in a step, the loss is `(1/N) Σ [ -A(y) Σₜ log π(yₜ) + λ Σₜ KLₜ - β Σₜ Hₜ ]`, where `H` is the
//! entropy. A right reply earns +1 and a wrong one -1, unless the user gives rewards. The advantage `A` is that reward,
//! optionally standardised over the step and clipped, less the mean of the prompt's other samples. With one greedy
//! sample, no baseline and no entropy this is the recipe of Transformer².
//!
//! With several updates on a step's replies, `A log π(yₜ)` gives way to PPO's `min(ρₜ A, clip(ρₜ) A)` from the second
//! update on, as in GRPO. `ρₜ` is the token's probability now over that in the first update, where the two losses have
//! the same gradient.
//!
//! In a `choice` task `π` covers only the labels, so one further reply to each prompt trains the [`format_loss`].
//!
//! It departs from that paper's code in these ways: the generated ids are trained, not a new tokenisation of their
//! text; the EOS token is among them; `π` is the distribution that drew them, with its temperature and constraint;
//! and rows come in shuffled epochs, not independent draws.

use std::sync::OnceLock;

use burn::tensor::Tensor;
use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Objective, Policy, Sequence, StepBatch, StepContext, TokenStatsOptions, format_loss};
use crate::backend::{from_host, to_host};
use crate::config::{Baseline, CutReplies, ReinforceConfig};
use crate::generate::FinishReason;
use crate::util::error::Result;

/// The objective of `method.kind = "reinforce"`.
pub struct Reinforce {
    pub config: ReinforceConfig,
}

/// A prompt with a reply, and the part that it plays in the loss.
pub enum Episode {
    /// A reply that the policy sampled.
    Sampled {
        sequence: Sequence,
        advantage: f64,
        /// The log-probabilities of its targets in the step's first update, if there are more updates.
        old_log_probs: OnceLock<Vec<f32>>,
    },
    /// A label as the reply, for the format loss.
    Format { sequence: Sequence, weight: f64 },
}

impl AsRef<[Sequence]> for Episode {
    fn as_ref(&self) -> &[Sequence] {
        let (Self::Sampled { sequence, .. } | Self::Format { sequence, .. }) = self;
        sequence.as_ref()
    }
}

impl Episode {
    pub fn sampled(sequence: Sequence, advantage: f64) -> Self {
        Self::Sampled { sequence, advantage, old_log_probs: OnceLock::new() }
    }

    fn old_log_probs(&self) -> Option<&OnceLock<Vec<f32>>> {
        match self {
            Self::Sampled { old_log_probs, .. } => Some(old_log_probs),
            Self::Format { .. } => None,
        }
    }

    fn advantage(&self) -> Option<f64> {
        match self {
            Self::Sampled { advantage, .. } => Some(*advantage),
            Self::Format { .. } => None,
        }
    }

    fn format_weight(&self) -> Option<f64> {
        match self {
            Self::Sampled { .. } => None,
            Self::Format { weight, .. } => Some(*weight),
        }
    }
}

impl<B: AutodiffBackend> Objective<B> for Reinforce {
    type Item = Episode;

    fn name(&self) -> String {
        "reinforce".into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<Episode>> {
        let mut format_sequences = self.format_sequences(step)?;
        let groups = step.rollouts_with(&mut format_sequences)?;
        let rewards: Vec<f64> = groups.iter().flatten().map(|rollout| rollout.reward).collect();
        let mut advantages = advantages(&rewards, &self.config).into_iter();

        // The loss is a mean over all samples, and each prompt has only one format sequence.
        let weight = format_loss::weight_at(step.number(), self.config.format_weight) * self.config.samples as f64;
        let mut format_sequences = format_sequences.into_iter();
        let has_regularizer = self.config.kl > 0.0 || self.config.entropy > 0.0;

        // The episodes of one prompt follow each other, so that a micro-batch computes the prompt once.
        let mut episodes = Vec::new();
        for group in groups {
            for (rollout, advantage) in group.into_iter().zip(&mut advantages) {
                // Without a regulariser, a reply of no advantage has no gradient and is not worth a forward pass.
                let has_gradient = advantage != 0.0 || has_regularizer;
                let is_cut = rollout.reply.finish_reason == FinishReason::Length;
                if has_gradient && !(is_cut && self.config.cut_replies == CutReplies::Mask) {
                    episodes.push(Episode::sampled(rollout.sequence, advantage));
                }
            }
            if let Some(sequence) = format_sequences.next() {
                episodes.push(Episode::Format { sequence, weight });
            }
        }
        Ok(StepBatch::new(episodes, rewards.len()).with_updates(self.config.updates))
    }

    fn loss(&self, policy: &Policy<B>, episodes: &[&Episode]) -> LossOutput<B> {
        let output = match policy.select(|target| episodes[target.item].advantage().is_some()) {
            Some(sampled) => self.policy_gradient_loss(&sampled, episodes),
            None => LossOutput::new(Tensor::zeros([1], &policy.device())),
        };
        let format_policy = policy.select(|target| episodes[target.item].format_weight().is_some());
        match format_policy.zip(episodes.iter().find_map(|episode| episode.format_weight())) {
            Some((policy, weight)) => format_loss::add_to(output, &policy, weight),
            None => output,
        }
    }
}

impl Reinforce {
    /// The REINFORCE loss, summed over the sampled tokens.
    fn policy_gradient_loss<B: AutodiffBackend>(&self, policy: &Policy<B>, episodes: &[&Episode]) -> LossOutput<B> {
        let config = &self.config;
        let mut options = TokenStatsOptions::default();
        // Greedy replies, of temperature 0, are trained under the model's own distribution.
        if config.temperature > 0.0 {
            options = options.with_temperature(config.temperature as f32);
        }
        if config.entropy > 0.0 {
            options = options.with_entropy();
        }
        if config.kl > 0.0 {
            options = options.with_kl(config.kl_direction);
        }
        let stats = policy.token_stats(options);
        let advantages = policy.per_target(|target| episodes[target.item].advantage().unwrap_or(0.0) as f32);

        let mut output = match recall_old_log_probs(policy, episodes) {
            Some(old_log_probs) => self.clipped_loss(stats.log_probs - old_log_probs, advantages),
            None => {
                if config.updates > 1 {
                    record_old_log_probs(policy, episodes, stats.log_probs.clone());
                }
                LossOutput::new(-(advantages * stats.log_probs).sum())
            }
        };
        if let Some(kl) = stats.kl {
            output = output.with_weighted_loss("kl", config.kl, kl.sum());
        }
        if let Some(entropy) = stats.entropy {
            output = output.with_weighted_loss("entropy", -config.entropy, entropy.sum());
        }
        output
    }

    /// PPO's clipped surrogate loss, summed over the sampled tokens.
    fn clipped_loss<B: AutodiffBackend>(&self, log_ratios: Tensor<B, 1>, advantages: Tensor<B, 1>) -> LossOutput<B> {
        let ratios = log_ratios.exp();
        let clipped_ratios = ratios.clone().detach().clamp(1.0 - self.config.clip_low, 1.0 + self.config.clip_high);
        let unclipped = ratios * advantages.clone();
        let clipped = clipped_ratios * advantages;
        // Where the clipped term is the smaller one, its ratio is at a bound, and so it has no gradient.
        let is_clipped = (unclipped.clone().detach() - clipped.clone()).sign().clamp_min(0.0);
        let surrogate = unclipped * (1.0f32 - is_clipped.clone()) + clipped * is_clipped.clone();
        LossOutput::new(-surrogate.sum()).with_mean("clipped_tokens", is_clipped)
    }

    /// Answers the step's prompts with the labels in turn, whatever they ask, since REINFORCE may not look at the
    /// targets. That also keeps every label likely enough to be sampled. Random labels would favour some in each step,
    /// and slow learning.
    fn format_sequences(&self, step: &StepContext) -> Result<Vec<Sequence>> {
        let labels = step.labels();
        if labels.is_empty() || self.config.format_weight == 0.0 {
            return Ok(Vec::new());
        }
        let prompts = step.prompts()?;
        let first_label = (step.number() - 1) * prompts.len() % labels.len();
        let labels_in_turn = labels.iter().cycle().skip(first_label);
        Ok(prompts.iter().zip(labels_in_turn).map(|(prompt, label)| Sequence::new(prompt, label)).collect())
    }
}

/// Keeps the `log_probs` of the targets of `policy` in their episodes, for the step's later updates.
fn record_old_log_probs<B: AutodiffBackend>(policy: &Policy<B>, episodes: &[&Episode], log_probs: Tensor<B, 1>) {
    let mut log_probs = to_host(log_probs.inner()).into_iter();
    for targets in policy.targets().chunk_by(|a, b| a.item == b.item) {
        let of_episode = log_probs.by_ref().take(targets.len()).collect();
        if let Some(old_log_probs) = episodes[targets[0].item].old_log_probs() {
            old_log_probs.get_or_init(|| of_episode);
        }
    }
}

/// Returns what [`record_old_log_probs`] has kept, `[num_targets]`, or `None` in a step's first update.
fn recall_old_log_probs<B: AutodiffBackend>(policy: &Policy<B>, episodes: &[&Episode]) -> Option<Tensor<B, 1>> {
    let mut values = Vec::with_capacity(policy.targets().len());
    for targets in policy.targets().chunk_by(|a, b| a.item == b.item) {
        values.extend(episodes[targets[0].item].old_log_probs()?.get()?);
    }
    Some(from_host::<B>(values, 1, &policy.device()).reshape([policy.targets().len()]))
}

/// Returns the advantage of each reward. The `config.samples` rewards of a prompt follow each other.
fn advantages(rewards: &[f64], config: &ReinforceConfig) -> Vec<f64> {
    let mut rewards = rewards.to_vec();
    if config.normalize_rewards {
        let count = rewards.len() as f64;
        let mean = rewards.iter().sum::<f64>() / count;
        let std = (rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / count).sqrt();
        for reward in &mut rewards {
            *reward = (*reward - mean) / std.max(1e-7);
        }
    }
    if let Some(clip) = config.reward_clip {
        for reward in &mut rewards {
            *reward = reward.clamp(-clip, clip);
        }
    }
    let mut advantages = Vec::with_capacity(rewards.len());
    for group in rewards.chunks(config.samples) {
        for &reward in group {
            advantages.push(match config.baseline {
                Baseline::None => reward,
                // Summing differences makes the advantage exactly 0 in a group of equal rewards.
                Baseline::LeaveOneOut => {
                    group.iter().map(|other| reward - other).sum::<f64>() / (group.len() - 1) as f64
                }
            });
        }
    }
    advantages
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::scores_with_failures;
    use crate::tests::reinforce_config;

    #[test]
    fn each_sample_is_compared_with_the_others_of_its_prompt() {
        let config = ReinforceConfig { samples: 3, ..reinforce_config() };
        assert_eq!(advantages(&[1.0, -1.0, -1.0, 1.0, 1.0, 1.0], &config), [2.0, -1.0, -1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn a_reply_that_breaks_the_grader_earns_the_lowest_reward() {
        let config = ReinforceConfig { samples: 3, ..reinforce_config() };
        let rewards = scores_with_failures(&[Some(-1.0), None, Some(-3.0), None, Some(-2.0), None]);
        assert_eq!(advantages(&rewards, &config), [2.0, -1.0, -1.0, -0.5, 1.0, -0.5]);
    }

    #[test]
    fn the_papers_recipe_standardises_and_then_clips() {
        let paper = ReinforceConfig { samples: 1, baseline: Baseline::None, ..reinforce_config() };
        let rewards = [1.0, -1.0, -1.0, -1.0, -1.0];
        assert_eq!(advantages(&rewards, &paper), rewards);
        let shaped = ReinforceConfig { normalize_rewards: true, reward_clip: Some(1.5), ..paper };
        for (found, expected) in advantages(&rewards, &shaped).into_iter().zip([1.5, -0.5, -0.5, -0.5, -0.5]) {
            assert!((found - expected).abs() < 1e-12);
        }
        assert_eq!(advantages(&[-1.0; 4], &shaped), [0.0; 4]);
    }
}
