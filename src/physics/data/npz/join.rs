//! From windows back to the series that they were cut from. Windows that overlap could not be split by time.

use std::collections::HashMap;

use bytemuck::cast_slice;

use crate::physics::data::Series;

/// The windows all have one length, and may come in any order. Copies are dropped.
pub fn series(windows: Vec<Series>) -> Vec<Series> {
    let key = |window: &Series, state: usize| (window.source.clone(), blake3::hash(cast_slice(&window.states[state])));
    let (mut starting, mut distinct) = (HashMap::new(), Vec::new());
    for window in windows {
        let first = *starting.entry(key(&window, 0)).or_insert(distinct.len());
        if distinct.get(first) != Some(&window) {
            distinct.push(window);
        }
    }

    // For each window, the one that starts soonest within it, and after how many steps.
    let mut is_successor = vec![false; distinct.len()];
    let successors = Vec::from_iter(distinct.iter().enumerate().map(|(index, window)| {
        let candidates = (1..=window.steps()).flat_map(|lag| {
            [Some(index + 1), starting.get(&key(window, lag)).copied()]
                .into_iter()
                .flatten()
                .map(move |next| (next, lag))
        });
        let (next, lag) = candidates.into_iter().find(|&(next, lag)| {
            next != index && next < distinct.len() && !is_successor[next] && continues(window, &distinct[next], lag)
        })?;
        is_successor[next] = true;
        Some((next, lag))
    }));

    // What is left after the chains that have a start is periodic, and may start anywhere.
    let starts = (0..distinct.len()).filter(|&index| !is_successor[index]).chain(0..distinct.len());
    let mut left = Vec::from_iter(distinct.into_iter().map(Some));
    let chain = |mut index: usize| {
        let mut series = left[index].take()?;
        while let Some((next, lag)) = successors[index]
            && let Some(window) = left[next].take()
        {
            append(&mut series, &window, lag);
            index = next;
        }
        Some(series)
    };
    starts.filter_map(chain).collect()
}

fn continues(earlier: &Series, later: &Series, lag: usize) -> bool {
    let pairs =
        [(&earlier.states, &later.states), (&earlier.advection, &later.advection), (&earlier.surface, &later.surface)];
    earlier.source == later.source && pairs.iter().all(|(own, new)| new.starts_with(&own[lag..]))
}

/// The last `steps` of `window`.
fn append(series: &mut Series, window: &Series, steps: usize) {
    series.rain.extend(&window.rain[window.rain.len().saturating_sub(steps)..]);
    for (own, new) in [
        (&mut series.states, &window.states),
        (&mut series.advection, &window.advection),
        (&mut series.surface, &window.surface),
    ] {
        own.extend_from_slice(&new[new.len() - steps..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::physics::data::Source;

    fn counting(source: i64, states: impl Iterator<Item = usize>) -> Series {
        let rows = Vec::from_iter(states.map(|time| vec![time as f32]));
        let source = Source::Number(source);
        Series { source, rain: rows.concat(), advection: rows.clone(), surface: rows[1..].to_vec(), states: rows }
    }

    #[test]
    fn windows_are_joined_in_any_order() {
        let wholes = [counting(0, 0..13), counting(1, 0..13), counting(0, 50..63)];
        for starts in [&[0, 1, 2, 3, 4, 5, 6, 7, 8][..], &[8, 0, 4], &[6, 2, 8, 2, 0, 7, 4]] {
            let interleaved = starts.iter().flat_map(|&start| wholes.iter().map(move |all| all.cut(start..start + 4)));
            assert_eq!(series(interleaved.collect()), wholes);
        }
        let round = Vec::from_iter((0..3).map(|start| counting(0, (start..start + 3).map(|time| time % 3))));
        assert_eq!(series(round), [counting(0, (0..5).map(|time| time % 3))]);
    }
}
