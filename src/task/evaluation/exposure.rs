//! Finds out whether the rows of a split are new to the adapters that they evaluate.

use super::confidence::Exposure;
use crate::task::definition::Task;
use crate::task::example::Example;
use crate::task::splits::dedup::find_duplicates;
use crate::task::splits::{SeenRows, Split};

impl Task<'_> {
    /// Returns what part the rows of `split` had in making adapters that have `seen` some rows.
    pub fn exposure(&self, split: Split, seen: &SeenRows) -> Exposure {
        if split == Split::Train {
            return Exposure::TrainedOn;
        }
        let picked_the_step = find_duplicates(self.examples(split), Example::evaluation_keys, &seen.validation);
        if picked_the_step.contains(&true) { Exposure::PickedAmong(seen.candidates) } else { Exposure::HeldOut }
    }
}
