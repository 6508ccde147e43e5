//! Work on one row at a time, written so that the compiler vectorises it for whichever instruction set is enabled.

use super::fresh::in_shares;
use super::isa::{Isa, with_simd};
use super::simd::{LANES, Simd};
use crate::backend::{Activation, GELU_TANH_CUBIC, GELU_TANH_LINEAR, NORMAL_PDF_AT_ZERO};

/// Values that make a thread's share worth its start.
pub const SHARE: usize = 8192;

/// A matrix whose every row is written by `fill(row, out)`, which must be inlined.
pub fn fill_rows(rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let share = SHARE.div_ceil(width);
    in_shares(rows * width, share * width, |index, out| {
        with_simd!(Isa::chosen(), |simd| simd.enable(
            #[inline(always)]
            || {
                for (row, out) in (index * share..).zip(out.chunks_mut(width)) {
                    fill(row, out);
                }
            }
        ));
    })
}

/// `eˣ` to within two units in the last place, and 0 below -80 so that no subnormal slows later products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its product with the power is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let clamped = x.clamp(-80.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = clamped - power * LN_2[0] - power * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    let two_to_the_power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -80.0 { 0.0 } else { series * two_to_the_power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The normal distribution function, to within 2e-7 (Abramowitz and Stegun, 26.2.17), and its density.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let (t, density) = (1.0 / (1.0 + 0.231_641_9 * x.abs()), NORMAL_PDF_AT_ZERO * exp(-0.5 * x * x));
    let mut series = 0.0;
    for coefficient in [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = (series + coefficient) * t;
    }
    (if x < 0.0 { density * series } else { 1.0 - density * series }, density)
}

/// An activation is `x` times a share that depends on `x`. Writes `factors` times that share, or times the activation's `SLOPE`.
#[inline(always)]
pub fn activate<const SLOPE: bool>(x: &[f32], activation: Activation, factors: &[f32], out: &mut [f32]) {
    // A loop for each activation, so that none has a branch.
    macro_rules! fill {
        ($x:ident => $share_and_slope:expr) => {
            for ((out, &$x), factor) in out.iter_mut().zip(x).zip(factors) {
                let (share, slope): (f32, f32) = $share_and_slope;
                *out = factor * if SLOPE { share + $x * slope } else { share };
            }
        };
    }
    let [a, b] = [GELU_TANH_LINEAR, GELU_TANH_CUBIC];
    match activation {
        Activation::Relu => fill!(x => (f32::from(x > 0.0), 0.0)),
        Activation::Gelu => fill!(x => normal(x)),
        Activation::GeluTanh => fill!(x => {
            let share = sigmoid(((a + b * x * x) * x).max(-50.0));
            (share, share * (1.0 - share) * (a + 3.0 * b * x * x))
        }),
    }
}

/// Folds `term(a[i], b[i])` with `combine`, lane by lane and then across the lanes.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
        }
    }
    let mut rest = start;
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        rest = combine(rest, term(a, b));
    }
    // Passing through memory keeps the compiler from narrowing the loop's vectors to suit this tail.
    let lanes = std::hint::black_box(lanes);
    let mut quarters = [start; 4];
    for (lane, quarter) in quarters.iter_mut().enumerate() {
        *quarter = combine(combine(lanes[lane], lanes[lane + 4]), combine(lanes[lane + 8], lanes[lane + 12]));
    }
    combine(combine(combine(quarters[0], quarters[1]), combine(quarters[2], quarters[3])), rest)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

/// Replaces each value by `exp(scale * (value - largest))`, and returns the largest and the new sum.
#[inline(always)]
pub fn exp_below_largest(values: &mut [f32], scale: f32) -> (f32, f32) {
    let largest = reduce(values, values, f32::NEG_INFINITY, |a, _| a, |a, b| if b > a { b } else { a });
    for value in values.iter_mut() {
        *value = exp(scale * (*value - largest));
    }
    (largest, reduce(values, values, 0.0, |a, _| a, |a, b| a + b))
}

#[inline(always)]
pub fn log_softmax(logits: &[f32], out: &mut [f32]) {
    out.copy_from_slice(logits);
    let (largest, sum) = exp_below_largest(out, 1.0);
    let log_sum = sum.ln();
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = (logit - largest) - log_sum;
    }
}

/// The log-probability of one logit and a 1 if it is the first of the largest. The logits become the gradient of the former.
#[inline(always)]
pub fn log_prob_of(logits: &mut [f32], taken: usize) -> [f32; 2] {
    let own = logits[taken];
    let (largest, sum) = exp_below_largest(logits, 1.0);
    let (share, is_likeliest) = (-sum.recip(), own >= largest && !logits[..taken].contains(&1.0));
    for value in logits.iter_mut() {
        // A probability that would be subnormal in a product counts for nothing, and would slow it.
        *value = if *value < 1e-25 { 0.0 } else { *value * share };
    }
    logits[taken] += 1.0;
    [(own - largest) - sum.ln(), f32::from(is_likeliest)]
}

#[inline(always)]
pub fn centre(x: &[f32], out: &mut [f32]) {
    let mean = reduce(x, x, 0.0, |a, _| a, |a, b| a + b) / x.len() as f32;
    for (out, x) in out.iter_mut().zip(x) {
        *out = x - mean;
    }
}

#[inline(always)]
fn inverse_size(x: &[f32], epsilon: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
pub fn rms_norm(x: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    let inverse = inverse_size(x, epsilon);
    for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
        *out = x * inverse * gain;
    }
}

#[inline(always)]
pub fn rms_norm_grad(x: &[f32], gain: &[f32], epsilon: f32, grad: &[f32], out: &mut [f32]) {
    let inverse = inverse_size(x, epsilon);
    for ((out, grad), gain) in out.iter_mut().zip(grad).zip(gain) {
        *out = grad * gain;
    }
    let along = dot(out, x) * inverse * inverse / x.len() as f32;
    for (out, x) in out.iter_mut().zip(x) {
        *out = (*out - x * along) * inverse;
    }
}

#[inline(always)]
pub fn rotate(x: &[f32], width: usize, cos: &[f32], sin: &[f32], out: &mut [f32]) {
    let half = cos.len();
    let sin = &sin[..half];
    for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
        out[2 * half..].copy_from_slice(&x[2 * half..]);
        let ((first, second), (out_first, out_second)) = (x.split_at(half), out.split_at_mut(half));
        for i in 0..half {
            out_first[i] = first[i] * cos[i] - second[i] * sin[i];
            out_second[i] = second[i] * cos[i] + first[i] * sin[i];
        }
    }
}
