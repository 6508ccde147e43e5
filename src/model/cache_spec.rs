//! What batching must know of a model in order to share and keep its computed positions.

/// The ways in which a model's cache differs from that of full attention. The default has none of them.
#[derive(Debug, Clone, Copy, Default)]
pub struct CacheSpec {
    /// The window of the layers that have one.
    pub sliding_window: Option<usize>,
    pub has_recurrent_state: bool,
    /// Under LongRoPE, a sequence of more tokens than this has other frequencies, at all its positions.
    pub long_rope_threshold: Option<usize>,
}

/// All but the tokens that decides what is computed for a sequence. Only sequences with the same one share a prefix.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PrefixKey {
    pub adapter_id: u32,
    pub uses_long_rope: bool,
}

impl CacheSpec {
    /// Returns whether a sequence can be continued from any of its computed positions.
    pub fn keeps_every_position(&self) -> bool {
        self.sliding_window.is_none() && !self.has_recurrent_state
    }

    /// Returns the key of a sequence of `num_tokens` under an adapter.
    pub fn prefix_key(&self, adapter_id: u32, num_tokens: usize) -> PrefixKey {
        PrefixKey {
            adapter_id,
            uses_long_rope: self.long_rope_threshold.is_some_and(|threshold| num_tokens > threshold),
        }
    }
}
