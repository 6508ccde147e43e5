//! The probability of given tokens.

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
    let scored = teacher_forced(decoder, overlay, &Vec::from_iter(&samples), monitor)?;
    Ok(scored.iter().map(|scores| scores.iter().map(|scores| scores.log_prob).collect()).collect())
}

/// For each sample, the scores of its trained tokens.
pub fn teacher_forced<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    samples: &[&Sample],
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Scores>>> {
    let mut scored = Vec::new();
    while scored.len() < samples.len() {
        check_stop(monitor)?;
        monitor.progress(Stage::Score, scored.len() as u64, samples.len() as u64);
        let rest = &samples[scored.len()..];
        let (batch, rows) =
            Batch::forest(rest.iter().take(SCORED_TOGETHER).map(|sample| sample.read()), SCORED_TOGETHER);
        let together = &rest[..rows.len()];
        let targets = together.iter().zip(&rows);
        let targets = targets.flat_map(|(sample, rows)| sample.targets().map(|at| (rows[at - 1], sample.tokens[at])));
        let (rows, taken): (Vec<u32>, Vec<u32>) = targets.unzip();
        let mut scores = Vec::new().into_iter();
        if !taken.is_empty() {
            let hidden = decoder.forward(&batch, &rows, overlay);
            scores = Outcomes::new(decoder.head(None, overlay), taken).score(&hidden).into_iter();
        }
        scored.extend(together.iter().map(|sample| scores.by_ref().take(sample.targets().count()).collect()));
    }
    monitor.progress(Stage::Score, scored.len() as u64, samples.len() as u64);
    Ok(scored)
}
