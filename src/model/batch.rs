//! The input of a forward pass: tokens of many sequences, packed without padding. No tensor is touched here.

use std::collections::{HashMap, HashSet};

use super::block_table::{BlockTable, PageAllocator};
use super::cache_spec::{CacheSpec, PrefixKey};
use super::router::AuxLoss;
use crate::adapter::RowAdapterIds;
use crate::backend::{AttentionLayout, Segment};

/// A flat list of tokens, each of which is one row of the activations.
///
/// The rows form segments, each of which continues one sequence. Sequences may share a prefix, which is then computed
/// once, in the backward pass too.
#[derive(Default)]
pub struct Batch {
    pub(super) tokens: Vec<u32>,
    /// The key of each row's sequence.
    pub(super) keys: Vec<PrefixKey>,
    pub(super) layout: AttentionLayout,
    /// The row that fills each slot of the KV cache that this batch writes.
    row_of_slot: HashMap<usize, u32>,
    /// Multiplies the load-balancing loss of each segment in each sparse layer.
    aux_loss_coef: f32,
    pub(super) kept: Kept,
}

/// What sliding windows and recurrent layers must keep in the cache after a batch.
#[derive(Default)]
pub(super) struct Kept {
    pub window_pages: HashSet<usize>,
    /// The slots of the tokens after which a recurrent state is kept.
    pub state_slots: HashSet<usize>,
}

/// A sequence that is already in a batch, and whose prefix later ones may share.
struct PackedSequence<'a> {
    tokens: &'a [u32],
    block_table: BlockTable,
}

/// A batch of whole sequences, and where their tokens lie in it.
pub struct PackedBatch {
    pub batch: Batch,
    /// For each sequence that was taken, the row of each of its tokens.
    pub rows: Vec<Vec<u32>>,
}

