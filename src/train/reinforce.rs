//! REINFORCE on graded replies.
//!
//! With N replies `y` in a step, the loss is `(1/N) Σ [ -A(y) Σₜ log π(yₜ) + λ Σₜ KLₜ - β Σₜ Hₜ ]`, where `H` is the
//! entropy. A right reply earns +1 and a wrong one -1. The advantage `A` is that reward, optionally standardised over
//! the step and clipped, less the mean of the prompt's other samples. With one greedy sample, no baseline and no
//! entropy this is the recipe of Transformer².
//!
//! It departs from that paper's code in these ways: the generated ids are trained, not a new tokenisation of their
//! text; the end token is among them; `π` is the distribution that drew them, with its temperature and constraint;
//! and rows come in shuffled epochs, not independent draws.

use serde::Serialize;

use super::objective::{Episode, Objective, Pass};
use crate::adapter::Svf;
use crate::backend::Kernels;
use crate::config::{Baseline, MethodSettings, Settings};
use crate::error::{Result, excerpt};
use crate::generate::{FinishReason, Reply};
use crate::model::Batch;
use crate::monitor::{Monitor, Nested};
use crate::pretrained::Pretrained;
use crate::random::{Stream, stream};
use crate::task::{Exam, Graded};

/// A step's line in `metrics.jsonl`.
#[derive(Debug, Serialize)]
pub struct Statistics {
    pub reward: f64,
    pub accuracy: f64,
    /// The mean over the replies of their summed divergence, when it is penalised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// The same for their entropy, when it is rewarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entropy: Option<f64>,
    /// Mean tokens in a reply.
    pub length: f64,
    /// The share of prompts whose samples all earned the same, when there are several samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uniform_groups: Option<f64>,
    pub loss: f64,
}

pub struct Step {
    pub gradient: Vec<f32>,
    pub statistics: Statistics,
    /// If the rewards did not vary: what happened, and what to try.
    pub diagnosis: Option<String>,
}

/// Step number `step`, on these rows of `exam`.
pub fn step<B: Kernels>(
    model: &Pretrained<B>,
    (svf, parameters): (&Svf<B>, &[f32]),
    (exam, rows): (&Exam, &[usize]),
    settings: &Settings,
    step: usize,
    monitor: &dyn Monitor,
) -> Result<Step> {
    let (method, budget, choices) = (&settings.method, settings.train.micro_batch_tokens, exam.rules.choices.as_ref());
    let draw = |row, sample| (row, stream(settings.seed, "rollout", &[step, row, sample].map(|n| n as u64)));
    let draws: Vec<(usize, Stream)> =
        rows.iter().flat_map(|&row| (0..method.samples).map(move |sample| draw(row, sample))).collect();
    let objective = Objective { decoder: &model.decoder, svf, parameters, method, replies: draws.len(), choices };
    let (pass, replies) = match draw_while_recording(&objective, exam, &draws, budget) {
        Some((pass, replies)) => (Some(pass), replies),
        None => (None, exam.reply(model, &svf.overlay(parameters), draws.iter().cloned(), &Nested(monitor))?),
    };
    let answers = exam.grade(draws.iter().map(|(row, _)| *row), replies);
    let rewards: Vec<f64> = answers.iter().map(|(_, graded)| 2.0 * graded.score - 1.0).collect();

    let entropy_weight = method.entropy.unwrap_or(0.0);
    let episodes = draws.iter().zip(&answers).zip(advantages(&rewards, method));
    let episodes: Vec<Episode> = episodes
        // Without a divergence or an entropy in the loss, a reply of no advantage is not worth a forward pass.
        .filter(|&(_, advantage)| advantage != 0.0 || method.kl > 0.0 || entropy_weight > 0.0 || pass.is_some())
        .map(|(((row, _), (reply, _)), advantage)| {
            Episode::new(&exam.prompts[*row], &reply.token_ids, advantage, choices)
        })
        .collect();
    let totals = match pass {
        Some(pass) => objective.backward(pass, &episodes),
        None => objective.differentiate(&episodes, budget, monitor)?,
    };

    let mean = |sum: f64| sum / answers.len() as f64;
    let is_uniform = |rewards: &[f64]| rewards.iter().all(|&reward| reward == rewards[0]);
    let uniform_groups = (method.samples > 1)
        .then(|| rewards.chunks(method.samples).filter(|group| is_uniform(group)).count() as f64 / rows.len() as f64);
    let statistics = Statistics {
        reward: mean(rewards.iter().sum()),
        accuracy: mean(answers.iter().map(|(_, graded)| graded.score).sum()),
        kl: (method.kl > 0.0).then_some(mean(totals.divergence)),
        entropy: (entropy_weight > 0.0).then_some(mean(totals.entropy)),
        length: mean(answers.iter().map(|(reply, _)| reply.token_ids.len() as f64).sum()),
        uniform_groups,
        loss: totals.loss,
    };
    let is_flat = uniform_groups.map_or(rewards.len() > 1 && is_uniform(&rewards), |share| share == 1.0);
    Ok(Step {
        gradient: totals.gradient,
        diagnosis: is_flat.then(|| diagnose(&answers, statistics.accuracy)),
        statistics,
    })
}

