//! The probability of given tokens.

use super::Choices;
use crate::adapter::Overlay;
use crate::backend::Kernels;
use crate::backend::head::{Outcomes, Scores};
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

/// What a sample's trained tokens decide: each one's position, its outcome, and the outcomes that were allowed.
/// Without `choices` every token is a decision, and any outcome is allowed.
pub fn decisions(sample: &Sample, choices: Option<&Choices>) -> Vec<(usize, u32, Vec<u32>)> {
    match choices {
        None => sample.targets().map(|at| (at, sample.tokens[at], Vec::new())).collect(),
        Some(choices) => choices.decisions(&sample.tokens, sample.targets().next().unwrap_or(sample.len())).collect(),
    }
}

/// For each sample, the scores of its [`decisions`]. The ranks share them out.
pub fn teacher_forced<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[&Sample],
    choices: Option<&Choices>,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Scores>>> {
    decoder.share(overlay, samples, |samples| {
        let mut scored = Vec::new();
        while scored.len() < samples.len() {
            check_stop(monitor)?;
            monitor.progress(Stage::Score, scored.len() as u64, samples.len() as u64);
            let rest = &samples[scored.len()..];
            let (batch, rows) =
                Batch::forest(rest.iter().take(SCORED_TOGETHER).map(|sample| sample.read()), SCORED_TOGETHER);
            let decided = Vec::from_iter(rest[..rows.len()].iter().map(|sample| decisions(sample, choices)));
            let all = decided.iter().zip(&rows).flat_map(|(decided, rows)| {
                decided.iter().map(|(at, taken, allowed)| (rows[at - 1], *taken, allowed.clone()))
            });
            let (rows, taken, allowed): (Vec<u32>, Vec<u32>, Vec<_>) = all.collect();
            let mut scores = Vec::new().into_iter();
            if !taken.is_empty() {
                let outcomes = Outcomes::new(decoder.head(choices.map(Choices::tokens), overlay), taken);
                let outcomes = Outcomes { allowed: choices.map(|_| allowed), ..outcomes };
                scores = outcomes.score(&decoder.forward(&batch, &rows, overlay)).into_iter();
            }
            scored.extend(decided.iter().map(|decided| scores.by_ref().take(decided.len()).collect()));
        }
        monitor.progress(Stage::Score, scored.len() as u64, samples.len() as u64);
        Ok(scored)
    })
}

/// For each sample, what the overlay's critic expects of its last trained token. `None` without a critic.
pub fn final_values<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[&Sample],
    monitor: &dyn Monitor,
) -> Result<Option<Vec<f32>>> {
    let (Some(critic), mut values) = (&overlay.critic, Vec::new()) else { return Ok(None) };
    let work = |samples: &[&Sample]| {
        while values.len() < samples.len() {
            check_stop(monitor)?;
            let rest = &samples[values.len()..];
            let (batch, rows) =
                Batch::forest(rest.iter().take(SCORED_TOGETHER).map(|sample| sample.read()), SCORED_TOGETHER);
            let last = rest.iter().zip(&rows).map(|(sample, rows)| (rows[rows.len() - 1], sample.tokens[rows.len()]));
            let (rows, taken): (Vec<u32>, Vec<u32>) = last.unzip();
            values.extend(critic.of_taken(&decoder.forward(&batch, &rows, overlay), &taken));
        }
        Ok(values)
    };
    decoder.share(overlay, samples, work).map(Some)
}
