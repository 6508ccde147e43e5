//! The probability of given tokens.

use burn::tensor::Tensor;

use super::{ChoiceTrie, TargetToken, lm_head_for_targets, target_tokens};
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::backend::lm_head::TokenScore;
use crate::data::Sample;
use crate::model::{Batch, Decoder};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

/// Tokens in one forward pass, unless one text alone has more.
pub const SCORE_BATCH_TOKENS: usize = 1024;

/// For each sequence, the log-probability of every token after the first.
pub fn log_probs<B: TransformerOps>(
    decoder: &Decoder<B>,
    overlay: &ActiveAdapters<B>,
    sequences: &[Vec<u32>],
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<f32>>> {
    let samples = Vec::from_iter(sequences.iter().map(|tokens| Sample::trained_from(1, tokens.clone())));
    let scored = teacher_forced(decoder, overlay, &Vec::from_iter(&samples), None, monitor)?;
    Ok(scored.iter().map(|scores| scores.iter().map(|scores| scores.log_prob).collect()).collect())
}

/// For each sample, the scores of its [`decisions`]. The ranks share them out.
pub fn teacher_forced<B: TransformerOps>(
    decoder: &Decoder<B>,
    overlay: &ActiveAdapters<B>,
    samples: &[&Sample],
    choices: Option<&ChoiceTrie>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<TokenScore>>> {
    let samples = Vec::from_iter(samples.iter().map(|&sample| (0, sample)));
    decoder.map_data_parallel(overlay, &samples, |own| {
        teacher_forced_per_adapter(decoder, overlay, own, choices, SCORE_BATCH_TOKENS, monitor)
    })
}

/// The same for this rank's own samples, each under its member of the overlay, in passes of about `budget` tokens.
pub fn teacher_forced_per_adapter<B: TransformerOps>(
    decoder: &Decoder<B>,
    overlay: &ActiveAdapters<B>,
    samples: &[(u32, &Sample)],
    choices: Option<&ChoiceTrie>,
    budget: usize,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<TokenScore>>> {
    let score = |hidden: &Tensor<B, 2>, decided: &[&TargetToken]| {
        let head = decoder.lm_head_weight(choices.map(ChoiceTrie::tokens), overlay);
        lm_head_for_targets(head, decided.iter().copied(), choices.is_some()).score(hidden)
    };
    in_passes(decoder, overlay, samples, budget, |sample| target_tokens(sample, choices), score, monitor)
}

/// For each sample, what the overlay's critic expects of its last trained token. `None` without a critic.
pub fn final_values<B: TransformerOps>(
    decoder: &Decoder<B>,
    overlay: &ActiveAdapters<B>,
    samples: &[&Sample],
    monitor: &dyn Monitor,
) -> Result<Option<Vec<f32>>> {
    let Some(critic) = &overlay.value_heads else { return Ok(None) };
    let samples = Vec::from_iter(samples.iter().map(|&sample| (0, sample)));
    let last = |sample: &Sample| Vec::from_iter(target_tokens(sample, None).pop());
    let value = |hidden: &Tensor<B, 2>, decided: &[&TargetToken]| {
        critic.target_q(hidden, &Vec::from_iter(decided.iter().map(|decision| decision.target)))
    };
    let work = |own: &[_]| in_passes(decoder, overlay, own, SCORE_BATCH_TOKENS, last, value, monitor);
    Ok(Some(decoder.map_data_parallel(overlay, &samples, work)?.concat()))
}

/// For each sample, what `judge` makes of the hidden states at the decisions that `decide` finds in it.
fn in_passes<B: TransformerOps, T>(
    decoder: &Decoder<B>,
    overlay: &ActiveAdapters<B>,
    samples: &[(u32, &Sample)],
    budget: usize,
    decide: impl Fn(&Sample) -> Vec<TargetToken>,
    judge: impl Fn(&Tensor<B, 2>, &[&TargetToken]) -> Vec<T>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<T>>> {
    let mut results = Vec::new();
    while results.len() < samples.len() {
        check_stop(monitor)?;
        monitor.progress(Stage::Score, results.len() as u64, samples.len() as u64);
        let mut decided = Vec::new();
        let read = samples[results.len()..].iter().take(SCORE_BATCH_TOKENS).map(|&(member, sample)| {
            (member, &sample.tokens[..decided.push_mut(decide(sample)).last().map_or(0, |last| last.position)])
        });
        let (batch, rows) = Batch::with_shared_prefixes_per_adapter(read, budget);
        decided.truncate(rows.len());
        let all = decided.iter().zip(&rows).flat_map(|(own, rows)| own.iter().map(|one| (rows[one.position - 1], one)));
        let (rows, all): (Vec<u32>, Vec<&TargetToken>) = all.unzip();
        let judged = if all.is_empty() { Vec::new() } else { judge(&decoder.forward(&batch, &rows, overlay), &all) };
        let mut judged = judged.into_iter();
        results.extend(decided.iter().map(|own| judged.by_ref().take(own.len()).collect()));
    }
    monitor.progress(Stage::Score, results.len() as u64, samples.len() as u64);
    Ok(results)
}
