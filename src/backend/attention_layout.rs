//! Which tokens of a flat batch may see which: a forest of runs over a paged cache.

use std::ops::Range;

/// Positions in a page of the cache. A page's keys fill one SIMD vector.
pub const PAGE_SIZE: usize = 16;

/// The first `len` slots of a page, which hold the positions from `start` on.
#[derive(Debug, Clone, Copy)]
pub struct PageSpan {
    pub page: usize,
    pub start: usize,
    pub len: usize,
}

impl PageSpan {
    pub fn end(&self) -> usize {
        self.start + self.len
    }
}

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone)]
pub struct Segment {
    /// The run's rows in the batch.
    pub rows: Range<usize>,
    /// Where the sequence's keys lie, from position 0 to the run's last token. Other runs may share the early spans.
    pub kv_spans: Vec<PageSpan>,
}

/// The runs of a batch, in row order, and each row's place.
#[derive(Debug, Clone, Default)]
pub struct AttentionLayout {
    pub segments: Vec<Segment>,
    /// Each row's position in its sequence.
    pub positions: Vec<usize>,
    /// Each row's slot in the cache: `page * PAGE + offset`.
    pub slots: Vec<usize>,
}

impl AttentionLayout {
    /// The pages that a cache needs to take this batch's rows.
    pub fn num_pages(&self) -> usize {
        self.slots.iter().max().map_or(0, |slot| slot / PAGE_SIZE + 1)
    }
}

/// The shape of grouped-query attention.
#[derive(Debug, Clone, Copy)]
pub struct HeadConfig {
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
}

impl HeadConfig {
    /// Query heads for each key head.
    pub fn num_kv_groups(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    pub fn softmax_scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}
