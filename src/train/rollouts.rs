//! Sampling and grading the replies of one step.

use std::collections::HashSet;

use serde_json::json;

use super::accumulate::SharedForward;
use super::policy_forward::{MicroBatchForward, TrainedModel};
use super::step_metrics::StepMetrics;
use crate::backend::TransformerOps;
use crate::config::{Metric, TaskKind};
use crate::data::Sample;
use crate::generate::{ChoiceTrie, Completion, FinishReason, Reply};
use crate::method::{Rollout, Sequence, SharedForwardPosition};
use crate::model::{Batch, PackedBatch};
use crate::pretrained::Pretrained;
use crate::task::{GradedReply, PromptSet, RolloutRequest, scores_with_failures};
use crate::util::error::{Result, excerpt};
use crate::util::monitor::{Monitor, StopOnlyMonitor};
use crate::util::random::stream;

pub struct RolloutSampler<'a, B: TransformerOps> {
    pub pretrained: &'a Pretrained<B>,
    pub model: &'a TrainedModel<'a, B>,
    pub prompt_set: &'a PromptSet<'a>,
    /// The step's rows of the prompt set.
    pub rows: &'a [usize],
    pub samples_per_prompt: usize,
    pub micro_batch_tokens: usize,
    pub step: usize,
    pub monitor: &'a dyn Monitor,
}

pub struct SampledRollouts<'a, B: TransformerOps> {
    /// One group for each prompt.
    pub groups: Vec<Vec<Rollout>>,
    pub shared_forward: Option<SharedForward<'a, B>>,
    pub metrics: StepMetrics,
}

/// This rank's replies, and the training forward pass that they were sampled from.
struct LocalSamples<'a, B: TransformerOps> {
    completions: Vec<Completion>,
    shared_forward: SharedForward<'a, B>,
}

impl<'a, B: TransformerOps> RolloutSampler<'a, B> {
    /// Samples and grades the replies. If they come from a training forward pass, `extra` is part of that pass, and all
    /// sequences are marked with their place in it.
    pub fn sample(&self, extra: &mut [Sequence]) -> Result<SampledRollouts<'a, B>> {
        let decoder = self.model.decoder;
        let data_parallel = &decoder.ranks.data;
        let requests = self.requests();

        let local = decoder.with_expert_parallel(self.model.adapters, || {
            Ok(self.sample_from_training_forward(data_parallel.shard(&requests), data_parallel.shard(extra)))
        })?;
        // Either all ranks sample from the pass that trains, or none does.
        let [num_unable] = data_parallel.all_reduce_f64([f64::from(local.is_none())]);
        let mut shared_forward = None;
        let replies: Vec<Reply> = match local.filter(|_| num_unable == 0.0) {
            Some(local) => {
                shared_forward = Some(local.shared_forward);
                let completions = data_parallel.all_gather_objects(local.completions);
                completions
                    .into_iter()
                    .map(|completion| self.prompt_set.decode_completion(self.pretrained, completion))
                    .collect()
            }
            None => self.prompt_set.generate(
                self.pretrained,
                self.model.adapters,
                &requests,
                &StopOnlyMonitor(self.monitor),
            )?,
        };

        let examples = self.prompt_set.pair_with_examples(&requests, &replies);
        let graded = self.prompt_set.task.grade(&examples, &StopOnlyMonitor(self.monitor))?;
        let grades: Vec<Option<f64>> = graded.iter().map(|reply| reply.grade.score).collect();
        let scores = scores_with_failures(&grades);
        let metrics = self.metrics(&replies, &graded, &scores);

