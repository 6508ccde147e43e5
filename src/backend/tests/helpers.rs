//! Random inputs and approximate comparison.

use rand::RngExt;

use crate::backend::AttentionLayout;
use crate::model::Batch;
use crate::util::random::stream;

/// Returns values that are uniform from -1 to 1. The same `name` always gives the same values.
pub fn noise(len: usize, name: &str) -> Vec<f32> {
    let mut rng = stream(0, name, &[]);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Asserts that no element differs by more than `tolerance` times the largest magnitude in `expected`.
///
/// The tolerance is relative however small the values are, so `expected` must not be all zeros.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let scale = expected.iter().map(|value| value.abs()).fold(0.0, f32::max);
    assert!(scale > 0.0, "{what} is all zeros");
    let allowed = tolerance * scale;
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= allowed, "{what}[{index}]: {found} is not within {allowed} of {expected}");
    }
}

/// Returns the layout of a batch whose sequences share prefixes that end inside pages.
///
/// One sequence is longer than a chunk of queries in ndarray's attention.
pub fn shared_prefix_layout() -> AttentionLayout {
    let long: Vec<u32> = (0..150).collect();
    let prefix = &long[..21];
    let sequences = [&long[..], &[prefix, &[7; 19]].concat(), &[prefix, &[7, 7, 8]].concat(), &[9], &[9, 1]];
    let batch = Batch::with_shared_prefixes(Default::default(), sequences, usize::MAX).batch;
    batch.layout().clone()
}

#[test]
#[should_panic(expected = "is not within")]
fn assert_close_is_relative_for_small_values() {
    assert_close(&[2e-6], &[1e-6], 1e-3, "a value that is twice too large");
}
