//! Bookkeeping for a batch of token runs and the cache pages that hold their keys. No tensor is touched here.

use std::collections::HashMap;

use crate::adapter::RowAdapterIds;
use crate::backend::{AttentionLayout, PAGE_SIZE, PageSpan, Segment};

/// Hands out the cache's pages and counts who holds each.
#[derive(Default)]
pub struct PageAllocator {
    holders: Vec<usize>,
    free: Vec<usize>,
}

/// The slots of one sequence's positions so far. Give it back with [`Pages::release`].
#[derive(Default)]
pub struct BlockTable {
    spans: Vec<PageSpan>,
    /// Only a page's first holder may add to it; the others go on in a page of their own.
    owns_last_page: bool,
    /// The member of the overlay that computes it. Keys are of no use to any other.
    member: u32,
}

impl BlockTable {
    pub fn for_adapter(member: u32) -> Self {
        Self { member, ..Self::default() }
    }

    pub fn adapter_id(&self) -> u32 {
        self.member
    }

    pub fn len(&self) -> usize {
        self.spans.last().map_or(0, PageSpan::end)
    }

    fn slot(&self, position: usize) -> Option<usize> {
        let span = self.spans.get(self.spans.partition_point(|span| span.end() <= position))?;
        Some(span.page * PAGE_SIZE + position - span.start)
    }
}

impl PageAllocator {
    /// A context that begins with the first `len` positions of `donor`, without copying them.
    pub fn share_prefix(&mut self, donor: &BlockTable, len: usize) -> BlockTable {
        let spans = donor.spans.iter().take_while(|span| span.start < len);
        let spans: Vec<PageSpan> =
            spans.map(|&span| PageSpan { len: span.len.min(len - span.start), ..span }).collect();
        spans.iter().for_each(|span| self.holders[span.page] += 1);
        BlockTable { spans, owns_last_page: false, member: donor.member }
    }

    pub fn release(&mut self, context: BlockTable) {
        for span in context.spans {
            self.holders[span.page] -= 1;
            if self.holders[span.page] == 0 {
                self.free.push(span.page);
            }
        }
    }

    /// Adds a position to `context` and returns its slot.
    fn extend(&mut self, context: &mut BlockTable) -> usize {
        if let Some(span) = context.spans.last_mut().filter(|span| context.owns_last_page && span.len < PAGE_SIZE) {
            span.len += 1;
            return span.page * PAGE_SIZE + span.len - 1;
        }
        let page = self.free.pop().unwrap_or_else(|| {
            self.holders.push(0);
            self.holders.len() - 1
        });
        self.holders[page] = 1;
        context.spans.push(PageSpan { page, start: context.len(), len: 1 });
        context.owns_last_page = true;
        page * PAGE_SIZE
    }
}

/// The input of one forward pass.
#[derive(Default)]
pub struct Batch {
    pub(super) tokens: Vec<u32>,
    /// For each row, its member of the overlay.
    members: Vec<u32>,
    pub(super) layout: AttentionLayout,
    row_of_slot: HashMap<usize, u32>,
    /// The factor on each run's balance loss in each sparse layer.
    pub(super) balance: f32,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Adds a run that continues `context`.
    pub fn push(&mut self, pages: &mut PageAllocator, context: &mut BlockTable, tokens: &[u32]) {
        let first_row = self.len();
        for &token in tokens {
            self.layout.positions.push(context.len());
            let slot = pages.extend(context);
            self.layout.slots.push(slot);
            self.row_of_slot.insert(slot, self.len() as u32);
            self.tokens.push(token);
            self.members.push(context.member);
        }
        if !tokens.is_empty() {
            self.layout.segments.push(Segment { rows: first_row..self.len(), kv_spans: context.spans.clone() });
        }
    }

    /// What an overlay needs to know of these rows.
    pub(super) fn callers(&self, rows: impl Iterator<Item = usize> + Clone) -> RowAdapterIds {
        let key = |row: usize| (self.layout.positions[row] as u64) << 32 | u64::from(self.tokens[row]);
        RowAdapterIds {
            adapter_ids: rows.clone().map(|row| self.members[row]).collect(),
            dropout_keys: rows.map(key).collect(),
        }
    }

