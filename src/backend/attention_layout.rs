//! Which tokens of a packed batch attend to which, and where their keys and values lie in the paged KV cache.
//!
//! A batch is not a padded rectangle. Its rows are the tokens of several segments, end to end, and each segment lists
//! the pages that hold its context. Segments that share a prefix list the same pages, so the batch forms a forest.

use std::ops::Range;

/// The number of slots in a page of the KV cache. One component of a page's keys fills one SIMD vector.
pub const PAGE_SIZE: usize = 16;

/// The first `len` slots of a page, which hold the positions `start..start + len` of a sequence.
#[derive(Debug, Clone, Copy)]
pub struct PageSpan {
    pub page: usize,
    pub start: usize,
    pub len: usize,
}

impl PageSpan {
    /// Returns the position that follows the last one in the span.
    pub fn end(&self) -> usize {
        self.start + self.len
    }
}

/// Consecutive tokens of one sequence that are computed in this batch.
#[derive(Debug, Clone)]
pub struct Segment {
    /// The segment's rows in the batch.
    pub rows: Range<usize>,
    /// Where the sequence's keys and values lie, from position 0 to the segment's last token. Other segments may share
    /// the early spans.
    pub kv_spans: Vec<PageSpan>,
}

/// The segments of a batch, and the position and cache slot of each of its rows.
#[derive(Debug, Clone, Default)]
pub struct AttentionLayout {
    /// The segments, in the order of their rows.
    pub segments: Vec<Segment>,
    /// Each row's position in its sequence.
    pub positions: Vec<usize>,
    /// Each row's slot in the KV cache, `page * PAGE_SIZE + offset`. vLLM calls this the slot mapping.
    pub slots: Vec<usize>,
}

impl AttentionLayout {
    /// Returns the number of pages that a KV cache needs to take this batch's rows.
    pub fn num_pages(&self) -> usize {
        self.slots.iter().max().map_or(0, |slot| slot / PAGE_SIZE + 1)
    }
}

/// The shape of grouped-query attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HeadConfig {
    /// The number of query heads.
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
}

impl HeadConfig {
    /// Returns the number of query heads that share each KV head: `num_key_value_groups` in `transformers`.
    pub fn num_kv_groups(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    /// Returns `1 / √head_dim`, the factor of the attention scores.
    pub fn softmax_scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}
