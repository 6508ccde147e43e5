//! The paged KV cache: where keys and values live, and how its pages are allocated.
//!
//! As in vLLM's PagedAttention, the cache is divided into pages of [`PAGE_SIZE`] slots, and a slot holds the key and
//! the value of one token. There are three parts:
//!
//! - [`KvCache`] holds the keys and values of every layer. The backend lays out their memory, in its
//!   [`TransformerOps::LayerKvCache`], and [`TransformerOps::paged_attention`] writes and reads it.
//! - A [`BlockTable`] says in which pages the positions of one sequence lie. It holds for all layers.
//! - [`PageAllocator`] hands out pages and counts the references to each, so that sequences can share a prefix.

use crate::backend::{PAGE_SIZE, PageSpan, TransformerOps};

/// The keys and values of earlier batches. Each layer's storage grows as batches use new pages.
pub struct KvCache<B: TransformerOps> {
    layers: Vec<B::LayerKvCache>,
}

impl<B: TransformerOps> KvCache<B> {
    pub(super) fn new(num_layers: usize) -> Self {
        Self { layers: (0..num_layers).map(|_| B::LayerKvCache::default()).collect() }
    }

    pub(super) fn layer_mut(&mut self, layer: usize) -> &mut B::LayerKvCache {
        &mut self.layers[layer]
    }
}

/// The pages that hold the positions of one sequence so far. Give it back with [`PageAllocator::release`].
#[derive(Default)]
pub struct BlockTable {
    spans: Vec<PageSpan>,
    /// Only the sequence that allocated a page may append to it. Those that share it go on in a page of their own.
    owns_last_page: bool,
    /// The adapter under which the keys and values are computed. They are of no use under any other.
    adapter_id: u32,
}

impl BlockTable {
    /// Returns the empty table of a sequence that runs under this adapter.
    pub fn for_adapter(adapter_id: u32) -> Self {
        Self { adapter_id, ..Self::default() }
    }

    pub fn adapter_id(&self) -> u32 {
        self.adapter_id
    }

    /// Returns the number of positions that have a slot.
    pub fn len(&self) -> usize {
        self.spans.last().map_or(0, PageSpan::end)
    }

    /// Returns how many more positions fit if the table gets this many new pages.
    pub fn room_with(&self, num_new_pages: usize) -> usize {
        let own_last_span = self.spans.last().filter(|_| self.owns_last_page);
        own_last_span.map_or(0, |span| PAGE_SIZE - span.len) + num_new_pages * PAGE_SIZE
    }

    pub(super) fn spans(&self) -> &[PageSpan] {
        &self.spans
    }

    /// Returns the slot of `position` in the cache, or `None` if it has none yet.
    pub(super) fn slot(&self, position: usize) -> Option<usize> {
        let span = self.spans.get(self.spans.partition_point(|span| span.end() <= position))?;
        Some(span.page * PAGE_SIZE + position - span.start)
    }
}

/// Hands out the pages of the cache, and takes each back when no block table refers to it any more.
#[derive(Default)]
pub struct PageAllocator {
    /// For each page, the number of block tables that refer to it.
    ref_counts: Vec<usize>,
    free_pages: Vec<usize>,
}

impl PageAllocator {
    /// Returns a table that begins with the first `len` positions of `source`, without copying their keys and values.
    pub fn share_prefix(&mut self, source: &BlockTable, len: usize) -> BlockTable {
        let mut spans = Vec::new();
        for &span in source.spans.iter().take_while(|span| span.start < len) {
            self.ref_counts[span.page] += 1;
            spans.push(PageSpan { len: span.len.min(len - span.start), ..span });
        }
        BlockTable { spans, owns_last_page: false, adapter_id: source.adapter_id }
    }

    /// Drops the references of `table`, and frees the pages to which it was the last to refer.
    pub fn release(&mut self, table: BlockTable) {
        for span in table.spans {
            self.release_page(span.page);
        }
    }

    /// Takes the last page from `table`, whose positions there must then be computed again.
    pub fn release_last_page(&mut self, table: &mut BlockTable) {
        if let Some(span) = table.spans.pop() {
            // The page before is full, or belongs to another sequence.
            table.owns_last_page = false;
            self.release_page(span.page);
        }
    }

    /// Returns the number of pages to which some table refers.
    pub fn num_used_pages(&self) -> usize {
        self.ref_counts.len() - self.free_pages.len()
    }

    fn release_page(&mut self, page: usize) {
        self.ref_counts[page] -= 1;
        if self.ref_counts[page] == 0 {
            self.free_pages.push(page);
        }
    }

    /// Adds one position to `table`, and returns its slot.
    pub(super) fn append_slot(&mut self, table: &mut BlockTable) -> usize {
        if table.owns_last_page
            && let Some(span) = table.spans.last_mut()
            && span.len < PAGE_SIZE
        {
            let slot = span.page * PAGE_SIZE + span.len;
            span.len += 1;
            return slot;
        }
        let page = self.allocate_page();
        table.spans.push(PageSpan { page, start: table.len(), len: 1 });
        table.owns_last_page = true;
        page * PAGE_SIZE
    }

    /// Returns a page with one reference: a freed page if there is any, and else a new one.
    fn allocate_page(&mut self) -> usize {
        if let Some(page) = self.free_pages.pop() {
            self.ref_counts[page] = 1;
            return page;
        }
        self.ref_counts.push(1);
        self.ref_counts.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_freed_only_when_its_last_reference_is_released() {
        let mut allocator = PageAllocator::default();
        let mut first = BlockTable::default();
        for _ in 0..PAGE_SIZE + 1 {
            allocator.append_slot(&mut first);
        }
        let second = allocator.share_prefix(&first, 3);

        allocator.release(first);
        assert_eq!(allocator.free_pages, [1]);
        allocator.release(second);
        assert_eq!(allocator.free_pages, [1, 0]);
    }
}
