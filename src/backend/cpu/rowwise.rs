//! Kernels on one row at a time: activations, norms, RoPE and softmax.
//!
//! They are plain loops that the compiler vectorises. Each must be inlined into code that has an instruction set
//! enabled.

use super::math::{SoftmaxStats, dot, exp, exp_shifted_by_max, sigmoid, sum, tanh};
use crate::backend::{Activation, GELU_TANH_CUBIC, GELU_TANH_LINEAR, NORMAL_PDF_AT_ZERO};

/// Every [`Activation`] has the form `x * gate(x)`. This is the gate and its derivative at one `x`.
struct Gate {
    value: f32,
    derivative: f32,
}

#[inline(always)]
fn relu_gate(x: f32) -> Gate {
    Gate { value: f32::from(x > 0.0), derivative: 0.0 }
}

#[inline(always)]
fn silu_gate(x: f32) -> Gate {
    let value = sigmoid(x.max(-50.0));
    Gate { value, derivative: value * (1.0 - value) }
}

/// Returns the standard normal CDF, to within 2e-7 (Abramowitz and Stegun, 26.2.17), and its density.
#[inline(always)]
fn gelu_gate(x: f32) -> Gate {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let density = NORMAL_PDF_AT_ZERO * exp(-0.5 * x * x);
    let mut series = 0.0;
    for coefficient in [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = (series + coefficient) * t;
    }
    let cdf = if x < 0.0 { density * series } else { 1.0 - density * series };
    Gate { value: cdf, derivative: density }
}

#[inline(always)]
fn gelu_tanh_gate(x: f32) -> Gate {
    let value = sigmoid(((GELU_TANH_LINEAR + GELU_TANH_CUBIC * x * x) * x).max(-50.0));
    Gate { value, derivative: value * (1.0 - value) * (GELU_TANH_LINEAR + 3.0 * GELU_TANH_CUBIC * x * x) }
}

#[inline(always)]
pub fn activation(x: &[f32], activation: Activation, out: &mut [f32]) {
    scale_by_gate::<false>(x, activation, x, out);
}

#[inline(always)]
pub fn activation_backward(x: &[f32], activation: Activation, grad_output: &[f32], grad_x: &mut [f32]) {
    scale_by_gate::<true>(x, activation, grad_output, grad_x);
}

/// Writes `factors * gate(x)`, or in the `BACKWARD` pass `factors` times the derivative of `x * gate(x)`.
#[inline(always)]
fn scale_by_gate<const BACKWARD: bool>(x: &[f32], activation: Activation, factors: &[f32], out: &mut [f32]) {
    // Each activation gets a loop of its own, so that no loop has a branch.
    macro_rules! fill_with {
        ($gate_at:ident) => {
            for ((out, &x), factor) in out.iter_mut().zip(x).zip(factors) {
                let gate = $gate_at(x);
                *out = factor * if BACKWARD { gate.value + x * gate.derivative } else { gate.value };
            }
        };
    }
    match activation {
        Activation::Relu => fill_with!(relu_gate),
        Activation::Silu => fill_with!(silu_gate),
        Activation::Gelu => fill_with!(gelu_gate),
        Activation::GeluTanh => fill_with!(gelu_tanh_gate),
    }
}

/// Writes `silu(gate) ⊙ up`.
#[inline(always)]
pub fn swiglu(gate: &[f32], up: &[f32], out: &mut [f32]) {
    for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
        *out = gate * sigmoid(gate) * up;
    }
}

/// Writes the gradient of [`swiglu`] with respect to `gate`.
#[inline(always)]
pub fn swiglu_backward_gate(gate: &[f32], up: &[f32], grad_output: &[f32], grad_gate: &mut [f32]) {
    for (((grad_gate, &gate), up), grad) in grad_gate.iter_mut().zip(gate).zip(up).zip(grad_output) {
        let sigmoid_gate = sigmoid(gate);
        *grad_gate = grad * up * sigmoid_gate * (1.0 + gate * (1.0 - sigmoid_gate));
    }
}

#[inline(always)]
pub fn exp_each(x: &[f32], out: &mut [f32]) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = exp(x);
    }
}

#[inline(always)]
pub fn softcap(x: &[f32], cap: f32, out: &mut [f32]) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = cap * tanh(x / cap);
    }
}

#[inline(always)]
pub fn log_softmax(logits: &[f32], out: &mut [f32]) {
    out.copy_from_slice(logits);
    let SoftmaxStats { max, sum } = exp_shifted_by_max(out, 1.0);
    let log_sum = sum.ln();
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = (logit - max) - log_sum;
    }
}

/// What a row of logits says of its target token.
pub struct TargetScore {
    pub log_prob: f32,
    /// Whether the target has the largest logit. Of equal logits, only the first counts.
    pub is_argmax: bool,
}

/// Scores the `target` token, and overwrites `logits` with the gradient of its log-probability, `one_hot - softmax`.
#[inline(always)]
pub fn score_target_in_place(logits: &mut [f32], target: usize) -> TargetScore {
    let target_logit = logits[target];
    let SoftmaxStats { max, sum } = exp_shifted_by_max(logits, 1.0);
    let negative_inverse_sum = -sum.recip();
    // Each of the largest logits has now become exactly 1.
    let is_argmax = target_logit >= max && !logits[..target].contains(&1.0);
    for value in logits.iter_mut() {
        // A probability that would be subnormal in a product counts for nothing, and would slow that product.
        *value = if *value < 1e-25 { 0.0 } else { *value * negative_inverse_sum };
    }
    logits[target] += 1.0;
    TargetScore { log_prob: (target_logit - max) - sum.ln(), is_argmax }
}

#[inline(always)]
pub fn subtract_mean(x: &[f32], out: &mut [f32]) {
    let mean = sum(x) / x.len() as f32;
    for (out, x) in out.iter_mut().zip(x) {
        *out = x - mean;
    }
}

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
pub fn rms_norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let inverse_rms = inverse_rms(x, eps);
    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
        *out = x * inverse_rms * weight;
    }
}

#[inline(always)]
pub fn rms_norm_backward(x: &[f32], weight: &[f32], eps: f32, grad_output: &[f32], grad_x: &mut [f32]) {
    let inverse_rms = inverse_rms(x, eps);
    for ((grad_x, grad), weight) in grad_x.iter_mut().zip(grad_output).zip(weight) {
        *grad_x = grad * weight;
    }
    // The norm ignores the length of `x`, so the gradient loses its component along `x`.
    let projection = dot(grad_x, x) * inverse_rms * inverse_rms / x.len() as f32;
    for (grad_x, x) in grad_x.iter_mut().zip(x) {
        *grad_x = (*grad_x - x * projection) * inverse_rms;
    }
}

/// Applies the rotary position embedding to each head of a row, in the `rotate_half` convention.
///
/// `cos` and `sin` are `[rotary_dim / 2]`. The components of a head beyond `rotary_dim` are copied.
#[inline(always)]
pub fn rope(x: &[f32], head_dim: usize, cos: &[f32], sin: &[f32], out: &mut [f32]) {
    let half = cos.len();
    let sin = &sin[..half];
    for (head, out) in x.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)) {
        out[2 * half..].copy_from_slice(&head[2 * half..]);
        let (first, second) = head.split_at(half);
        let (out_first, out_second) = out.split_at_mut(half);
        for i in 0..half {
            out_first[i] = first[i] * cos[i] - second[i] * sin[i];
            out_second[i] = second[i] * cos[i] + first[i] * sin[i];
        }
    }
}