/// The replies that generation would give, from the pass that also trains them. That takes labels which one decision
/// tells apart, and prompts that fit in `budget` tokens.
fn draw_while_recording<B: Kernels>(
    objective: &Objective<B>,
    exam: &Exam,
    draws: &[(usize, Stream)],
    budget: usize,
) -> Option<(Pass<B>, Vec<Reply>)> {
    let choices = objective.choices.filter(|choices| choices.branches_once())?;
    let start = choices.certain(&[]);
    let sequences: Vec<Vec<u32>> = draws.iter().map(|(row, _)| [&exam.prompts[*row], &start[..]].concat()).collect();
    let (batch, rows) = Batch::forest(sequences.iter().map(Vec::as_slice), budget);
    let rows: Vec<u32> = rows.iter().filter_map(|rows| rows.last().copied()).collect();
    let pass = (rows.len() == draws.len()).then(|| objective.forward(&batch, &rows))?;
    let logits = pass.logits();
    let replies = logits.chunks(choices.tokens().len()).zip(draws).map(|(logits, (_, stream))| {
        let rest = choices.draw(&start, logits, exam.rules.sampling, &mut stream.clone())?;
        let token_ids = [&start[..], &rest].concat();
        Some(Reply { text: choices.label(&token_ids).to_owned(), token_ids, finish_reason: FinishReason::Stop })
    });
    Some((pass, replies.collect::<Option<_>>()?))
}

fn advantages(rewards: &[f64], method: &MethodSettings) -> Vec<f64> {
    let mut rewards = rewards.to_vec();
    if method.normalize_rewards {
        let mean = rewards.iter().sum::<f64>() / rewards.len() as f64;
        let deviation =
            (rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / rewards.len() as f64).sqrt();
        rewards.iter_mut().for_each(|reward| *reward = (*reward - mean) / deviation.max(1e-7));
    }
    if let Some(clip) = method.reward_clip {
        rewards.iter_mut().for_each(|reward| *reward = reward.clamp(-clip, clip));
    }
    if method.baseline() == Baseline::None {
        return rewards;
    }
    // Summing differences makes the advantage exactly 0 in a group of equal rewards.
    let above_others =
        |own: f64, group: &[f64]| group.iter().map(|other| own - other).sum::<f64>() / (group.len() - 1) as f64;
    rewards.chunks(method.samples).flat_map(|group| group.iter().map(|&own| above_others(own, group))).collect()
}

fn diagnose(answers: &[(Reply, Graded)], accuracy: f64) -> String {
    if accuracy == 1.0 {
        return "every reply was right, so there is nothing to learn. Try harder rows.".into();
    }
    if accuracy > 0.0 {
        return "all samples of each prompt earned the same. Try a higher `method.temperature` or more `method.samples`.".into();
    }
    let (_, example) = &answers[0];
    let cut_off = answers.iter().all(|(reply, _)| reply.finish_reason == FinishReason::Length);
    format!(
        "every reply was wrong; one was {} where the target is {}. The base model must be right now and then. Try a clearer \
         `task.system`, a `task.prefill`, a `task.pattern` that finds the answer, or a `choice` task{}.",
        excerpt(&example.text),
        excerpt(example.target),
        if cut_off { "; all replies were also cut off by `task.max_new_tokens`" } else { "" }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sample_is_compared_with_the_others_of_its_prompt() {
        let method = MethodSettings { samples: 3, ..MethodSettings::default() };
        assert_eq!(advantages(&[1.0, -1.0, -1.0, 1.0, 1.0, 1.0], &method), [2.0, -1.0, -1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn the_papers_recipe_standardises_and_then_clips() {
        let paper = MethodSettings { samples: 1, ..MethodSettings::default() };
        let rewards = [1.0, -1.0, -1.0, -1.0, -1.0];
        assert_eq!(advantages(&rewards, &paper), rewards);
        let shaped = MethodSettings { normalize_rewards: true, reward_clip: Some(1.5), ..paper };
        for (found, expected) in advantages(&rewards, &shaped).into_iter().zip([1.5, -0.5, -0.5, -0.5, -0.5]) {
            assert!((found - expected).abs() < 1e-12);
        }
        assert_eq!(advantages(&[-1.0; 4], &shaped), [0.0; 4]);
    }
}
