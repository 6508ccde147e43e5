//! Scalar functions and reductions, written so that the compiler vectorises them for the enabled instruction set.

use super::simd::LANES;
use crate::backend::quantization::ROUND_TO_INTEGER;

/// Returns `eˣ` to within two units in the last place. Below -80 it returns 0, so that no subnormal slows later
/// products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // ln 2 in two parts. The first has so few bits that its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    // eˣ = 2^exponent * e^remainder, with a whole exponent and a remainder that is small enough for a Taylor series.
    let clamped = x.clamp(-80.0, 88.0);
    let rounded = clamped * std::f32::consts::LOG2_E + ROUND_TO_INTEGER;
    let exponent = rounded - ROUND_TO_INTEGER;
    let remainder = clamped - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * remainder + coefficient;
    }
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -80.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Near 0 the form with an exponential loses its digits, and a Taylor series needs few terms.
    let mut series = 62.0 / 2835.0;
    for coefficient in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series * (x * x) + coefficient;
    }
    if x.abs() < 0.25 { x * series } else { 1.0 - 2.0 / (exp((2.0 * x).min(40.0)) + 1.0) }
}

/// Folds `term(a[i], b[i])` with `combine`, first lane by lane and then across the lanes.
///
/// The order does not depend on the instruction set.
#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    identity: f32,
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (a_vectors, a_tail) = a.as_chunks::<LANES>();
    let (b_vectors, b_tail) = b.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for (a, b) in a_vectors.iter().zip(b_vectors) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
        }
    }
    let mut tail = identity;
    for (&a, &b) in a_tail.iter().zip(b_tail) {
        tail = combine(tail, term(a, b));
    }
    // Passing through memory keeps the compiler from narrowing the main loop's vectors to suit what follows.
    let lanes = std::hint::black_box(lanes);
    let mut quarters = [identity; 4];
    for (lane, quarter) in quarters.iter_mut().enumerate() {
        *quarter = combine(combine(lanes[lane], lanes[lane + 4]), combine(lanes[lane + 8], lanes[lane + 12]));
    }
    combine(combine(combine(quarters[0], quarters[1]), combine(quarters[2], quarters[3])), tail)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |value, _| value, |a, b| a + b)
}

#[inline(always)]
fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| value, |a, b| if b > a { b } else { a })
}

/// The two statistics of a row that normalise its softmax.
pub struct SoftmaxStats {
    /// The largest of the original values.
    pub max: f32,
    /// The sum of the exponentials.
    pub sum: f32,
}

/// Replaces each value by `exp(scale * (value - max))`, which is its softmax before normalisation.
#[inline(always)]
pub fn exp_shifted_by_max(values: &mut [f32], scale: f32) -> SoftmaxStats {
    let max = max(values);
    for value in values.iter_mut() {
        *value = exp(scale * (*value - max));
    }
    SoftmaxStats { max, sum: sum(values) }
}

/// Replaces the first `len` values by the softmax of `scale` times them, and the rest by zeros. `values` must be a whole
/// number of vectors, of which only the last reaches beyond `len`.
#[inline(always)]
pub fn softmax_in_whole_vectors(values: &mut [f32], len: usize, scale: f32) {
    let (vectors, _) = values.as_chunks_mut::<LANES>();
    let last_len = (len - (vectors.len() - 1) * LANES) as u32;
    if let Some(last) = vectors.last_mut() {
        for (lane, value) in (0..).zip(last) {
            *value = if lane < last_len { *value } else { f32::NEG_INFINITY };
        }
    }
    let values = vectors.as_flattened_mut();
    let inverse_sum = exp_shifted_by_max(values, scale).sum.recip();
    for value in values {
        *value *= inverse_sum;
    }
}
