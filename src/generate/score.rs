//! The probability of given tokens.

use crate::adapter::Overlay;
use crate::backend::head::{self, Outcomes};
use crate::backend::{Kernels, to_host};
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
    let mut scored = Vec::new();
    while scored.len() < sequences.len() {
        check_stop(monitor)?;
        monitor.progress(Stage::Score, scored.len() as u64, sequences.len() as u64);
        let rest = &sequences[scored.len()..];
        let inputs = rest.iter().take(SCORED_TOGETHER).map(|tokens| &tokens[..tokens.len().saturating_sub(1)]);
        let (batch, rows) = Batch::forest(inputs, SCORED_TOGETHER);
        let taken: Vec<u32> = rest[..rows.len()].iter().flat_map(|tokens| tokens.iter().skip(1)).copied().collect();
        let mut scores = Vec::new();
        if !taken.is_empty() {
            let hidden = decoder.forward(&batch, &rows.concat(), overlay);
            let outcomes = Outcomes {
                weight: decoder.head(None),
                temperature: 1.0,
                taken,
                allowed: None,
                base: None,
                with_entropy: false,
            };
            scores = to_host(head::score::<B, B>(hidden, outcomes));
        }
        let mut log_probs = scores.into_iter().step_by(head::SCORES);
        scored.extend(rows.iter().map(|rows| log_probs.by_ref().take(rows.len()).collect()));
    }
    monitor.progress(Stage::Score, scored.len() as u64, sequences.len() as u64);
    Ok(scored)
}
