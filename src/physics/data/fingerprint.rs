//! Hashes of time steps, which recognise the same data in whichever file they turn up.

use std::collections::HashSet;

use super::record::Record;

/// Iterates over the fingerprint of each time step. A step in which nothing changes has none, since a column at rest
/// looks the same at all times.
pub fn step_fingerprints(record: &Record) -> impl Iterator<Item = u64> {
    let steps = record.series.iter().flat_map(|series| series.states.iter().zip(series.states.iter().skip(1)));
    steps.filter(|(before, after)| before != after).map(|(before, after)| fingerprint(before, after))
}

/// Counts the time steps of `record` that are in `other` too.
pub fn count_shared_steps(record: &Record, other: &Record) -> usize {
    let in_other: HashSet<u64> = step_fingerprints(other).collect();
    step_fingerprints(record).filter(|fingerprint| in_other.contains(fingerprint)).count()
}

/// Hashes the states before and after a step. Their last 8 bits are rounded off, since a change of units and back may
/// alter those.
fn fingerprint(before: &[f32], after: &[f32]) -> u64 {
    let round = |value: &f32| value.to_bits().wrapping_add(1 << 7) >> 8;
    let words: Vec<[u8; 4]> = before.iter().chain(after).map(|value| round(value).to_le_bytes()).collect();
    let hash = blake3::hash(words.as_flattened());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