        let mut allowed_sets = HashSet::new();
        let mut rollouts = Vec::with_capacity(replies.len());
        for ((request, reply), score) in requests.iter().zip(replies).zip(scores) {
            let prompt = &self.prompt_set.prompts[request.row];
            let sample = Sample::from_prompt_and_reply(prompt, &reply.token_ids);
            let sequence = match &self.prompt_set.decode_config.json {
                Some(grammar) => {
                    let targets = grammar.target_tokens(&sample.tokens, prompt.len(), &mut allowed_sets);
                    Sequence::with_targets(sample, targets)
                }
                None => Sequence::from_sample(sample, self.model.labels),
            };
            rollouts.push(Rollout { sequence, reply, reward: self.reward(score) });
        }
        if shared_forward.is_some() {
            self.record_shared_positions(&mut rollouts, extra);
        }
        let groups = rollouts.chunks(self.samples_per_prompt).map(<[Rollout]>::to_vec).collect();
        Ok(SampledRollouts { groups, shared_forward, metrics })
    }

    fn requests(&self) -> Vec<RolloutRequest> {
        let seed = self.prompt_set.task.config.settings.seed;
        let mut requests = Vec::new();
        for &row in self.rows {
            for sample in 0..self.samples_per_prompt {
                let rng = stream(seed, "rollout", &[self.step as u64, row as u64, sample as u64]);
                requests.push(RolloutRequest { row, adapter_id: 0, rng });
            }
        }
        requests
    }

    /// Samples the replies that generation would give from the forward pass that also trains them. That is possible if
    /// one token tells all labels apart, and everything fits in one micro-batch.
    fn sample_from_training_forward(
        &self,
        requests: &[RolloutRequest],
        extra: &[Sequence],
    ) -> Option<LocalSamples<'a, B>> {
        let labels: &ChoiceTrie = self.model.labels?;
        if !labels.branches_once() || requests.is_empty() {
            return None;
        }
        let common_start = labels.forced_tokens(&[]);
        let inputs: Vec<Vec<u32>> = requests
            .iter()
            .map(|request| [&self.prompt_set.prompts[request.row], &common_start[..]].concat())
            .collect();

        // The longer sequences go first, so that each prompt and its label are one segment of the batch.
        let all_inputs = extra.iter().map(Sequence::input_tokens).chain(inputs.iter().map(Vec::as_slice));
        let PackedBatch { batch, rows: token_rows } =
            Batch::with_shared_prefixes(self.model.decoder.config.cache_spec(), all_inputs, self.micro_batch_tokens);
        if token_rows.len() < extra.len() + requests.len() {
            return None;
        }

        // Each request has one target, the token that decides. Those rows come first, and then those of `extra`.
        let (extra_rows, request_rows) = token_rows.split_at(extra.len());
        let mut output_rows = Vec::new();
        let mut target_rows = Vec::new();
        for token_rows in request_rows {
            target_rows.push(vec![output_rows.len() as u32]);
            output_rows.push(*token_rows.last()?);
        }
        for (sequence, token_rows) in extra.iter().zip(extra_rows) {
            let first_row = output_rows.len() as u32;
            output_rows.extend(sequence.targets.iter().map(|target| token_rows[target.position - 1]));
            target_rows.push((first_row..output_rows.len() as u32).collect());
        }
        let forward = MicroBatchForward::run(self.model, batch, output_rows);

        let logits = forward.label_logits(requests.len()); // [num_requests, num_label_tokens]
        let sampling = self.prompt_set.decode_config.sampling;
        let mut completions = Vec::with_capacity(requests.len());
        for (logits, request) in logits.chunks(labels.tokens().len()).zip(requests) {
            let rest = labels.sample(&common_start, logits, sampling, &mut request.rng.clone())?;
            let token_ids = [&common_start[..], &rest].concat();
            completions.push(Completion::stopped(token_ids));
        }
        Some(LocalSamples { completions, shared_forward: SharedForward { step: self.step, forward, target_rows } })
    }

    /// Records where each sequence stands in its rank's forward pass: first come its rollouts, and then its extras.
    fn record_shared_positions(&self, rollouts: &mut [Rollout], extra: &mut [Sequence]) {
        let data_parallel = &self.model.decoder.ranks.data;
        for rank in 0..data_parallel.size {
            let rollout_range = data_parallel.shard_range_of(rank, rollouts.len());
            let extra_range = data_parallel.shard_range_of(rank, extra.len());
            let sampled = rollouts[rollout_range].iter_mut().map(|rollout| &mut rollout.sequence);
            for (index, sequence) in sampled.chain(&mut extra[extra_range]).enumerate() {
                sequence.shared_forward = Some(SharedForwardPosition { step: self.step, rank, index });
            }
        }
    }

    fn is_graded_by_accuracy(&self) -> bool {
        self.prompt_set.task.grader_metric() == Metric::Accuracy
    }

    fn reward(&self, score: f64) -> f64 {
        if self.is_graded_by_accuracy() { 2.0 * score - 1.0 } else { score }
    }

    fn metrics(&self, replies: &[Reply], graded: &[GradedReply], scores: &[f64]) -> StepMetrics {
        let num_replies = replies.len() as f64;
        let mean_score = scores.iter().sum::<f64>() / num_replies;
        let accuracy = self.is_graded_by_accuracy().then_some(mean_score);
        let num_ungraded = graded.iter().filter(|reply| reply.grade.score.is_none()).count();
        let num_tokens: usize = replies.iter().map(|reply| reply.token_ids.len()).sum();

        let is_uniform = |scores: &[f64]| scores.iter().all(|score| *score == scores[0]);
        let mut uniform_groups = None;
        let mut is_flat = scores.len() > 1 && is_uniform(scores);
        if self.samples_per_prompt > 1 {
            let num_uniform = scores.chunks(self.samples_per_prompt).filter(|group| is_uniform(group)).count();
            uniform_groups = Some(num_uniform as f64 / self.rows.len() as f64);
            is_flat = num_uniform == self.rows.len();
        }

        let task_kind = self.prompt_set.task.settings.kind;
        StepMetrics {
            metrics: json!({
                "reward": self.reward(mean_score),
                "accuracy": accuracy,
                "ungraded": (num_ungraded > 0).then_some(num_ungraded),
                "length": num_tokens as f64 / num_replies,
                "uniform_groups": uniform_groups,
            }),
            status: format!("reward {:+.2}", self.reward(mean_score)),
            flat_reward_advice: is_flat.then(|| flat_reward_advice(replies, &graded[0], accuracy, task_kind)),
        }
    }
}

/// Says why the rewards of a step did not vary, and what to try.
fn flat_reward_advice(replies: &[Reply], example: &GradedReply, accuracy: Option<f64>, kind: TaskKind) -> String {
    if accuracy == Some(1.0) {
        return "every reply was right, so there is nothing to learn. Try harder rows.".into();
    }
    if accuracy != Some(0.0) {
        return "all samples of each prompt earned the same. Try a higher `method.temperature` or more `method.samples`."
            .into();
    }
    let last_resort = if kind == TaskKind::Exact {
        "a `task.pattern` that finds the answer, or a `choice` task"
    } else {
        "easier rows, or a larger model"
    };
    let all_truncated = replies.iter().all(|reply| reply.finish_reason == FinishReason::Length);
    let truncation = if all_truncated { "; all replies were also cut off by `task.max_new_tokens`" } else { "" };
    format!(
        "every reply was wrong; one was {} where the target is {}. The base model must be right now and then. Try a clearer \
         `task.system`, a `task.prefill`, {last_resort}{truncation}.",
        excerpt(&example.text),
        excerpt(example.target),
    )
}
