//! Teacher forcing: the log-probabilities and values of given tokens.

use burn::tensor::Tensor;

use super::choice_trie::ChoiceTrie;
use super::target_tokens::{TargetToken, lm_head_for_targets, target_tokens};
use crate::adapter::{ActiveAdapters, InferenceWork};
use crate::backend::TransformerOps;
use crate::backend::lm_head::TokenScore;
use crate::data::Sample;
use crate::model::{Batch, Decoder, PackedBatch};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

/// The most tokens in one forward pass of scoring, unless one text alone has more.
pub const SCORE_BATCH_TOKENS: usize = 1024;
/// The most samples in one forward pass. Samples that repeat others add no tokens, so they need a limit of their own.
pub(super) const SCORE_BATCH_SAMPLES: usize = 1024;

/// Returns for each sequence the log-probability of every token after the first.
pub fn log_probs<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    sequences: &[Vec<u32>],
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<f32>>> {
    let samples: Vec<Sample> = sequences.iter().map(|tokens| Sample::trained_from(1, tokens.clone())).collect();
    let samples: Vec<&Sample> = samples.iter().collect();
    let scores = teacher_forced(decoder, adapters, &samples, None, monitor)?;
    Ok(scores.iter().map(|scores| scores.iter().map(|score| score.log_prob).collect()).collect())
}

/// Returns for each sample the scores of its [`target_tokens`]. The data-parallel ranks divide the samples among them.
pub fn teacher_forced<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    samples: &[&Sample],
    choices: Option<&ChoiceTrie>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<TokenScore>>> {
    decoder.map_data_parallel(adapters, &under_first_adapter(samples), |shard| {
        teacher_forced_per_adapter(decoder, adapters, shard, choices, SCORE_BATCH_TOKENS, monitor)
    })
}

/// Returns for each sample the scores of its [`target_tokens`], under the adapter whose id it is paired with.
///
/// This rank scores all of them, in forward passes of about `max_batch_tokens`.
pub fn teacher_forced_per_adapter<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    samples: &[(u32, &Sample)],
    choices: Option<&ChoiceTrie>,
    max_batch_tokens: usize,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<TokenScore>>> {
    let work = InferenceWork { num_tokens: samples.iter().map(|(_, sample)| sample.len()).sum(), num_passes: 1 };
    let adapters = &adapters.for_inference(work, decoder.weight_dtype, decoder.device_profile());
    let chunk_rows = decoder.loss_chunk_tokens();
    let find_targets = |sample: &Sample| target_tokens(sample, choices);
    let score = |hidden: &Tensor<B, 2>, targets: &[&TargetToken]| {
        let lm_head = decoder.lm_head(choices.map(ChoiceTrie::tokens), adapters);
        lm_head_for_targets(lm_head, targets.iter().copied(), choices.is_some(), chunk_rows).score(hidden)
    };
    score_in_batches(decoder, adapters, samples, max_batch_tokens, find_targets, score, monitor)
}

/// Returns for each sample the Q-value of its last target token, or `None` if the adapter has no value heads.
pub fn final_values<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    samples: &[&Sample],
    monitor: &dyn Monitor,
) -> Result<Option<Vec<f32>>> {
    let Some(value_heads) = &adapters.value_heads else {
        return Ok(None);
    };
    let last_target = |sample: &Sample| match target_tokens(sample, None).pop() {
        Some(last) => vec![last],
        None => Vec::new(),
    };
    let q_values = |hidden: &Tensor<B, 2>, targets: &[&TargetToken]| {
        let tokens: Vec<u32> = targets.iter().map(|token| token.target).collect();
        value_heads.target_q(hidden, &tokens)
    };
    let values = decoder.map_data_parallel(adapters, &under_first_adapter(samples), |shard| {
        score_in_batches(decoder, adapters, shard, SCORE_BATCH_TOKENS, last_target, q_values, monitor)
    })?;
    Ok(Some(values.concat()))
}

/// Pairs each sample with the id of the first, and usually only, adapter.
fn under_first_adapter<'a>(samples: &[&'a Sample]) -> Vec<(u32, &'a Sample)> {
    samples.iter().map(|&sample| (0, sample)).collect()
}

/// Returns for each sample one result for each target that `find_targets` finds in it.
///
/// `score` makes the results of a batch, from its targets and the hidden states `[targets, hidden_size]` that predict
/// them.
fn score_in_batches<B: TransformerOps, T>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    samples: &[(u32, &Sample)],
    max_batch_tokens: usize,
    find_targets: impl Fn(&Sample) -> Vec<TargetToken>,
    score: impl Fn(&Tensor<B, 2>, &[&TargetToken]) -> Vec<T>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<T>>> {
    let mut results = Vec::new();
    while results.len() < samples.len() {
        check_stop(monitor)?;
        monitor.progress(Stage::Score, results.len() as u64, samples.len() as u64);

        // The batch draws samples until it is full, so targets are found for those and for at most one more.
        let mut targets_by_sample = Vec::new();
        let inputs = samples[results.len()..].iter().take(SCORE_BATCH_SAMPLES).map(|&(adapter_id, sample)| {
            let targets = find_targets(sample);
            let input_len = targets.last().map_or(0, |last| last.position);
            targets_by_sample.push(targets);
            (adapter_id, &sample.tokens[..input_len])
        });
        let PackedBatch { batch, rows: rows_by_sample } =
            Batch::with_shared_prefixes_per_adapter(decoder.config.cache_spec(), inputs, max_batch_tokens);
        targets_by_sample.truncate(rows_by_sample.len());

        let mut output_rows = Vec::new();
        for (targets, rows) in targets_by_sample.iter().zip(&rows_by_sample) {
            output_rows.extend(targets.iter().map(|target| rows[target.position - 1]));
        }
        let batch_targets: Vec<&TargetToken> = targets_by_sample.iter().flatten().collect();
        let scores = if batch_targets.is_empty() {
            Vec::new()
        } else {
            score(&decoder.forward(&batch, &output_rows, adapters), &batch_targets)
        };

        let mut scores = scores.into_iter();
        for targets in &targets_by_sample {
            results.push(scores.by_ref().take(targets.len()).collect());
        }
    }
    monitor.progress(Stage::Score, results.len() as u64, samples.len() as u64);
    Ok(results)
}
