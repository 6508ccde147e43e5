//! REINFORCE on graded replies.
//!
//! With N replies `y` in a step, the loss is `(1/N) Σ [ -A(y) Σₜ log π(yₜ) + λ Σₜ KLₜ - β Σₜ Hₜ ]`, where `H` is the
//! entropy. A right reply earns +1 and a wrong one -1, unless the user gives rewards. The advantage `A` is that reward, optionally standardised over
//! the step and clipped, less the mean of the prompt's other samples. With one greedy sample, no baseline and no
//! entropy this is the recipe of Transformer².
//!
//! In a `choice` task `π` covers only the labels, so one further reply to each prompt trains the [`format_loss`].
//!
//! It departs from that paper's code in these ways: the generated ids are trained, not a new tokenisation of their
//! text; the end token is among them; `π` is the distribution that drew them, with its temperature and constraint;
//! and rows come in shuffled epochs, not independent draws.

use serde_json::json;

use super::descent::{descend, rate};
use super::objective::{Episode, Objective, Pass, Totals, format_rows};
use super::{Lesson, Step, format_loss};
use crate::backend::Kernels;
use crate::config::{Baseline, MethodSettings, Metric, TaskKind};
use crate::error::{Result, excerpt};
use crate::generate::{Completion, FinishReason, Reply};
use crate::model::Batch;
use crate::monitor::{Monitor, Nested};
use crate::random::stream;
use crate::search::Position;
use crate::task::{Draw, Exam, Graded, scores_with_failures};

pub fn step<B: Kernels>(
    lesson: &Lesson<B>,
    exam: &Exam,
    position: &mut Position,
    monitor: &dyn Monitor,
) -> Result<Step> {
    let Lesson { model, space, rows, settings, step, recompute } = *lesson;
    let (method, budget, choices) = (&settings.method, settings.train.micro_batch_tokens, exam.rules.choices.as_ref());
    let draw = |row, sample| Draw {
        row,
        member: 0,
        stream: stream(settings.seed, "rollout", &[step, row, sample].map(|n| n as u64)),
    };
    let draws: Vec<Draw> =
        rows.iter().flat_map(|&row| (0..method.samples).map(move |sample| draw(row, sample))).collect();
    let overlay = space.trainable(&position.parameters, None);
    let objective =
        Objective { decoder: &model.decoder, overlay: &overlay, method, count: draws.len(), choices, recompute };
    let format_episodes = match choices {
        Some(choices) if method.format_weight > 0.0 => {
            format_loss::episodes(&exam.prompts, rows, choices, settings, step)
        }
        _ => Vec::new(),
    };
    let has_format_loss = !format_episodes.is_empty();
    // Either all ranks draw from the pass that trains, or none does.
    let (decoder, ranks) = (&model.decoder, &model.decoder.ranks.data);
    let own_formats = ranks.own(&format_episodes);
    let drawn = decoder
        .serving(&overlay, || Ok(draw_while_recording(&objective, exam, ranks.own(&draws), own_formats, budget)))?;
    let (pass, replies) = match (ranks.total([drawn.is_none().into()]), drawn) {
        ([0.0], Some((pass, own))) => {
            (Some(pass), ranks.gather(own).into_iter().map(|completion| exam.as_reply(model, completion)).collect())
        }
        _ => (None, exam.reply(model, &overlay, &draws, &Nested(monitor))?),
    };
    let graded = exam.task.grade(&exam.pairs(&draws, &replies), &Nested(monitor))?;
    let is_accuracy = exam.task.graded_by() == Metric::Accuracy;
    let reward = |score: f64| if is_accuracy { 2.0 * score - 1.0 } else { score };
    let scores = scores_with_failures(&Vec::from_iter(graded.iter().map(|row| row.verdict.score)));
    let rewards: Vec<f64> = scores.iter().copied().map(reward).collect();

    let entropy_weight = method.entropy.unwrap_or(0.0);
    let advantages = advantages(&rewards, method);
    let episode = |index: usize| {
        Episode::new(&exam.prompts[draws[index].row], &replies[index].token_ids, advantages[index], choices)
    };
    let totals = if let Some(pass) = pass {
        let episodes = Vec::from_iter(ranks.part(draws.len()).map(episode));
        let episodes = Vec::from_iter(episodes.iter().chain(own_formats));
        decoder.serving(&overlay, || Ok(objective.backward(pass, &episodes, Totals::default())))?.of_all(ranks)
    } else {
        // Without a divergence or an entropy in the loss, a reply of no advantage is not worth a forward pass.
        let matters = |&index: &usize| advantages[index] != 0.0 || method.kl > 0.0 || entropy_weight > 0.0;
        let (mut episodes, mut format_episodes) = (Vec::new(), format_episodes.into_iter());
        // The episodes of one prompt follow each other, so that they share its tokens.
        for first in (0..draws.len()).step_by(method.samples) {
            episodes.extend((first..first + method.samples).filter(matters).map(episode));
            episodes.extend(format_episodes.next());
        }
        objective.differentiate(&episodes, budget, monitor)?
    };
    let norm = descend(lesson, overlay, position)?;

    let mean = |sum: f64| sum / replies.len() as f64;
    let score = mean(scores.iter().sum());
    let ungraded = graded.iter().filter(|row| row.verdict.score.is_none()).count();
    let is_uniform = |rewards: &[f64]| rewards.iter().all(|reward| *reward == rewards[0]);
    let uniform_groups = (method.samples > 1)
        .then(|| rewards.chunks(method.samples).filter(|group| is_uniform(group)).count() as f64 / rows.len() as f64);
    let statistics = json!({
        "reward": reward(score),
        "accuracy": is_accuracy.then_some(score),
        "ungraded": (ungraded > 0).then_some(ungraded),
        "kl": (method.kl > 0.0).then_some(mean(totals.divergence)),
        "entropy": (entropy_weight > 0.0).then_some(mean(totals.entropy)),
        "length": mean(replies.iter().map(|reply| reply.token_ids.len() as f64).sum()),
        "uniform_groups": uniform_groups,
        "loss": totals.loss,
        "loss_format": has_format_loss.then(|| totals.format / rows.len() as f64),
        "learning_rate": rate(&settings.train, step),
        "grad_norm": norm,
    });
    let is_flat = uniform_groups.map_or(rewards.len() > 1 && is_uniform(&rewards), |share| share == 1.0);
    let diagnosis = is_flat.then(|| diagnose(&replies, &graded[0], is_accuracy.then_some(score), settings.task.kind));
    Ok(Step { statistics, status: format!("reward {:+.2}", reward(score)), diagnosis })
}