impl Batch {
    /// Packs as many of `sequences` as fit in `max_rows`, but at least one, into a batch that needs no KV cache.
    /// Every common prefix is computed once.
    pub fn with_shared_prefixes<'a>(
        spec: CacheSpec,
        sequences: impl IntoIterator<Item = &'a [u32]>,
        max_rows: usize,
    ) -> PackedBatch {
        Self::with_shared_prefixes_per_adapter(spec, sequences.into_iter().map(|tokens| (0, tokens)), max_rows)
    }

    /// Packs like [`Self::with_shared_prefixes`], but gives every token of every sequence a row of its own, for work
    /// that counts tokens.
    ///
    /// With an `aux_loss_coef` above 0, the backward pass adds that multiple of each sequence's load-balancing loss.
    pub fn without_sharing<'a>(
        spec: CacheSpec,
        sequences: impl IntoIterator<Item = &'a [u32]>,
        max_rows: usize,
        aux_loss_coef: f32,
    ) -> PackedBatch {
        // Sequences under different adapters share nothing, so each has an id of its own while it is packed.
        let PackedBatch { mut batch, rows } =
            Self::with_shared_prefixes_per_adapter(spec, (0..).zip(sequences), max_rows);
        for key in &mut batch.keys {
            key.adapter_id = 0;
        }
        batch.aux_loss_coef = aux_loss_coef;
        PackedBatch { batch, rows }
    }

    /// Packs like [`Self::with_shared_prefixes`], given pairs of an adapter id and a sequence. Only sequences under the
    /// same adapter share a prefix.
    pub fn with_shared_prefixes_per_adapter<'a>(
        spec: CacheSpec,
        sequences: impl IntoIterator<Item = (u32, &'a [u32])>,
        max_rows: usize,
    ) -> PackedBatch {
        let mut batch = Self::default();
        let mut allocator = PageAllocator::default();
        let mut packed: Vec<PackedSequence> = Vec::new();
        let mut rows = Vec::new();
        for (adapter_id, tokens) in sequences {
            let key = spec.prefix_key(adapter_id, tokens.len());
            let longest_match = packed
                .iter()
                .filter(|other| other.block_table.key() == key)
                .map(|other| (&other.block_table, common_prefix_len(tokens, other.tokens)))
                .max_by_key(|&(_, shared_len)| shared_len);
            let mut block_table = match longest_match {
                Some((source, shared_len)) => allocator.share_prefix(source, shared_len),
                None => BlockTable::new(key),
            };

            let new_tokens = &tokens[block_table.len()..];
            let overflows = !new_tokens.is_empty() && batch.len() + new_tokens.len() > max_rows;
            if overflows && !packed.is_empty() {
                break;
            }
            batch.push(&mut allocator, &mut block_table, new_tokens);
            rows.push((0..tokens.len()).filter_map(|position| batch.row_of(&block_table, position)).collect());
            packed.push(PackedSequence { tokens, block_table });
        }
        PackedBatch { batch, rows }
    }

    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Adds `tokens` as a segment that continues the sequence of `block_table`, and allocates their slots.
    pub fn push(&mut self, allocator: &mut PageAllocator, block_table: &mut BlockTable, tokens: &[u32]) {
        if tokens.is_empty() {
            return;
        }
        let first_row = self.len();
        for &token in tokens {
            self.layout.positions.push(block_table.len());
            let slot = allocator.append_slot(block_table);
            self.layout.slots.push(slot);
            self.row_of_slot.insert(slot, self.len() as u32);
            self.tokens.push(token);
            self.keys.push(block_table.key());
        }
        self.layout.segments.push(Segment { rows: first_row..self.len(), kv_spans: block_table.spans().to_vec() });
    }

    /// Names all sequences that are still to be continued or shared after this batch, whether they are in it or not.
    /// Returns the number of recurrent states that they hold.
    pub fn keep<'a>(&mut self, spec: CacheSpec, block_tables: impl Iterator<Item = &'a BlockTable>) -> usize {
        self.kept = Kept::default();
        for table in block_tables {
            for len in table.kept_lengths() {
                if spec.has_recurrent_state {
                    self.kept.state_slots.extend(table.slot(len - 1));
                }
                if let Some(window) = spec.sliding_window {
                    let in_window = table.spans().iter().filter(|span| span.start < len && span.end() + window > len);
                    self.kept.window_pages.extend(in_window.map(|span| span.page));
                }
            }
        }
        self.kept.state_slots.len()
    }

    /// Returns the row that computes a `position` of a sequence, or `None` if this batch does not compute it.
    pub fn row_of(&self, block_table: &BlockTable, position: usize) -> Option<u32> {
        self.row_of_slot.get(&block_table.slot(position)?).copied()
    }

    /// Returns the adapter and the dropout key of each row. A key is made of the row's position and token, so that it
    /// does not depend on how sequences are batched.
    pub(super) fn row_adapter_ids(&self) -> RowAdapterIds {
        let rows = self.layout.positions.iter().zip(&self.tokens);
        let dropout_keys = rows.map(|(&position, &token)| (position as u64) << 32 | u64::from(token)).collect();
        RowAdapterIds { adapter_ids: self.keys.iter().map(|key| key.adapter_id).collect(), dropout_keys }
    }

    /// Returns a new accumulator for the load-balancing loss, if this batch asks for that loss.
    pub(super) fn aux_loss(&self) -> Option<AuxLoss> {
        if self.aux_loss_coef > 0.0 {
            let sequences = self.layout.segments.iter().map(|segment| segment.rows.clone()).collect();
            Some(AuxLoss::new(sequences, self.aux_loss_coef))
        } else {
            None
        }
    }

    #[cfg(test)]
    pub fn layout(&self) -> &AttentionLayout {
        &self.layout
    }
}

/// Returns the number of tokens with which both `a` and `b` begin.
pub fn common_prefix_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_prefix_is_computed_once() {
        let sequences: [&[u32]; 4] = [&[1, 2, 3, 4], &[1, 2, 5], &[1, 2, 5], &[6, 2]];
        let PackedBatch { batch, rows } = Batch::with_shared_prefixes(CacheSpec::default(), sequences, 100);
        assert_eq!(batch.tokens, [1, 2, 3, 4, 5, 6, 2]);
        assert_eq!(batch.layout.positions, [0, 1, 2, 3, 2, 0, 1]);
        assert_eq!(rows, [vec![0, 1, 2, 3], vec![0, 1, 4], vec![0, 1, 4], vec![5, 6]]);
    }

    #[test]
    fn a_batch_keeps_to_max_rows_but_takes_at_least_one_sequence() {
        let sequences: [&[u32]; 3] = [&[1, 2, 3], &[1, 2, 4], &[5, 6]];
        let num_taken = |max_rows| {
            let rows = Batch::with_shared_prefixes(CacheSpec::default(), sequences, max_rows).rows;
            rows.len()
        };
        assert_eq!(num_taken(4), 2);
        assert_eq!(num_taken(1), 1);
    }
}