    /// The row that computes a position of `context`, unless an earlier batch did.
    pub fn row_of(&self, context: &BlockTable, position: usize) -> Option<u32> {
        self.row_of_slot.get(&context.slot(position)?).copied()
    }

    /// A batch that needs no cache, of as many of the sequences as fit in `budget` rows but at least one, with every
    /// common prefix computed once. Also returns the row of each token of each sequence that was taken.
    pub fn with_shared_prefixes<'a>(
        sequences: impl IntoIterator<Item = &'a [u32]>,
        budget: usize,
    ) -> (Self, Vec<Vec<u32>>) {
        Self::with_shared_prefixes_per_adapter(sequences.into_iter().map(|tokens| (0, tokens)), budget)
    }

    /// The same with nothing shared, for what counts every token of every sequence. With a `balance` above 0, a backward pass
    /// adds that multiple of each sequence's balance loss.
    pub fn without_sharing<'a>(
        sequences: impl IntoIterator<Item = &'a [u32]>,
        budget: usize,
        balance: f32,
    ) -> (Self, Vec<Vec<u32>>) {
        let (mut batch, rows) = Self::with_shared_prefixes_per_adapter((0..).zip(sequences), budget);
        batch.members.fill(0);
        (Self { balance, ..batch }, rows)
    }

    /// The same for sequences that each name their member of the overlay.
    pub fn with_shared_prefixes_per_adapter<'a>(
        sequences: impl IntoIterator<Item = (u32, &'a [u32])>,
        budget: usize,
    ) -> (Self, Vec<Vec<u32>>) {
        let (mut batch, mut pages, mut rows) = (Self::default(), PageAllocator::default(), Vec::new());
        let mut taken: Vec<(&[u32], BlockTable)> = Vec::new();
        for (member, tokens) in sequences {
            let donors = taken.iter().filter(|(_, context)| context.member == member);
            let donor = donors
                .map(|(other, context)| (common_prefix_len(tokens, other), context))
                .max_by_key(|(shared, _)| *shared);
            let unshared = tokens.len() - donor.map_or(0, |(shared, _)| shared);
            if !taken.is_empty() && unshared > 0 && batch.len() + unshared > budget {
                break;
            }
            let mut context =
                donor.map_or(BlockTable::for_adapter(member), |(shared, donor)| pages.share_prefix(donor, shared));
            let new = &tokens[context.len()..];
            batch.push(&mut pages, &mut context, new);
            rows.push((0..tokens.len()).filter_map(|position| batch.row_of(&context, position)).collect());
            taken.push((tokens, context));
        }
        (batch, rows)
    }

    #[cfg(test)]
    pub fn layout(&self) -> &AttentionLayout {
        &self.layout
    }
}

pub fn common_prefix_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forest_computes_no_token_twice() {
        let sequences: [&[u32]; 4] = [&[1, 2, 3, 4], &[1, 2, 5], &[1, 2, 5], &[6, 2]];
        let (batch, rows) = Batch::with_shared_prefixes(sequences, 100);
        assert_eq!(batch.tokens, [1, 2, 3, 4, 5, 6, 2]);
        assert_eq!(batch.layout.positions, [0, 1, 2, 3, 2, 0, 1]);
        assert_eq!(rows, [vec![0, 1, 2, 3], vec![0, 1, 4], vec![0, 1, 4], vec![5, 6]]);
    }

    #[test]
    fn a_forest_keeps_to_its_budget_but_takes_one_sequence() {
        let sequences: [&[u32]; 3] = [&[1, 2, 3], &[1, 2, 4], &[5, 6]];
        assert_eq!(Batch::with_shared_prefixes(sequences, 4).1.len(), 2);
        assert_eq!(Batch::with_shared_prefixes(sequences, 1).1.len(), 1);
    }

    #[test]
    fn a_page_is_reused_only_after_its_last_holder_lets_go() {
        let (mut pages, mut first) = (PageAllocator::default(), BlockTable::default());
        Batch::default().push(&mut pages, &mut first, &[7; PAGE_SIZE + 1]);
        let second = pages.share_prefix(&first, 3);
        pages.release(first);
        assert_eq!(pages.free, [1]);
        pages.release(second);
        assert_eq!(pages.free, [1, 0]);
    }
}