/// The replies that generation would give, from the pass that also trains them. That takes labels which one decision
/// tells apart, and prompts that fit in `budget` tokens.
fn draw_while_recording<'a, B: Kernels>(
    objective: &Objective<'a, B>,
    exam: &Exam,
    draws: &[Draw],
    format_episodes: &[Episode],
    budget: usize,
) -> Option<(Pass<'a, B>, Vec<Completion>)> {
    let choices = objective.choices.filter(|choices| choices.branches_once() && !draws.is_empty())?;
    let start = choices.certain(&[]);
    let sequences: Vec<Vec<u32>> = draws.iter().map(|draw| [&exam.prompts[draw.row], &start[..]].concat()).collect();
    // The longer sequences go first, so that each prompt and its label are one run of the batch.
    let all = format_episodes.iter().map(Episode::tokens).chain(sequences.iter().map(Vec::as_slice));
    let (batch, token_rows) = Batch::forest(all, budget);
    if token_rows.len() < format_episodes.len() + draws.len() {
        return None;
    }
    let (of_formats, of_draws) = token_rows.split_at(format_episodes.len());
    let mut output_rows: Vec<u32> = of_draws.iter().filter_map(|rows| rows.last().copied()).collect();
    output_rows.extend(format_rows(format_episodes, of_formats));
    let pass = objective.forward(&batch, &output_rows);
    let logits = pass.logits();
    let replies = logits.chunks(choices.tokens().len()).zip(draws).map(|(logits, draw)| {
        let rest = choices.draw(&start, logits, exam.rules.sampling, &mut draw.stream.clone())?;
        Some(Completion { token_ids: [&start[..], &rest].concat(), finish_reason: FinishReason::Stop, log_prob: 0.0 })
    });
    Some((pass, replies.collect::<Option<_>>()?))
}

fn advantages(rewards: &[f64], method: &MethodSettings) -> Vec<f64> {
    let mut rewards = rewards.to_vec();
    if method.normalize_rewards {
        let count = rewards.len() as f64;
        let mean = rewards.iter().sum::<f64>() / count;
        let deviation = (rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / count).sqrt();
        rewards.iter_mut().for_each(|reward| *reward = (*reward - mean) / deviation.max(1e-7));
    }
    if let Some(clip) = method.reward_clip {
        rewards.iter_mut().for_each(|reward| *reward = reward.clamp(-clip, clip));
    }
    // Summing differences makes the advantage exactly 0 in a group of equal rewards.
    let advantage = |own: f64, group: &[f64]| match method.baseline() {
        Baseline::None => own,
        Baseline::LeaveOneOut => group.iter().map(|other| own - other).sum::<f64>() / (group.len() - 1) as f64,
    };
    rewards.chunks(method.samples).flat_map(|group| group.iter().map(|&own| advantage(own, group))).collect()
}

fn diagnose(replies: &[Reply], example: &Graded, accuracy: Option<f64>, kind: TaskKind) -> String {
    if accuracy == Some(1.0) {
        return "every reply was right, so there is nothing to learn. Try harder rows.".into();
    }
    if accuracy != Some(0.0) {
        return "all samples of each prompt earned the same. Try a higher `method.temperature` or more `method.samples`.".into();
    }
    let cut_off = replies.iter().all(|reply| reply.finish_reason == FinishReason::Length);
    format!(
        "every reply was wrong; one was {} where the target is {}. The base model must be right now and then. Try a clearer \
         `task.system`, a `task.prefill`, {}{}.",
        excerpt(&example.text),
        excerpt(example.target),
        if kind == TaskKind::Exact {
            "a `task.pattern` that finds the answer, or a `choice` task"
        } else {
            "easier rows, or a larger model"
        },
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
    fn a_reply_that_breaks_the_grader_earns_the_lowest_reward() {
        let method = MethodSettings { samples: 3, ..MethodSettings::default() };
        let rewards = scores_with_failures(&[Some(-1.0), None, Some(-3.0), None, Some(-2.0), None]);
        assert_eq!(advantages(&rewards, &method), [2.0, -1.0, -1.0, -0.5, 1.0, -0.5]);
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
