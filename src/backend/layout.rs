//! Which tokens of a flat batch may see which: a forest of runs over a paged cache.

use std::ops::Range;

/// Positions in a page of the cache. A page's keys fill one SIMD vector.
pub const PAGE: usize = 16;

/// The first `len` slots of a page, which hold the positions from `start` on.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub page: usize,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn end(&self) -> usize {
        self.start + self.len
    }
}

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone)]
pub struct Run {
    /// The run's rows in the batch.
    pub rows: Range<usize>,
    /// Where the sequence's keys lie, from position 0 to the run's last token. Other runs may share the early spans.
    pub context: Vec<Span>,
}

/// The runs of a batch, in row order, and each row's place.
#[derive(Debug, Clone, Default)]
pub struct Layout {
    pub runs: Vec<Run>,
    /// Each row's position in its sequence.
    pub positions: Vec<usize>,
    /// Each row's slot in the cache: `page * PAGE + offset`.
    pub slots: Vec<usize>,
}

impl Layout {
    /// The pages that a cache needs to take this batch's rows.
    pub fn pages(&self) -> usize {
        self.slots.iter().max().map_or(0, |slot| slot / PAGE + 1)
    }
}

/// The shape of grouped-query attention.
#[derive(Debug, Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
}

impl Heads {
    /// Query heads for each key head.
    pub fn group(&self) -> usize {
        self.queries / self.keys
    }

    pub fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }
}
