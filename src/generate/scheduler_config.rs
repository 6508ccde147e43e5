//! How much the scheduler runs at once, given the device's memory.

use burn::tensor::DType;

use crate::backend::{BatchSizing, DeviceProfile, GPU_KV_CACHE_GROWTH, PAGE_SIZE, TransformerOps};
use crate::model::{Decoder, MemoryLimits, ModelConfig};

/// The KV cache of a processor, and of a GPU whose free memory is unknown.
const DEFAULT_KV_CACHE_BYTES: f64 = 1.5e9;
/// With its growth, a GPU's cache then takes at most half of what is free.
const KV_CACHE_SHARE_OF_FREE_MEMORY: f64 = 0.5 / GPU_KV_CACHE_GROWTH;
/// The share of a GPU's free memory for a pass's activations, and again for its logits.
const BATCH_SHARE_OF_FREE_MEMORY: f64 = 0.05;
/// A layer holds about this many tensors as wide as its widest at one time.
const ACTIVATION_COPIES: f64 = 4.0;
/// The states of recurrent layers take at most this share of the cache.
const STATE_SHARE_OF_CACHE: f64 = 0.7;
/// Each running sequence has a recurrent state. For every so many, there is one more for a shared prefix.
const SEQUENCES_PER_SPARE_STATE: usize = 4;

/// How much may run at once. On a processor these limits change speed and memory, but never a result.
#[derive(Debug, Clone, Copy)]
pub struct SchedulerConfig {
    /// The most tokens in one forward pass.
    pub max_batch_tokens: usize,
    /// The most sequences that run at once.
    pub max_sequences: usize,
    /// The most slots of the KV cache that may be in use, unless one sequence alone needs more.
    pub max_kv_slots: usize,
    pub policy: SchedulingPolicy,
}

/// Which sequences go first when the batch or the KV cache is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SchedulingPolicy {
    /// Sequences start in order, each once the KV cache could hold it at its full length. No work is done twice, which
    /// suits a list of requests that is awaited as a whole.
    FirstComeFirstServed,
    /// Sequences start at once. The oldest goes first, so that none starves, and then those with the least work left.
    /// A sequence that needs a page of a full KV cache preempts the last in that order.
    #[cfg_attr(not(any(test, feature = "serve")), allow(dead_code))]
    ShortestFirst,
}

impl SchedulerConfig {
    /// Returns the limits for a model whose KV cache is in `kv_dtype`, on a device that holds its weights and adapters.
    pub fn new(config: &ModelConfig, kv_dtype: DType, limits: MemoryLimits, profile: DeviceProfile) -> Self {
        let widest_row_bytes = (config.max_activation_size() * size_of::<f32>()) as f64;
        let max_batch_tokens = profile.batch_rows(BatchSizing {
            default_rows: 1024,
            max_rows: 8192,
            bytes_per_row: ACTIVATION_COPIES * widest_row_bytes,
            widest_row_bytes,
            share_of_free_memory: BATCH_SHARE_OF_FREE_MEMORY,
        });
        let mut max_sequences = profile.batch_rows(BatchSizing {
            default_rows: 256,
            max_rows: 1024,
            bytes_per_row: config.logit_bytes_per_token(),
            widest_row_bytes: config.logit_bytes_per_token(),
            share_of_free_memory: BATCH_SHARE_OF_FREE_MEMORY,
        });

        let by_device =
            profile.usable_bytes().map_or(DEFAULT_KV_CACHE_BYTES, |free| KV_CACHE_SHARE_OF_FREE_MEMORY * free);
        let mut kv_cache_bytes = limits.kv_cache_bytes.unwrap_or(by_device);
        let state_bytes = config.recurrent_state_bytes();
        if state_bytes > 0.0 {
            let max_states = (STATE_SHARE_OF_CACHE * kv_cache_bytes / state_bytes) as usize;
            max_sequences =
                max_sequences.min(max_states * SEQUENCES_PER_SPARE_STATE / (SEQUENCES_PER_SPARE_STATE + 1)).max(1);
            kv_cache_bytes -= (max_sequences as f64 * state_bytes).min(STATE_SHARE_OF_CACHE * kv_cache_bytes);
        }
        let by_memory = (kv_cache_bytes / config.kv_cache_bytes_per_token(kv_dtype)) as usize;
        // One layer's keys are one tensor, which also holds the last finished sequence and room to grow.
        let by_tensor = profile.max_rows_in_tensor(2.0 * GPU_KV_CACHE_GROWTH * config.key_bytes(kv_dtype));
        Self {
            max_batch_tokens,
            max_sequences: max_sequences.min(max_batch_tokens),
            max_kv_slots: by_memory.min(by_tensor),
            policy: SchedulingPolicy::FirstComeFirstServed,
        }
    }

    /// Returns the limits for the memory that a loaded model's device has free now.
    pub fn for_decoder<B: TransformerOps>(decoder: &Decoder<B>) -> Self {
        Self::new(&decoder.config, decoder.activation_dtype(), decoder.limits, decoder.device_profile())
    }

    /// Returns the most recurrent states that are kept between two steps.
    pub fn max_recurrent_states(&self) -> usize {
        self.max_sequences + self.max_sequences.div_ceil(SEQUENCES_PER_SPARE_STATE)
    }

    /// Returns the slots that a sequence of `num_tokens` may need. Its first and last pages can be partly empty.
    pub fn slots_for(num_tokens: usize) -> usize {
        num_tokens.saturating_add(2 * PAGE_SIZE)
    }
}
