//! DAPO's dynamic sampling: groups whose rewards are all equal teach nothing, and give way to groups of other prompts.

use rand::seq::index;
use serde_json::json;

use super::rollouts::{RolloutSampler, SampledRollouts};
use crate::backend::TransformerOps;
use crate::method::{Rollout, Sequence};
use crate::util::error::Result;
use crate::util::random::stream;

/// Samples a step's groups, and then up to `max_redraws` times draws a random training row for each group that is still
/// uniform. A new group takes the old one's place only if its rewards differ.
///
/// The metrics are those of the first draw, which alone is a fair sample of the rows.
pub fn sample_with_redraws<'a, B: TransformerOps>(
    sampler: &RolloutSampler<'a, B>,
    max_redraws: usize,
    extra: &mut [Sequence],
) -> Result<SampledRollouts<'a, B>> {
    let mut sampled = sampler.sample(extra)?;
    let seed = sampler.prompt_set.task.config.settings.seed;
    let mut num_replaced = 0;
    for redraw in 1..=max_redraws {
        let uniform_groups: Vec<&mut Vec<Rollout>> =
            sampled.groups.iter_mut().filter(|group| is_uniform(group)).collect();
        if uniform_groups.is_empty() {
            break;
        }
        let mut rng = stream(seed, "redraw", &[sampler.step as u64, redraw as u64]);
        let rows = index::sample(&mut rng, sampler.prompt_set.prompts.len(), uniform_groups.len()).into_vec();
        let new_groups = RolloutSampler { rows: &rows, redraw, ..*sampler }.sample(&mut [])?.groups;
        for (group, new_group) in uniform_groups.into_iter().zip(new_groups) {
            if !is_uniform(&new_group) {
                *group = new_group;
                num_replaced += 1;
            }
        }
    }
    if max_redraws > 0 {
        sampled.metrics.metrics["redrawn_groups"] = json!(num_replaced);
    }
    if num_replaced > 0 {
        // The new replies were not in the forward pass that the first ones came from.
        sampled.shared_forward = None;
        sampled.metrics.flat_reward_advice = None;
    }
    Ok(sampled)
}

fn is_uniform(group: &[Rollout]) -> bool {
    group.iter().all(|rollout| rollout.reward == group[0].reward)
}
