//! The sizes of the KV cache and of the loss's chunks, which follow the device unless the user sets them.

use super::config::ModelConfig;
use crate::backend::{BatchSizing, DeviceProfile};

/// The `[chunk, vocab_size]` tensors that the LM head holds at once if it computes the KL divergence.
pub const MAX_LOGIT_COPIES: f64 = 6.0;

/// What the user has set. `None` follows the device.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryLimits {
    /// The most that the sequences which are generated together may take in the KV cache.
    pub kv_cache_bytes: Option<f64>,
    /// The tokens whose logits a loss or a score holds at one time.
    pub loss_chunk_tokens: Option<usize>,
}

impl ModelConfig {
    /// Returns the tokens whose logits should exist at one time, on a device that holds the weights already.
    pub fn loss_chunk_tokens_on(&self, profile: DeviceProfile) -> usize {
        profile.batch_rows(BatchSizing {
            default_rows: 96,
            max_rows: 1024,
            bytes_per_row: MAX_LOGIT_COPIES * self.logit_bytes_per_token(),
            widest_row_bytes: self.logit_bytes_per_token(),
            share_of_free_memory: 0.1,
        })
    }
}
