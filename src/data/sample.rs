//! Tokens to learn from.

use std::ops::Range;

use rayon::prelude::*;

use crate::util::error::Result;

/// Tokens that see each other, and which of them are trained.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sample {
    pub tokens: Vec<u32>,
    /// Never the first, since nothing predicts it.
    pub loss_mask: Vec<bool>,
}

impl Sample {
    pub fn new(tokens: Vec<u32>, mut trained: Vec<bool>) -> Self {
        trained.iter_mut().take(1).for_each(|first| *first = false);
        Self { tokens, loss_mask: trained }
    }

    /// Trained from position `first` on.
    pub fn trained_from(first: usize, tokens: Vec<u32>) -> Self {
        let trained = (0..tokens.len()).map(|position| position >= first).collect();
        Self::new(tokens, trained)
    }

    /// With only the reply trained.
    pub fn from_prompt_and_reply(prompt: &[u32], reply: &[u32]) -> Self {
        Self::trained_from(prompt.len(), [prompt, reply].concat())
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The positions of the trained tokens.
    pub fn target_positions(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.len()).filter(|&position| self.loss_mask[position])
    }

    /// The tokens that must be read to predict all trained ones.
    pub fn input_tokens(&self) -> &[u32] {
        &self.tokens[..self.target_positions().next_back().unwrap_or(0)]
    }

    pub(super) fn append(&mut self, other: &Self, from: usize) {
        self.tokens.extend(&other.tokens[from..]);
        self.loss_mask.extend(&other.loss_mask[from..]);
    }

    /// What `encode` makes of each row, on all threads. The error is that of the first bad row.
    ///
    /// Until all are done, the tokens of many rows share a buffer. A small one for each would be left among the
    /// tokenizer's scraps, and the allocator would grow slower with every row.
    pub fn encode_all<R: Sync, T: Send>(
        rows: &[R],
        encode: impl Fn(&R) -> Result<(Self, T)> + Sync,
    ) -> Result<Vec<(Self, T)>> {
        let bundle = |rows: &[R]| {
            let (mut joined, mut parts) = (Self::default(), Vec::with_capacity(rows.len()));
            for row in rows {
                let (sample, extra) = encode(row)?;
                parts.push((joined.len()..joined.len() + sample.len(), extra));
                joined.append(&sample, 0);
            }
            Ok((joined, parts))
        };
        let share = rows.len().div_ceil(4 * rayon::current_num_threads()).clamp(1, 2048);
        let mut all = Vec::with_capacity(rows.len());
        for bundle in rows.par_chunks(share).map(bundle).collect::<Vec<Result<_>>>() {
            let (joined, parts) = bundle?;
            all.extend(parts.into_iter().map(|(range, extra)| (joined.slice(range), extra)));
        }
        Ok(all)
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        Self::new(self.tokens[range.clone()].to_vec(), self.loss_mask[range].to_vec())
    }

    /// In pieces of at most `limit` tokens. Each begins with the last token of the one before, so all are predicted once.
    pub fn chunks(&self, limit: usize) -> Vec<Self> {
        let starts = (0..self.len().saturating_sub(1)).step_by(limit - 1);
        starts.map(|start| self.slice(start..self.len().min(start + limit))).collect()
    }
}
