//! Divides a batch of windows into micro-batches, and runs those side by side on a processor.
//!
//! The tensors of a rollout are too small to divide among threads, but its windows are independent. The division does
//! not depend on the number of threads, so neither does the result.

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::backend::DeviceInfo;
use crate::util::error::{Error, Result};

/// The most windows in one backward pass. They bound the memory, whatever the batch size.
const MAX_WINDOWS_ON_CPU: usize = 100;
const MAX_WINDOWS_ON_GPU: usize = 256;

pub struct MicroBatching {
    max_windows: usize,
    /// A pool of one thread for each micro-batch that runs at once, or none if they run in turn. Burn holds a lock during
    /// a backward pass, so a thread that took up another micro-batch in the middle of one would wait for itself.
    workers: Vec<ThreadPool>,
}

impl MicroBatching {
    /// Plans for steps in which this rank has at most `num_windows` windows.
    pub fn new<B: DeviceInfo>(device: &B::Device, num_windows: usize) -> Result<Self> {
        if B::profile(device).gpu.is_some() {
            return Ok(Self { max_windows: MAX_WINDOWS_ON_GPU, workers: Vec::new() });
        }
        let num_workers = num_windows.div_ceil(MAX_WINDOWS_ON_CPU).min(rayon::current_num_threads());
        let mut workers = Vec::new();
        while num_workers > 1 && workers.len() < num_workers {
            let pool = ThreadPoolBuilder::new().num_threads(1).build();
            workers.push(pool.map_err(|cause| Error::failure("starting a thread", cause, "lower --threads"))?);
        }
        Ok(Self { max_windows: MAX_WINDOWS_ON_CPU, workers })
    }

    /// Returns the size of the micro-batches of `num_windows` windows, which are as even as can be.
    pub fn size_for(&self, num_windows: usize) -> usize {
        num_windows.div_ceil(num_windows.div_ceil(self.max_windows).max(1)).max(1)
    }

    /// Returns how many micro-batches are in memory at once.
    pub fn num_concurrent(&self) -> usize {
        self.workers.len().max(1)
    }

    /// Returns `work` of each of at most [`Self::num_concurrent`] micro-batches, in their order.
    pub fn map<M: Sync, T: Send>(&self, micro_batches: &[M], work: impl Fn(&M) -> T + Sync) -> Vec<T> {
        if self.workers.is_empty() {
            return micro_batches.iter().map(work).collect();
        }
        let assignments = micro_batches.par_iter().zip(&self.workers);
        assignments.map(|(micro_batch, worker)| worker.install(|| work(micro_batch))).collect()
    }
}
