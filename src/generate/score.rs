//! The probability of given tokens.

use super::{Choices, Decision, decisions, outcomes};
use crate::adapter::Overlay;
use crate::backend::head::Scores;
use crate::backend::{Kernels, Rows};
use crate::data::Sample;
use crate::error::Result;
use crate::model::{Batch, Decoder};
use crate::monitor::{Monitor, Stage, check_stop};

/// Tokens in one forward pass, unless one text alone has more.
pub const SCORED_TOGETHER: usize = 1024;

/// For each sequence, the log-probability of every token after the first.
pub fn log_probs<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    sequences: &[Vec<u32>],
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<f32>>> {
    let samples = Vec::from_iter(sequences.iter().map(|tokens| Sample::trained_from(1, tokens.clone())));
    let scored = teacher_forced(decoder, overlay, &Vec::from_iter(&samples), None, monitor)?;
    Ok(scored.iter().map(|scores| scores.iter().map(|scores| scores.log_prob).collect()).collect())
}

/// For each sample, the scores of its [`decisions`]. The ranks share them out.
pub fn teacher_forced<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[&Sample],
    choices: Option<&Choices>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Scores>>> {
    let samples = Vec::from_iter(samples.iter().map(|&sample| (0, sample)));
    decoder.share(overlay, &samples, |own| scores_by_member(decoder, overlay, own, choices, SCORED_TOGETHER, monitor))
}

/// The same for this rank's own samples, each under its member of the overlay, in passes of about `budget` tokens.
pub fn scores_by_member<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[(u32, &Sample)],
    choices: Option<&Choices>,
    budget: usize,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Scores>>> {
    let score = |hidden: &Rows<B>, decided: &[&Decision]| {
        let head = decoder.head(choices.map(Choices::tokens), overlay);
        outcomes(head, decided.iter().copied(), choices.is_some()).score(hidden)
    };
    in_passes(decoder, overlay, samples, budget, |sample| decisions(sample, choices), score, monitor)
}

/// For each sample, what the overlay's critic expects of its last trained token. `None` without a critic.
pub fn final_values<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[&Sample],
    monitor: &dyn Monitor,
) -> Result<Option<Vec<f32>>> {
    let Some(critic) = &overlay.critic else { return Ok(None) };
    let samples = Vec::from_iter(samples.iter().map(|&sample| (0, sample)));
    let last = |sample: &Sample| Vec::from_iter(decisions(sample, None).pop());
    let value = |hidden: &Rows<B>, decided: &[&Decision]| {
        critic.of_taken(hidden, &Vec::from_iter(decided.iter().map(|decision| decision.taken)))
    };
    let work = |own: &[_]| in_passes(decoder, overlay, own, SCORED_TOGETHER, last, value, monitor);
    Ok(Some(decoder.share(overlay, &samples, work)?.concat()))
}

/// For each sample, what `judge` makes of the hidden states at the decisions that `decide` finds in it.
fn in_passes<B: Kernels, T>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[(u32, &Sample)],
    budget: usize,
    decide: impl Fn(&Sample) -> Vec<Decision>,
    judge: impl Fn(&Rows<B>, &[&Decision]) -> Vec<T>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<T>>> {
    let mut results = Vec::new();
    while results.len() < samples.len() {
        check_stop(monitor)?;
        monitor.progress(Stage::Score, results.len() as u64, samples.len() as u64);
        let mut decided = Vec::new();
        let read = samples[results.len()..].iter().take(SCORED_TOGETHER).map(|&(member, sample)| {
            (member, &sample.tokens[..decided.push_mut(decide(sample)).last().map_or(0, |last| last.at)])
        });
        let (batch, rows) = Batch::forests(read, budget);
        decided.truncate(rows.len());
        let all = decided.iter().zip(&rows).flat_map(|(own, rows)| own.iter().map(|one| (rows[one.at - 1], one)));
        let (rows, all): (Vec<u32>, Vec<&Decision>) = all.unzip();
        let judged = if all.is_empty() { Vec::new() } else { judge(&decoder.forward(&batch, &rows, overlay), &all) };
        let mut judged = judged.into_iter();
        results.extend(decided.iter().map(|own| judged.by_ref().take(own.len()).collect()));
    }
    monitor.progress(Stage::Score, results.len() as u64, samples.len() as u64);
    Ok(results)
}
