//! What goes wrong with a reward, as the logged metrics of the latest steps show it.

use std::collections::VecDeque;

use serde_json::Value;

use super::step_metrics::{StepMetrics, mean};
use crate::util::error::excerpt;
use crate::util::monitor::Monitor;

/// The number of steps that a problem must last to be named.
pub const WINDOW_STEPS: usize = 5;
/// Replies have collapsed if one text makes up this share of them.
const COLLAPSED_SHARE: f64 = 0.8;
/// That share must also exceed the commonest target's by this much, since a skewed task rightly has skewed replies.
const COLLAPSED_SHARE_OVER_TARGETS: f64 = 0.2;
const MOSTLY_CUT_SHARE: f64 = 0.5;
const MOSTLY_UNIFORM_SHARE: f64 = 0.8;

/// Returns the mean of a metric over the `steps` that logged it.
pub fn mean_of(steps: &[&Value], key: &str) -> Option<f64> {
    mean(&Vec::from_iter(steps.iter().filter_map(|step| step[key].as_f64())))
}

/// Returns a sentence or two on each problem that the last of a run's `steps` show. None of them quotes a row or a reply.
///
/// What is often harmless is named only if the run `has_stalled`, that is, if it proves no gain.
pub fn reward_problems(steps: &[&Value], has_stalled: bool) -> Vec<String> {
    let latest = &steps[steps.len().saturating_sub(WINDOW_STEPS)..];
    let mut problems = Vec::from_iter(constant_reward(steps).or_else(|| collapse(latest)));
    if !has_stalled {
        return problems;
    }
    if let Some(share) = mean_of(latest, "uniform_groups").filter(|&share| share >= MOSTLY_UNIFORM_SHARE)
        && problems.is_empty()
    {
        problems.push(format!(
            "In {:.0}% of the latest groups all replies earned the same, and such a group teaches nothing. Try more \
             `method.samples`, some `method.redraws`, a higher `method.temperature`, or rows that the model solves only sometimes.",
            100.0 * share
        ));
    }
    if let Some(share) = mean_of(latest, "cut_replies").filter(|&share| share >= MOSTLY_CUT_SHARE) {
        problems.push(format!(
            "{:.0}% of the latest replies were cut at `task.max_new_tokens`, perhaps before their answer. Raise it, or ask for \
             shorter replies.",
            100.0 * share
        ));
    }
    problems
}

/// Describes a grader that has given all replies of all `steps` one reward.
fn constant_reward(steps: &[&Value]) -> Option<String> {
    let reward = steps.first()?["reward"].as_f64()?;
    if !steps.iter().all(|step| {
        step["reward"] == reward && step["reward_std"] == 0.0 && step["redrawn_groups"].as_u64().unwrap_or(0) == 0
    }) {
        return None;
    }
    Some(match steps[0]["accuracy"].as_f64() {
        Some(1.0) => "Every sampled reply was right, so there was nothing to learn. Try harder rows.".into(),
        Some(_) => {
            "Every sampled reply was wrong, so there was nothing to learn from. See whether the replies hold an \
                    answer that the grader misses; if not, the model needs a clearer prompt or easier rows."
                .into()
        }
        None => format!(
            "The grader gave every sampled reply the same reward, {reward}, so there was nothing to learn from. Check that \
             it reads the reply, and give it a way to reward a partial success."
        ),
    })
}

/// Describes replies that are one text whatever the prompt.
fn collapse(steps: &[&Value]) -> Option<String> {
    let share = mean_of(steps, "commonest_reply")?;
    let target_share = mean_of(steps, "commonest_target").unwrap_or(0.0);
    if share < COLLAPSED_SHARE || share < target_share + COLLAPSED_SHARE_OVER_TARGETS {
        return None;
    }
    let cause = if mean_of(steps, "accuracy").is_some() {
        "The model has stopped exploring. Try some `method.entropy` or `method.kl`, or a lower `train.learning_rate`."
    } else {
        "If that text earns a high reward, a constant reply satisfies the grader: make the reward depend on the prompt. \
         If not, try some `method.entropy` or `method.kl`."
    };
    Some(format!(
        "The replies have collapsed: {:.0}% of them are the same text, whatever the prompt. {cause}",
        100.0 * share
    ))
}

/// Warns once of each thing that stops a run from learning, while the run goes on.
#[derive(Default)]
pub struct RewardWatch {
    flat_steps_in_a_row: usize,
    has_warned_of_flat_rewards: bool,
    /// The metrics of the latest [`WINDOW_STEPS`].
    latest: VecDeque<Value>,
    has_warned_of_collapse: bool,
}

impl RewardWatch {
    pub fn observe(&mut self, step: usize, outcome: &StepMetrics, monitor: &dyn Monitor) {
        self.watch_for_collapse(step, outcome, monitor);
        let Some(advice) = &outcome.flat_reward_advice else {
            self.flat_steps_in_a_row = 0;
            return;
        };
        self.flat_steps_in_a_row += 1;
        let is_due = step == 1 || self.flat_steps_in_a_row == WINDOW_STEPS;
        // Collapsed replies earn equal rewards, and their warning has said more.
        if is_due && !self.has_warned_of_flat_rewards && !self.has_warned_of_collapse {
            monitor.warning(&format!("the rewards do not vary at step {step}: {advice}"));
            self.has_warned_of_flat_rewards = true;
        }
    }

    fn watch_for_collapse(&mut self, step: usize, outcome: &StepMetrics, monitor: &dyn Monitor) {
        let Some(group) = outcome.saved_groups.first().filter(|_| !self.has_warned_of_collapse) else { return };
        if self.latest.len() == WINDOW_STEPS {
            self.latest.pop_front();
        }
        self.latest.push_back(outcome.metrics.clone());
        if self.latest.len() == WINDOW_STEPS
            && let Some(problem) = collapse(&Vec::from_iter(&self.latest))
        {
            let typical_reply = &group.replies[group.replies.len() / 2];
            monitor.warning(&format!("at step {step}, a typical reply is {}. {problem}", excerpt(&typical_reply.text)));
            self.has_warned_of_collapse = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the problems of a run whose steps all differ from a healthy one by these `changes`.
    fn problems_with(changes: Value, has_stalled: bool) -> String {
        let mut step = json!({
            "reward": 0.5, "reward_std": 0.3, "uniform_groups": 0.2, "cut_replies": 0.1, "commonest_reply": 0.1,
        });
        step.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        reward_problems(&[&step; 8], has_stalled).join("\n")
    }

    #[test]
    fn a_healthy_run_has_no_problem() {
        assert_eq!(problems_with(json!({}), true), "");
        assert!(reward_problems(&[], true).is_empty());
    }

    #[test]
    fn replies_as_skewed_as_the_targets_have_not_collapsed() {
        assert_eq!(problems_with(json!({ "commonest_reply": 1.0, "commonest_target": 0.9 }), false), "");
        assert!(problems_with(json!({ "commonest_reply": 1.0, "commonest_target": 0.6 }), false).contains("collapsed"));
    }

    #[test]
    fn cut_replies_and_equal_groups_are_named_only_if_the_run_has_stalled() {
        let changes = json!({ "cut_replies": 0.9, "uniform_groups": 0.85 });
        assert_eq!(problems_with(changes.clone(), false), "");
        let problems = problems_with(changes, true);
        assert!(
            problems.contains("85% of the latest groups") && problems.contains("90% of the latest replies were cut")
        );
    }
}
