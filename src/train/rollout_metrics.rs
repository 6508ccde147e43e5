//! What a step logs of the replies that it has sampled.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::rollout_log::{Extremes, SavedGroup, SavedReply, groups_to_save};
use super::step_metrics::{StepMetrics, distribution, mean};
use crate::config::TaskKind;
use crate::generate::{FinishReason, Reply};
use crate::task::GradedReply;
use crate::util::error::excerpt;

/// The most parts of a reward that a step logs. A grader's further fields are still saved with the replies.
pub const MAX_REWARD_PARTS: usize = 32;

/// The graded replies of one step. The `group_size` replies to a prompt follow each other in each slice.
pub struct GradedStep<'a> {
    pub step: usize,
    pub replies: &'a [Reply],
    pub graded: &'a [GradedReply<'a>],
    pub rewards: &'a [f64],
    pub group_size: usize,
    /// The share of right replies, if the grader tells only right from wrong.
    pub accuracy: Option<f64>,
    pub task_kind: TaskKind,
}

impl GradedStep<'_> {
    pub fn metrics(&self) -> StepMetrics {
        let num_replies = self.replies.len() as f64;
        let num_groups = self.replies.len() / self.group_size;
        let reward = self.rewards.iter().sum::<f64>() / num_replies;
        let num_ungraded = self.graded.iter().filter(|reply| reply.grade.score.is_none()).count();
        let num_tokens: usize = self.replies.iter().map(|reply| reply.token_ids.len()).sum();
        let num_cut = self.replies.iter().filter(|reply| reply.finish_reason == FinishReason::Length).count();
        let cut_replies = num_cut as f64 / num_replies;

        let mut uniform_groups = None;
        let mut is_flat = self.rewards.len() > 1 && is_uniform(self.rewards);
        if self.group_size > 1 {
            let num_uniform = self.rewards.chunks(self.group_size).filter(|group| is_uniform(group)).count();
            uniform_groups = Some(num_uniform as f64 / num_groups as f64);
            is_flat = num_uniform == num_groups;
        }

        let reply_counts = count_texts(self.replies.iter().map(|reply| reply.text.as_str()));
        // A user's grader need not read the targets, so there they count only as far as the model replies with them.
        let is_relevant =
            |target: &&str| !target.is_empty() && (self.accuracy.is_some() || reply_counts.contains_key(target));
        let target_counts = count_texts(self.graded.iter().map(|reply| reply.target).filter(is_relevant));
        let largest_share = |counts: &HashMap<&str, usize>| Some(*counts.values().max()? as f64 / num_replies);
        let distinct_replies = reply_counts.len() as f64 / num_replies;

        let mut status = format!("reward {reward:+.2}");
        if let Some(uniform_groups) = uniform_groups {
            status += &format!(", equal groups {:.0}%", 100.0 * uniform_groups);
        }
        // Labels are never cut, and there are only a few of them.
        if self.task_kind != TaskKind::Choice {
            status += &format!(", cut {:.0}%, distinct {:.0}%", 100.0 * cut_replies, 100.0 * distinct_replies);
        }
        StepMetrics {
            metrics: json!({
                "reward": reward,
                "reward_std": (self.rewards.len() > 1).then(|| self.reward_std()),
                "reward_parts": self.reward_parts(),
                "accuracy": self.accuracy,
                "ungraded": (num_ungraded > 0).then_some(num_ungraded),
                "length": num_tokens as f64 / num_replies,
                "uniform_groups": uniform_groups,
                "cut_replies": cut_replies,
                "distinct_replies": distinct_replies,
                // The replies to a single prompt may well be alike.
                "commonest_reply": largest_share(&reply_counts).filter(|_| num_groups > 1),
                "commonest_target": largest_share(&target_counts),
            }),
            status,
            flat_reward_advice: is_flat.then(|| self.flat_reward_advice(reply_counts.len())),
            best_and_worst_replies: (self.task_kind != TaskKind::Choice).then(|| self.best_and_worst_replies()),
            saved_groups: groups_to_save(self.rewards, self.group_size)
                .into_iter()
                .map(|group| self.saved(group))
                .collect(),
        }
    }

    /// Returns the standard deviation of the rewards. It is exactly 0 if they are all equal.
    fn reward_std(&self) -> Value {
        distribution(self.rewards.iter().map(|reward| reward - self.rewards[0]))["std"].take()
    }

    /// Returns the mean of each number and boolean among the grader's details, over the replies that have it.
    fn reward_parts(&self) -> Option<Map<String, Value>> {
        let mut values_by_name = IndexMap::new();
        for reply in self.graded {
            collect_parts("", &reply.grade.details, &mut values_by_name);
        }
        let means: Map<_, _> = values_by_name.into_iter().map(|(name, values)| (name, json!(mean(&values)))).collect();
        (!means.is_empty()).then_some(means)
    }

    fn best_and_worst_replies(&self) -> String {
        let Extremes { highest, lowest } = Extremes::of(self.rewards);
        let describe = |index: usize| format!("{:+.2} {}", self.rewards[index], excerpt(&self.replies[index].text));
        format!("Best     {}\nWorst    {}", describe(highest), describe(lowest))
    }

    fn saved(&self, group: usize) -> SavedGroup {
        let first = group * self.group_size;
        let saved_reply = |index: usize| SavedReply {
            text: self.replies[index].text.clone(),
            reward: self.rewards[index],
            finish_reason: self.replies[index].finish_reason,
            grade: self.graded[index].grade.clone(),
        };
        let replies = (first..first + self.group_size).map(saved_reply).collect();
        SavedGroup::new(self.step, self.graded[first].input, self.graded[first].target, replies)
    }

    /// Says why the rewards did not vary, and what to try.
    fn flat_reward_advice(&self, num_distinct_replies: usize) -> String {
        let example = &self.graded[0];
        if self.accuracy == Some(1.0) {
            return "every reply was right, so there is nothing to learn. Try harder rows.".into();
        }
        if self.accuracy.is_none() && num_distinct_replies > 1 && is_uniform(self.rewards) {
            return format!(
                "the grader gave the same reward, {}, to {num_distinct_replies} different replies, such as {}. Check that it \
                 reads the reply, and give it a way to reward a partial success.",
                self.rewards[0],
                excerpt(&example.text),
            );
        }
        if self.accuracy != Some(0.0) {
            return "all samples of each prompt earned the same. Try a higher `method.temperature` or more `method.samples`."
                .into();
        }
        let last_resort = if self.task_kind == TaskKind::Exact {
            "a `task.pattern` that finds the answer, or a `choice` task"
        } else {
            "easier rows, or a larger model"
        };
        let all_truncated = self.replies.iter().all(|reply| reply.finish_reason == FinishReason::Length);
        let truncation = if all_truncated { "; all replies were also cut off by `task.max_new_tokens`" } else { "" };
        format!(
            "every reply was wrong; one was {} where the target is {}. The base model must be right now and then. Try a clearer \
             `task.system`, a `task.prefill`, {last_resort}{truncation}.",
            excerpt(&example.text),
            excerpt(example.target),
        )
    }
}

fn is_uniform(rewards: &[f64]) -> bool {
    rewards.iter().all(|reward| *reward == rewards[0])
}

fn count_texts<'a>(texts: impl Iterator<Item = &'a str>) -> HashMap<&'a str, usize> {
    let mut counts = HashMap::new();
    for text in texts {
        *counts.entry(text.trim()).or_default() += 1;
    }
    counts
}

/// Adds the numbers and booleans among `fields` to the values of their names. A dot leads into a nested object.
fn collect_parts(prefix: &str, fields: &Map<String, Value>, values_by_name: &mut IndexMap<String, Vec<f64>>) {
    for (key, value) in fields {
        let name = format!("{prefix}{key}");
        if let Value::Object(nested) = value {
            collect_parts(&format!("{name}."), nested, values_by_name);
        } else if let Some(number) = value.as_f64().or(value.as_bool().map(f64::from))
            && (values_by_name.len() < MAX_REWARD_PARTS || values_by_name.contains_key(&name))
        {
            values_by_name.entry(name).or_default().push(number);
        }
    }
}
