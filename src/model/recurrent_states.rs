//! Cuts a batch into the runs of recurrent layers, and decides which state each run updates.
//!
//! A state is known by the KV cache's slot of the last token that it has taken in. Sequences that share a prefix share
//! its slots, and so find its state. Each but the last of them gets a copy.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::block_table::slot_at;
use crate::backend::{AttentionLayout, ConvLayout, RecurrentLayout, Run};

/// What the recurrent layers need to know of a batch.
pub(super) struct RecurrentPlan {
    pub runs: Arc<RecurrentLayout>,
    pub conv: Arc<ConvLayout>,
}

/// The states that the recurrent layers hold. It serves all of them, since they hold the same ones.
#[derive(Default)]
pub(super) struct StateAllocator {
    state_of_slot: HashMap<usize, usize>,
    free_states: BTreeSet<usize>,
    num_states: usize,
}

impl StateAllocator {
    /// Plans a batch. Only the states of the `kept` slots outlive it.
    pub fn plan(&mut self, layout: &AttentionLayout, kept: &HashSet<usize>, kernel_size: usize) -> RecurrentPlan {
        let num_cached_states = self.num_states;
        let runs = self.plan_runs(layout, kept);
        let conv = ConvLayout::new(&runs, &layout.positions, kernel_size, num_cached_states);
        RecurrentPlan { runs: Arc::new(runs), conv: Arc::new(conv) }
    }

    fn plan_runs(&mut self, layout: &AttentionLayout, kept: &HashSet<usize>) -> RecurrentLayout {
        // A segment's parent is the slot of the token before it.
        let mut parents = Vec::new();
        let mut num_readers: HashMap<usize, usize> = HashMap::new();
        for segment in &layout.segments {
            let previous_position = layout.positions[segment.rows.start].checked_sub(1);
            let parent = previous_position.and_then(|position| slot_at(&segment.kv_spans, position));
            if let Some(slot) = parent {
                *num_readers.entry(slot).or_default() += 1;
            }
            parents.push(parent);
        }
        // A slot that this batch writes may have been a finished sequence's.
        for slot in &layout.slots {
            self.state_of_slot.remove(slot);
        }
        self.state_of_slot.retain(|slot, _| kept.contains(slot) || num_readers.contains_key(slot));
        self.collect_free_states();

        let mut runs = Vec::new();
        for (segment, mut parent) in layout.segments.iter().zip(parents) {
            let mut first_row = segment.rows.start;
            for row in segment.rows.clone() {
                let slot = layout.slots[row];
                let is_last = row + 1 == segment.rows.end;
                let is_needed = kept.contains(&slot) || num_readers.contains_key(&slot);
                if !is_last && !is_needed {
                    continue;
                }
                let source = parent.map(|parent| self.state_of_slot[&parent]);
                let inherited = parent.and_then(|parent| self.take_if_last_reader(parent, &mut num_readers, kept));
                let state = inherited.unwrap_or_else(|| self.allocate());
                runs.push(Run { rows: first_row..row + 1, state, source });

                if !is_last {
                    *num_readers.entry(slot).or_default() += 1;
                }
                if is_needed {
                    self.state_of_slot.insert(slot, state);
                } else {
                    self.free_states.insert(state);
                }
                parent = Some(slot);
                first_row = row + 1;
            }
        }
        RecurrentLayout { runs, num_states: self.num_states }
    }

    /// Counts one read of the state of `slot`. If nothing else needs that state, returns it to be updated in place.
    fn take_if_last_reader(
        &mut self,
        slot: usize,
        num_readers: &mut HashMap<usize, usize>,
        kept: &HashSet<usize>,
    ) -> Option<usize> {
        let readers_left = num_readers.get_mut(&slot)?;
        *readers_left -= 1;
        if *readers_left == 0 && !kept.contains(&slot) { self.state_of_slot.remove(&slot) } else { None }
    }

    fn collect_free_states(&mut self) {
        self.num_states = self.state_of_slot.values().max().map_or(0, |last| last + 1);
        self.free_states = (0..self.num_states).collect();
        for state in self.state_of_slot.values() {
            self.free_states.remove(state);
        }
    }

    fn allocate(&mut self) -> usize {
        self.free_states.pop_first().unwrap_or_else(|| {
            self.num_states += 1;
            self.num_states - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Batch, CacheSpec};

    #[test]
    fn a_shared_prefix_is_copied_for_all_but_its_last_reader_and_other_states_are_reused() {
        let sequences: [&[u32]; 3] = [&[1, 2, 3, 4], &[1, 2, 5], &[6, 2]];
        let batch = Batch::with_shared_prefixes(CacheSpec::default(), sequences, 100).batch;
        let planned = StateAllocator::default().plan_runs(batch.layout(), &HashSet::new());
        let expected = [
            Run { rows: 0..2, state: 0, source: None },
            Run { rows: 2..4, state: 1, source: Some(0) },
            Run { rows: 4..5, state: 0, source: Some(0) },
            Run { rows: 5..7, state: 0, source: None },
        ];
        assert_eq!(planned.runs, expected);
        assert_eq!(planned.num_states, 2);
    }
}
