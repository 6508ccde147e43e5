//! The order in which steps take the training rows.

use std::sync::{Mutex, PoisonError};

use rand::seq::SliceRandom;

use crate::util::random::stream;

/// Draws batches without replacement. Each epoch is a new shuffle, and a batch is a function of the seed and the step.
pub struct EpochSampler {
    num_rows: usize,
    pub batch_size: usize,
    last_batch: LastBatch,
    /// The shuffle that was used last, so that a step need not shuffle all rows.
    shuffle: Mutex<Option<Shuffle>>,
}

struct Shuffle {
    seed: u64,
    epoch: usize,
    rows: Vec<usize>,
}

/// What happens to the rows that do not fill an epoch's last batch, like PyTorch's `drop_last`.
#[derive(Debug, Clone, Copy)]
pub enum LastBatch {
    /// They make a smaller batch.
    Keep,
    /// They are left out of this epoch.
    Drop,
}

impl EpochSampler {
    /// A batch never has more rows than there are.
    pub fn new(num_rows: usize, batch_size: usize, last_batch: LastBatch) -> Self {
        Self { num_rows, batch_size: batch_size.min(num_rows), last_batch, shuffle: Mutex::new(None) }
    }

    /// Returns the number of steps that covers `epochs`.
    pub fn steps_in(&self, epochs: f64) -> usize {
        (epochs * self.steps_per_epoch() as f64 - 1e-9).ceil() as usize
    }

    pub fn steps_per_epoch(&self) -> usize {
        match self.last_batch {
            LastBatch::Keep => self.num_rows.div_ceil(self.batch_size),
            LastBatch::Drop => self.num_rows / self.batch_size,
        }
    }

    /// Returns the number of rows in the batch at `batch_index` of an epoch.
    pub fn batch_len(&self, batch_index: usize) -> usize {
        self.batch_size.min(self.num_rows - batch_index * self.batch_size)
    }

    /// Returns the rows of `step`, which is counted from 1.
    pub fn batch(&self, seed: u64, step: usize) -> Vec<usize> {
        let epoch = (step - 1) / self.steps_per_epoch();
        let batch_index = (step - 1) % self.steps_per_epoch();
        let mut latest = self.shuffle.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|shuffle| shuffle.seed != seed || shuffle.epoch != epoch);
        let shuffle = latest.get_or_insert_with(|| {
            let mut rows: Vec<usize> = (0..self.num_rows).collect();
            rows.shuffle(&mut stream(seed, "epoch", &[epoch as u64]));
            Shuffle { seed, epoch, rows }
        });
        shuffle.rows[batch_index * self.batch_size..][..self.batch_len(batch_index)].to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_uses_each_row_once_and_the_next_has_another_order() {
        for sampler in [EpochSampler::new(20, 5, LastBatch::Drop), EpochSampler::new(17, 5, LastBatch::Keep)] {
            let epoch =
                |first: usize| -> Vec<usize> { (first..first + 4).flat_map(|step| sampler.batch(0, step)).collect() };
            let mut rows = epoch(1);
            assert_ne!(rows, epoch(5));
            rows.sort_unstable();
            assert!(rows.into_iter().eq(0..sampler.num_rows));
        }
    }
}
