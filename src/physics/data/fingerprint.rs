//! Hashes of time steps, which recognise the same data in whichever file they turn up.

use std::collections::HashSet;

use super::record::Record;

/// Iterates over the fingerprint of each time step. A step in which nothing changes has none, since a column at rest
/// looks the same at all times.
pub fn step_fingerprints(record: &Record) -> impl Iterator<Item = u64> {
    let steps = record.series.iter().flat_map(|series| series.states.array_windows());
    steps.filter(|[before, after]| before != after).map(|[before, after]| fingerprint(before, after))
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
    let bytes: Vec<u8> = before.iter().chain(after).map(round).flat_map(u32::to_le_bytes).collect();
    let hash = blake3::hash(&bytes);
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
