//! What a decoder remembers of earlier batches: a paged KV cache, and the states of any recurrent layers.
//!
//! As in vLLM's PagedAttention, the cache is divided into pages of [`PAGE_SIZE`](crate::backend::PAGE_SIZE) slots, and a
//! slot holds the key and the value of one token. `block_table` assigns the slots. The backend lays out their memory, in
//! its [`TransformerOps::LayerKvCache`].
//!
//! Sliding windows and recurrent layers hold less than every position. Each batch names what must outlive it, and
//! `window_pages` and `recurrent_states` reuse the memory of all else.

use burn::tensor::Tensor;

use super::recurrent_states::StateAllocator;
use super::window_pages::WindowPages;
use crate::backend::TransformerOps;

/// The keys, values and recurrent states of earlier batches. Each layer's storage grows as batches need it.
pub struct KvCache<B: TransformerOps> {
    pub(super) layers: Vec<LayerCache<B>>,
    pub(super) window_pages: WindowPages,
    pub(super) states: StateAllocator,
}

/// One layer's part of the cache. A layer uses only the fields of its type.
pub(super) struct LayerCache<B: TransformerOps> {
    pub keys_and_values: B::LayerKvCache,
    pub recurrent: RecurrentCache<B>,
}

/// The states of one recurrent layer. Each is `None` until its first write.
#[derive(Default)]
pub(super) struct RecurrentCache<B: TransformerOps> {
    /// `[num_states * (kernel_size - 1), channels]`: the last inputs of the convolution.
    pub conv_states: Option<Tensor<B, 2>>,
    /// `[num_states, num_heads * key_dim * value_dim]`: the matrices of the gated delta rule.
    pub delta_states: Option<Tensor<B, 2>>,
}

impl<B: TransformerOps> KvCache<B> {
    pub(super) fn new(num_layers: usize) -> Self {
        let layer = |_| LayerCache { keys_and_values: Default::default(), recurrent: Default::default() };
        Self {
            layers: (0..num_layers).map(layer).collect(),
            window_pages: WindowPages::default(),
            states: StateAllocator::default(),
        }
    }

    /// Returns the number of pages that each layer with a sliding window has allocated.
    #[cfg(test)]
    pub fn num_window_pages(&self) -> usize {
        self.window_pages.num_allocated
    }
}
