//! Which pages of the KV cache hold each sequence, and at which lengths a sequence can be continued.
//!
//! - A [`BlockTable`] says in which pages the positions of one sequence lie. It holds for all layers.
//! - [`PageAllocator`] hands out pages and counts the references to each, so that sequences can share a prefix.
//!
//! With full attention alone, a sequence can be continued from any of its positions. A sliding window forgets the pages
//! that it has passed, and a recurrent layer has only its latest state. Such a model can continue from a table's end,
//! and from its *checkpoints*: a few earlier lengths, at which other sequences have branched off.

use super::cache_spec::{CacheSpec, PrefixKey};
use crate::backend::{PAGE_SIZE, PageSpan};

/// The pages that hold the positions of one sequence so far. Give it back with [`PageAllocator::release`].
#[derive(Default)]
pub struct BlockTable {
    spans: Vec<PageSpan>,
    /// Only the sequence that allocated a page may append to it. Those that share it go on in a page of their own.
    owns_last_page: bool,
    key: PrefixKey,
    /// At most two lengths, in ascending order. One beyond the table's end takes effect once the table gets there.
    checkpoints: Vec<usize>,
}

impl BlockTable {
    /// Returns the empty table of a sequence with this `key`.
    pub fn new(key: PrefixKey) -> Self {
        Self { key, ..Self::default() }
    }

    pub fn key(&self) -> PrefixKey {
        self.key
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
        slot_at(&self.spans, position)
    }

    /// Returns the lengths whose windows and recurrent states the cache keeps: the checkpoints so far, and the end.
    pub(super) fn kept_lengths(&self) -> impl Iterator<Item = usize> {
        let end = self.len();
        self.checkpoints.iter().copied().filter(move |&len| len < end).chain((end > 0).then_some(end))
    }

    /// Returns the greatest length up to `max_len` from which the sequence can be continued.
    pub fn resumable_len(&self, max_len: usize, spec: CacheSpec) -> usize {
        let is_whole = |len| !spec.has_recurrent_state && spec.sliding_window.is_none_or(|window| len <= window);
        let usable = self.kept_lengths().filter(|&len| len <= max_len || is_whole(len));
        usable.max().map_or(0, |len| len.min(max_len))
    }

    /// Has the cache keep what it takes to continue from `len`, unless that saves less than a page of tokens.
    ///
    /// The first checkpoint tends to end a system prompt and the last a whole prompt, so those two stay.
    pub fn add_checkpoint(&mut self, len: usize) {
        self.checkpoints.push(len);
        self.checkpoints.sort_unstable();
        self.checkpoints.retain(|&len| len >= PAGE_SIZE);
        self.checkpoints.dedup_by(|later, earlier| *later < *earlier + PAGE_SIZE);
        if self.checkpoints.len() > 2 {
            self.checkpoints.remove(1);
        }
    }

    /// Returns false if there was no checkpoint.
    pub fn drop_last_checkpoint(&mut self) -> bool {
        self.checkpoints.pop().is_some()
    }
}

/// Returns the slot of `position` among the `spans` of a sequence.
pub(super) fn slot_at(spans: &[PageSpan], position: usize) -> Option<usize> {
    let span = spans.get(spans.partition_point(|span| span.end() <= position))?;
    Some(span.page * PAGE_SIZE + position - span.start)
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
        let checkpoints = source.checkpoints.iter().copied().filter(|&checkpoint| checkpoint <= len).collect();
        BlockTable { spans, owns_last_page: false, key: source.key, checkpoints }
    }

    /// Drops the references of `table`, and frees the pages to which it was the last to refer.
    pub fn release(&mut self, table: BlockTable) {
        for span in table.spans {
            self.release_page(span.page);
        }
    }

    /// Takes the last page from `table`, and any more positions that it could not be continued from. They must all be
    /// computed again.
    pub fn release_last_page(&mut self, table: &mut BlockTable, spec: CacheSpec) {
        let Some(last_span) = table.spans.last() else { return };
        let len = table.resumable_len(last_span.start, spec);
        while let Some(span) = table.spans.pop_if(|span| span.start >= len) {
            self.release_page(span.page);
        }
        if let Some(span) = table.spans.last_mut() {
            span.len = len - span.start;
        }
        // Another sequence may read the slots that follow.
        table.owns_last_page = false;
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
