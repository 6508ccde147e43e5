//! REINFORCE on graded replies.
//!
//! With N replies `y` in a step, the loss is `(1/N) Σ [ -A(y) Σₜ log π(yₜ) + λ Σₜ KLₜ ]`. A right reply earns +1 and a
//! wrong one -1. The advantage `A` is that reward, optionally standardised over the step and clipped, less the mean
//! of the prompt's other samples. With one greedy sample and no baseline this is the recipe of Transformer².
//!
//! It departs from that paper's code in these ways: the generated ids are trained, not a new tokenisation of their
//! text; the end token is among them; `π` is the distribution that drew them, with its temperature and constraint;
//! and rows come in shuffled epochs, not independent draws.

use serde::Serialize;

use crate::adapter::{Overlay, Svf};
use crate::backend::head::{self, Outcomes};
use crate::backend::{Kernels, Recorded, from_host, to_host};
use crate::config::{Baseline, MethodSettings, Settings};
use crate::error::{Result, excerpt};
use crate::generate::{Choices, FinishReason, Reply};
use crate::model::{Batch, Decoder};
use crate::monitor::{Monitor, Nested, check_stop};
use crate::pretrained::Pretrained;
use crate::random::stream;
use crate::task::{Exam, Graded};

/// A step's line in `metrics.jsonl`.
#[derive(Debug, Serialize)]
pub struct Statistics {
    pub reward: f64,
    pub accuracy: f64,
    /// The mean over the replies of their summed divergence, when it is penalised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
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
    (svf, logits): (&Svf<B>, &[f32]),
    (exam, rows): (&Exam, &[usize]),
    settings: &Settings,
    step: usize,
    monitor: &dyn Monitor,
) -> Result<Step> {
    let method = &settings.method;
    let draws: Vec<(usize, usize)> =
        rows.iter().flat_map(|&row| (0..method.samples).map(move |sample| (row, sample))).collect();
    let streams = draws
        .iter()
        .map(|&(row, sample)| (row, stream(settings.seed, "rollout", &[step, row, sample].map(|n| n as u64))));
    let answers = exam.answer(model, &svf.overlay(logits), streams, &Nested(monitor))?;
    let rewards: Vec<f64> = answers.iter().map(|(_, graded)| 2.0 * graded.score - 1.0).collect();

    let episodes = draws.iter().zip(&answers).zip(advantages(&rewards, method));
    let episodes: Vec<Episode> = episodes
        // Without a divergence to penalise, a reply of no advantage adds exactly nothing.
        .filter(|&(_, advantage)| advantage != 0.0 || method.kl > 0.0)
        .map(|((&(row, _), (reply, _)), advantage)| {
            Episode::new(&exam.prompts[row], &reply.token_ids, advantage, exam.rules.choices.as_ref())
        })
        .collect();
    let objective = Objective { method, replies: answers.len(), choices: exam.rules.choices.as_ref() };
    let totals =
        objective.differentiate(&model.decoder, svf, logits, &episodes, settings.train.micro_batch_tokens, monitor)?;

    let mean = |sum: f64| sum / answers.len() as f64;
    let is_uniform = |rewards: &[f64]| rewards.iter().all(|&reward| reward == rewards[0]);
    let uniform_groups = (method.samples > 1)
        .then(|| rewards.chunks(method.samples).filter(|group| is_uniform(group)).count() as f64 / rows.len() as f64);
    let statistics = Statistics {
        reward: mean(rewards.iter().sum()),
        accuracy: mean(answers.iter().map(|(_, graded)| graded.score).sum()),
        kl: (method.kl > 0.0).then_some(mean(totals.divergence)),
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

/// A prompt and its reply, as the tokens to read and the decisions that were taken on the way.
pub struct Episode {
    /// Up to the last decision.
    tokens: Vec<u32>,
    decisions: Vec<Decision>,
}

struct Decision {
    /// The position whose hidden state decides.
    position: usize,
    taken: u32,
    allowed: Vec<u32>,
    advantage: f64,
}

impl Episode {
    pub fn new(prompt: &[u32], reply: &[u32], advantage: f64, choices: Option<&Choices>) -> Self {
        let decisions = reply.iter().enumerate().filter_map(|(index, &token)| {
            let (taken, allowed) = match choices {
                None => (token, Vec::new()),
                Some(choices) => {
                    (choices.column(token), Some(choices.branches(&reply[..index])).filter(|all| !all.is_empty())?)
                }
            };
            Some(Decision { position: prompt.len() + index - 1, taken, allowed, advantage })
        });
        let decisions: Vec<Decision> = decisions.collect();
        let read = decisions.last().map_or(0, |last| last.position + 1);
        Self { tokens: prompt.iter().chain(reply).take(read).copied().collect(), decisions }
    }
}

pub struct Objective<'a> {
    pub method: &'a MethodSettings,
    /// The N of the loss: all replies of the step, however they are divided into passes.
    pub replies: usize,
    pub choices: Option<&'a Choices>,
}

pub struct Totals {
    pub loss: f64,
    pub divergence: f64,
    pub gradient: Vec<f32>,
}

impl Objective<'_> {
    /// The loss and its gradient, in passes of about `budget` tokens.
    pub fn differentiate<B: Kernels>(
        &self,
        decoder: &Decoder<B>,
        svf: &Svf<B>,
        logits: &[f32],
        mut episodes: &[Episode],
        budget: usize,
        monitor: &dyn Monitor,
    ) -> Result<Totals> {
        let method = self.method;
        let weight = decoder.head(self.choices.map(Choices::tokens));
        let temperature = if method.temperature() == 0.0 { 1.0 } else { method.temperature() as f32 };
        let mut totals = Totals { loss: 0.0, divergence: 0.0, gradient: vec![0.0; logits.len()] };
        while !episodes.is_empty() {
            check_stop(monitor)?;
            let (batch, rows) = Batch::forest(episodes.iter().map(|episode| &episode.tokens[..]), budget);
            let pass;
            (pass, episodes) = episodes.split_at(rows.len());
            let decisions = || pass.iter().flat_map(|episode| &episode.decisions);
            let rows = pass
                .iter()
                .zip(&rows)
                .flat_map(|(episode, rows)| episode.decisions.iter().map(|decision| rows[decision.position]));
            let rows: Vec<u32> = rows.collect();

            let outcomes = Outcomes {
                weight: weight.clone(),
                temperature,
                taken: decisions().map(|decision| decision.taken).collect(),
                allowed: self.choices.map(|_| decisions().map(|decision| decision.allowed.clone()).collect()),
                base: (method.kl > 0.0)
                    .then(|| (decoder.forward::<B>(&batch, &rows, &Overlay::default()), method.kl_direction)),
            };
            let overlay = svf.trainable(logits);
            let scores = head::score::<B, Recorded<B>>(decoder.forward(&batch, &rows, &overlay), outcomes);
            let factors = decisions().flat_map(|decision| [-decision.advantage, method.kl]);
            let factors = factors.map(|factor| (factor / self.replies as f64) as f32).collect();
            let loss = (scores.clone() * from_host(factors, 2, &decoder.device)).sum();

            let gradient = svf.gradient(logits, &overlay, &loss.backward());
            totals.gradient.iter_mut().zip(gradient).for_each(|(total, part)| *total += part);
            totals.loss += f64::from(to_host(loss.inner().unsqueeze())[0]);
            totals.divergence += to_host(scores.inner()).into_iter().skip(1).step_by(2).map(f64::from).sum::<f64>();
        }
        Ok(totals)
    }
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
