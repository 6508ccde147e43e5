//! The vectorisable scalar functions against the standard library's.

use crate::backend::cpu::math::exp;

#[test]
fn exp_is_within_two_ulps() {
    for step in -80_000..88_000 {
        let x = step as f32 / 1000.0;
        let relative_error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
        assert!(relative_error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}");
    }
}

#[test]
fn exp_flushes_tiny_results_to_zero_and_propagates_nan() {
    assert_eq!([-81.0, -1e30, f32::NEG_INFINITY, 0.0].map(exp), [0.0, 0.0, 0.0, 1.0]);
    assert!(exp(f32::NAN).is_nan());
}
