//! Joins windows back into the series that they were cut from. Windows that overlap could not be split by time.

use std::collections::HashMap;

use bytemuck::cast_slice;

use crate::physics::data::rows::Rows;
use crate::physics::data::series::Series;
use crate::physics::data::source::Source;

/// Identifies a state within a source.
#[derive(PartialEq, Eq, Hash)]
struct StateKey {
    source: Source,
    hash: blake3::Hash,
}

impl StateKey {
    fn new(window: &Series, time: usize) -> Self {
        Self { source: window.source.clone(), hash: blake3::hash(cast_slice(&window.states[time])) }
    }
}

/// The window that starts soonest within another.
#[derive(Clone, Copy)]
struct Successor {
    index: usize,
    /// The number of steps by which it starts later.
    lag: usize,
}

/// A window that adds its last `lag` steps to a series.
struct Continuation {
    window: Series,
    lag: usize,
}

/// The distinct windows of a file, and how they follow each other.
struct WindowGraph {
    windows: Vec<Series>,
    /// The index of the first window that starts with each state.
    by_initial_state: HashMap<StateKey, usize>,
    has_predecessor: Vec<bool>,
}

/// Joins windows that all have one length and may come in any order. Duplicates are dropped.
pub fn stitch_windows(windows: Vec<Series>) -> Vec<Series> {
    let mut graph = WindowGraph::without_duplicates(windows);
    let num_windows = graph.windows.len();
    let successors: Vec<Option<Successor>> = (0..num_windows).map(|index| graph.claim_successor(index)).collect();

    // What is left after the chains that have a first window is periodic, and may start anywhere.
    let chain_starts = (0..num_windows).filter(|&index| !graph.has_predecessor[index]).chain(0..num_windows);
    let mut unused: Vec<Option<Series>> = graph.windows.into_iter().map(Some).collect();
    let mut all_series = Vec::new();
    for mut index in chain_starts {
        let Some(first) = unused[index].take() else { continue };
        let mut continuations = Vec::new();
        while let Some(successor) = successors[index]
            && let Some(window) = unused[successor.index].take()
        {
            continuations.push(Continuation { window, lag: successor.lag });
            index = successor.index;
        }
        all_series.push(join(first, &continuations));
    }
    all_series
}

impl WindowGraph {
    fn without_duplicates(all: Vec<Series>) -> Self {
        let mut by_initial_state = HashMap::new();
        let mut windows = Vec::new();
        for window in all {
            let first = *by_initial_state.entry(StateKey::new(&window, 0)).or_insert(windows.len());
            if windows.get(first) != Some(&window) {
                windows.push(window);
            }
        }
        Self { has_predecessor: vec![false; windows.len()], windows, by_initial_state }
    }

    /// Finds the successor of window `index` among those that have no predecessor yet, and marks it as having one.
    fn claim_successor(&mut self, index: usize) -> Option<Successor> {
        let window = &self.windows[index];
        for lag in 1..=window.num_steps() {
            // The next window in the file is tried first, since a state may occur more than once.
            let mut candidates = vec![index + 1];
            candidates.extend(self.by_initial_state.get(&StateKey::new(window, lag)));
            for candidate in candidates {
                let is_free = candidate != index && self.has_predecessor.get(candidate) == Some(&false);
                if is_free && overlaps(window, &self.windows[candidate], lag) {
                    self.has_predecessor[candidate] = true;
                    return Some(Successor { index: candidate, lag });
                }
            }
        }
        None
    }
}

/// Returns whether `later` begins with all that `earlier` holds from step `lag` on.
fn overlaps(earlier: &Series, later: &Series, lag: usize) -> bool {
    let continues =
        |earlier: &Rows, later: &Rows| later.values().starts_with(&earlier.values()[lag * earlier.width()..]);
    earlier.source == later.source
        && continues(&earlier.states, &later.states)
        && continues(&earlier.advection, &later.advection)
        && continues(&earlier.surface, &later.surface)
}

fn join(first: Series, continuations: &[Continuation]) -> Series {
    if continuations.is_empty() {
        return first;
    }
    let join_rows = |select: fn(&Series) -> &Rows| {
        let width = select(&first).width();
        let mut parts = vec![select(&first).values()];
        for Continuation { window, lag } in continuations {
            let values = select(window).values();
            parts.push(&values[values.len() - lag * width..]);
        }
        Rows::new(parts.concat(), width)
    };
    Series {
        states: join_rows(|window| &window.states),
        advection: join_rows(|window| &window.advection),
        surface: join_rows(|window| &window.surface),
        rain: first.rain.is_some().then(|| join_rows(|window| window.rain.as_ref().expect("all windows have rain"))),
        ..first.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a series whose values are `times`, with the surface forcing given once for each step.
    fn series(source: i64, times: impl Iterator<Item = usize>) -> Series {
        let series = Series::from_values(times);
        let surface = series.surface.slice(1..series.surface.len());
        Series { source: Source::Number(source), surface, ..series }
    }

    #[test]
    fn windows_are_stitched_in_any_order() {
        let originals = [series(0, 0..13), series(1, 0..13), series(0, 50..63)];
        for starts in [&[0, 1, 2, 3, 4, 5, 6, 7, 8][..], &[8, 0, 4], &[6, 2, 8, 2, 0, 7, 4]] {
            let mut interleaved = Vec::new();
            for &start in starts {
                interleaved.extend(originals.iter().map(|original| original.slice(start..start + 4)));
            }
            assert_eq!(stitch_windows(interleaved), originals);
        }
    }

    #[test]
    fn periodic_windows_are_stitched_into_one_series() {
        let windows = (0..3).map(|start| series(0, (start..start + 3).map(|time| time % 3))).collect();
        assert_eq!(stitch_windows(windows), [series(0, (0..5).map(|time| time % 3))]);
    }
}
