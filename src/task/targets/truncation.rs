//! What happens to a sample with more tokens than the limit: it is split, cut, dropped or refused.

use std::fmt::Display;

use crate::config::{TaskKind, TooLong};
use crate::data::Sample;
use crate::task::definition::Task;
use crate::util::error::{Error, Result};

pub struct Truncation {
    max_length: usize,
    strategy: TooLong,
    /// Whether the samples are documents without ratings, which can be split anywhere.
    is_plain_text: bool,
    /// Whether the loss is normalised over the labels, so that a reply cannot be trained in parts.
    labels_only: bool,
}

impl Truncation {
    pub fn new(task: &Task, max_length: usize, strategy: TooLong) -> Self {
        let labels_only = task.config.settings.method.labels_only;
        // What is left of a label that was cut may hold no choice between labels.
        let would_cut_labels = labels_only && matches!(strategy, TooLong::Cut | TooLong::CutStart);
        Self {
            max_length,
            strategy: if would_cut_labels { TooLong::Drop } else { strategy },
            is_plain_text: task.settings.kind == TaskKind::Text && !task.is_ilql(),
            labels_only,
        }
    }

    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// Returns the pieces of `sample` that fit. Each has a trained token, so there may be none.
    pub fn apply(&self, sample: Sample, location: &dyn Display) -> Result<Vec<Sample>> {
        let mut pieces = if sample.len() <= self.max_length { vec![sample] } else { self.shorten(&sample, location)? };
        pieces.retain(|piece| !piece.input_tokens().is_empty());
        Ok(pieces)
    }

    fn shorten(&self, sample: &Sample, location: &dyn Display) -> Result<Vec<Sample>> {
        let max_length = self.max_length;
        let length = effective_length(sample);
        // Each window trains at least half of its length, so a label of that many tokens stays whole.
        let can_use_windows = !self.labels_only || sample.target_positions().count() <= max_length / 2;
        Ok(match self.strategy {
            TooLong::Split | TooLong::Cut if self.is_plain_text => sample.chunks(max_length),
            TooLong::Split if can_use_windows => sliding_windows(sample, max_length),
            // Only tokens after the last trained one are lost.
            _ if length <= max_length => vec![sample.slice(0..max_length)],
            TooLong::Cut => vec![sample.slice(0..max_length)],
            TooLong::CutStart => vec![sample.slice(length - max_length..length)],
            TooLong::Drop => Vec::new(),
            TooLong::Refuse | TooLong::Split => {
                let problem = format!("the row has {length} tokens, and the limit is {max_length}");
                let help = "shorten it, raise `train.max_length`, or set `method.too_long` to \"cut\" or \"drop\"";
                return Err(Error::input(location, problem, help));
            }
        })
    }
}

/// Returns the length of `sample` up to and including its last trained token. What follows that token is never read.
pub fn effective_length(sample: &Sample) -> usize {
    sample.input_tokens().len() + 1
}

/// Splits `sample` into overlapping windows of at most `max_length` tokens.
///
/// Each trained token is trained in exactly one window, where it has at least half a window of context.
fn sliding_windows(sample: &Sample, max_length: usize) -> Vec<Sample> {
    let target_positions: Vec<usize> = sample.target_positions().collect();
    let mut remaining = &target_positions[..];
    let mut windows = Vec::new();
    while let Some(&first_target) = remaining.first() {
        let max_end = max_length.max(first_target + max_length / 2);
        let (in_window, later) = remaining.split_at(remaining.partition_point(|&position| position < max_end));
        let end = in_window[in_window.len() - 1] + 1;
        let start = end.saturating_sub(max_length);
        let loss_mask = (start..end).map(|position| position >= first_target && sample.loss_mask[position]).collect();
        windows.push(Sample::new(sample.tokens[start..end].to_vec(), loss_mask));
        remaining = later;
    }
    windows
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::util::random::stream;

    #[test]
    fn sliding_windows_train_each_token_once_with_its_context() {
        for seed in 0..200 {
            let mut rng = stream(seed, "windows", &[]);
            let length = rng.random_range(2..300u32);
            let max_length = rng.random_range(2..40);
            let trained_fraction = rng.random::<f64>();
            // Each token is its own position.
            let loss_mask = (0..length).map(|_| rng.random_bool(trained_fraction)).collect();
            let sample = Sample::new((0..length).collect(), loss_mask);

            let mut trained = Vec::new();
            for window in sliding_windows(&sample, max_length) {
                assert!(window.len() <= max_length);
                assert!(window.tokens.array_windows().all(|&[token, next]| next == token + 1));
                assert!(window.tokens[0] == 0 || window.target_positions().all(|position| position >= max_length / 2));
                trained.extend(window.target_positions().map(|position| window.tokens[position] as usize));
            }
            assert_eq!(trained, sample.target_positions().collect::<Vec<_>>(), "seed {seed}");
        }
    }
}
