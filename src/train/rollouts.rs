//! Sampling and grading the replies of one step.

use std::collections::HashSet;

use super::accumulate::SharedForward;
use super::policy_forward::{MicroBatchForward, TrainedModel};
use super::rollout_metrics::GradedStep;
use super::step_metrics::{StepMetrics, mean};
use crate::backend::TransformerOps;
use crate::config::{CutReplies, Metric};
use crate::data::Sample;
use crate::generate::{ChoiceTrie, Completion, FinishReason, Reply};
use crate::method::{Rollout, Sequence, SharedForwardPosition};
use crate::model::{Batch, PackedBatch};
use crate::pretrained::Pretrained;
use crate::task::{PromptSet, RolloutRequest, failure_score, scores_with_failures};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, StopOnlyMonitor};
use crate::util::random::stream;

pub struct RolloutSampler<'a, B: TransformerOps> {
    pub pretrained: &'a Pretrained<B>,
    pub model: &'a TrainedModel<'a, B>,
    pub prompt_set: &'a PromptSet<'a>,
    /// The step's rows of the prompt set.
    pub rows: &'a [usize],
    pub samples_per_prompt: usize,
    pub cut_replies: CutReplies,
    pub micro_batch_tokens: usize,
    pub step: usize,
    /// How many times the step has sampled before.
    pub redraw: usize,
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
            None => self.generate(&requests)?,
        };

        let examples = self.prompt_set.pair_with_examples(&requests, &replies);
        let graded = self.prompt_set.task.grade(&examples, &StopOnlyMonitor(self.monitor))?;
        let grades: Vec<Option<f64>> = graded.iter().map(|reply| reply.grade.score).collect();
        let mut scores = scores_with_failures(&grades);
        if self.cut_replies == CutReplies::Penalize {
            let penalty = failure_score(scores.iter().copied());
            for (score, reply) in scores.iter_mut().zip(&replies) {
                if reply.finish_reason == FinishReason::Length {
                    *score = penalty;
                }
            }
        }
        let rewards: Vec<f64> = scores.iter().map(|&score| self.reward(score)).collect();
        let graded_step = GradedStep {
            step: self.step,
            replies: &replies,
            graded: &graded,
            rewards: &rewards,
            group_size: self.samples_per_prompt,
            accuracy: mean(&scores).filter(|_| self.is_graded_by_accuracy()),
            task_kind: self.prompt_set.task.settings.kind,
        };
        let metrics = graded_step.metrics();

        let mut rollouts = Vec::with_capacity(replies.len());
        for ((sequence, reply), reward) in self.sequences(&requests, &replies).into_iter().zip(replies).zip(rewards) {
            rollouts.push(Rollout { sequence, reply, reward });
        }
        if shared_forward.is_some() {
            self.record_shared_positions(&mut rollouts, extra);
        }
        let groups = rollouts.chunks(self.samples_per_prompt).map(<[Rollout]>::to_vec).collect();
        Ok(SampledRollouts { groups, shared_forward, metrics })
    }

    pub fn requests(&self) -> Vec<RolloutRequest> {
        let seed = self.prompt_set.task.config.settings.seed;
        let mut requests = Vec::new();
        for &row in self.rows {
            // A row that is drawn again gets other random numbers.
            for sample in self.redraw * self.samples_per_prompt..(self.redraw + 1) * self.samples_per_prompt {
                let rng = stream(seed, "rollout", &[self.step as u64, row as u64, sample as u64]);
                requests.push(RolloutRequest { row, adapter_id: 0, rng });
            }
        }
        requests
    }

    pub fn generate(&self, requests: &[RolloutRequest]) -> Result<Vec<Reply>> {
        self.prompt_set.generate(self.pretrained, self.model.adapters, requests, &StopOnlyMonitor(self.monitor))
    }

    /// Joins each reply with its prompt. Its targets are the sampled tokens, under the constraint that they had.
    pub fn sequences(&self, requests: &[RolloutRequest], replies: &[Reply]) -> Vec<Sequence> {
        let mut allowed_sets = HashSet::new();
        let mut sequences = Vec::with_capacity(replies.len());
        for (request, reply) in requests.iter().zip(replies) {
            let prompt = &self.prompt_set.prompts[request.row];
            let sample = Sample::from_prompt_and_reply(prompt, &reply.token_ids);
            sequences.push(match &self.prompt_set.decode_config.json {
                Some(grammar) => {
                    let targets = grammar.target_tokens(&sample.tokens, prompt.len(), &mut allowed_sets);
                    Sequence::with_targets(sample, targets)
                }
                None => Sequence::from_sample(sample, self.model.labels),
            });
        }
        sequences
    }

    /// Samples the replies that generation would give from the forward pass that also trains them. That is possible if
    /// one token tells all labels apart, and everything fits in one micro-batch.
    fn sample_from_training_forward(
        &self,
        requests: &[RolloutRequest],
        extra: &[Sequence],
    ) -> Option<LocalSamples<'a, B>> {
        let labels: &ChoiceTrie = self.model.labels?;
        if !labels.branches_once() || requests.is_empty() || self.redraw > 0 {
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
}
