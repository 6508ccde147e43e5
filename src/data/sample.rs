//! A training sample: token ids and their loss mask.

use std::ops::Range;

use rayon::prelude::*;

use super::table::BadRows;
use crate::util::error::Result;

/// The most rows that one task of [`Sample::encode_all`] encodes.
const MAX_ROWS_PER_TASK: usize = 1024;
/// The rows are encoded in blocks that double in size. Work ends after the block in which the bad rows reach the size
/// of the first, so a fault that every row has is soon reported, however slowly each fails.
const FIRST_BLOCK_ROWS: usize = 32;
const MAX_BLOCK_ROWS: usize = 32_768;

/// A sequence of tokens that attend to each other, and which of them count towards the loss.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sample {
    pub tokens: Vec<u32>,
    /// For each token, whether it is a target. The first never is, since nothing predicts it.
    pub loss_mask: Vec<bool>,
}

impl Sample {
    /// Creates a sample, and takes its first token out of the loss.
    pub fn new(tokens: Vec<u32>, mut loss_mask: Vec<bool>) -> Self {
        if let Some(first) = loss_mask.first_mut() {
            *first = false;
        }
        Self { tokens, loss_mask }
    }

    /// Creates a sample whose targets are the tokens from position `first_target` on.
    pub fn trained_from(first_target: usize, tokens: Vec<u32>) -> Self {
        let loss_mask = (0..tokens.len()).map(|position| position >= first_target).collect();
        Self::new(tokens, loss_mask)
    }

    /// Creates a sample whose targets are the tokens of the `reply`.
    pub fn from_prompt_and_reply(prompt: &[u32], reply: &[u32]) -> Self {
        Self::trained_from(prompt.len(), [prompt, reply].concat())
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Returns the positions of the tokens that count towards the loss.
    pub fn target_positions(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.len()).filter(|&position| self.loss_mask[position])
    }

    /// Returns the tokens that the model must read to predict every target: all those before the last target.
    pub fn input_tokens(&self) -> &[u32] {
        let last_target = self.target_positions().next_back().unwrap_or(0);
        &self.tokens[..last_target]
    }

    /// Returns a `range` of the tokens as a sample of its own, whose first token is no target.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self::new(self.tokens[range.clone()].to_vec(), self.loss_mask[range].to_vec())
    }

    /// Splits the sample into chunks of at most `max_len` tokens. Each begins with the last token of the one before, so
    /// every target is predicted exactly once.
    pub fn chunks(&self, max_len: usize) -> Vec<Self> {
        let starts = (0..self.len().saturating_sub(1)).step_by(max_len - 1);
        starts.map(|start| self.slice(start..self.len().min(start + max_len))).collect()
    }

    /// Appends `other` without its first `skip` tokens.
    pub(super) fn append(&mut self, other: &Self, skip: usize) {
        self.tokens.extend(&other.tokens[skip..]);
        self.loss_mask.extend(&other.loss_mask[skip..]);
    }

    /// Applies `encode` to every row, on all threads, and gives `take` each row with its result, in order.
    ///
    /// The result is a sample and anything else that the caller needs of the row. Returns the rows on which either
    /// function failed.
    pub fn encode_all<'r, R: Sync, T: Send>(
        mut rows: &'r [R],
        encode: impl Fn(&R) -> Result<(Self, T)> + Sync,
        mut take: impl FnMut(&'r R, Self, T) -> Result<()>,
    ) -> BadRows {
        let mut bad_rows = BadRows::default();
        let mut block_rows = FIRST_BLOCK_ROWS;
        while !rows.is_empty() {
            if bad_rows.count() >= FIRST_BLOCK_ROWS {
                bad_rows.has_unchecked_rows = true;
                break;
            }
            let block;
            (block, rows) = rows.split_at(block_rows.min(rows.len()));
            block_rows = MAX_BLOCK_ROWS.min(2 * block_rows);

            let rows_per_task = block.len().div_ceil(4 * rayon::current_num_threads()).min(MAX_ROWS_PER_TASK);
            let buffers: Vec<SampleBuffer<T>> =
                block.par_chunks(rows_per_task).map(|rows| SampleBuffer::encode(rows, &encode)).collect();
            for (task_rows, SampleBuffer { concatenated, rows: results }) in block.chunks(rows_per_task).zip(buffers) {
                for (row, result) in task_rows.iter().zip(results) {
                    let taken =
                        result.and_then(|BufferedRow { range, extra }| take(row, concatenated.slice(range), extra));
                    bad_rows.keep_ok(taken);
                }
            }
        }
        bad_rows
    }
}

/// The samples of many rows in one allocation, in which they stay until their block is encoded.
///
/// A small allocation for each row would be left among the tokenizer's freed temporaries. That fragments the heap, and
/// the allocator would grow slower with every row.
struct SampleBuffer<T> {
    concatenated: Sample,
    rows: Vec<Result<BufferedRow<T>>>,
}

struct BufferedRow<T> {
    /// The positions of the row's tokens in the buffer.
    range: Range<usize>,
    extra: T,
}

impl<T> SampleBuffer<T> {
    fn encode<R>(rows: &[R], encode: impl Fn(&R) -> Result<(Sample, T)>) -> Self {
        let mut concatenated = Sample::default();
        let buffer_row = |row: &R| {
            let (sample, extra) = encode(row)?;
            let start = concatenated.len();
            concatenated.append(&sample, 0);
            Ok(BufferedRow { range: start..concatenated.len(), extra })
        };
        let rows = rows.iter().map(buffer_row).collect();
        Self { concatenated, rows }
    }
}
