//! AdamW and the gradient norm on the host's memory, with the arithmetic in f64.

use rayon::prelude::*;

use crate::backend::{AdamWStep, AdamWTensors};

/// The elements that one task covers. It is fixed, so that a sum does not depend on the number of threads.
const CHUNK_LEN: usize = 1 << 16;

/// Returns the sum of the squares of `values`.
pub fn squared_norm_on_host(values: &[f32]) -> f64 {
    let sum_of_squares = |chunk: &[f32]| chunk.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let partial_sums: Vec<f64> = values.par_chunks(CHUNK_LEN).map(sum_of_squares).collect();
    partial_sums.iter().sum()
}

/// Applies one AdamW update in place.
pub fn adamw_step_on_host(tensors: AdamWTensors<&mut [f32]>, grad: &[f32], step: &AdamWStep) {
    let AdamWStep { learning_rate, beta1, beta2, grad_scale, .. } = *step;
    let bias_correction1 = step.bias_correction1();
    let bias_correction2 = step.bias_correction2();
    let decay_factor = step.decay_factor();

    let chunks = (
        tensors.param.par_chunks_mut(CHUNK_LEN),
        tensors.exp_avg.par_chunks_mut(CHUNK_LEN),
        tensors.exp_avg_sq.par_chunks_mut(CHUNK_LEN),
        grad.par_chunks(CHUNK_LEN),
    );
    chunks.into_par_iter().for_each(|(param, exp_avg, exp_avg_sq, grad)| {
        for (((param, exp_avg), exp_avg_sq), &grad) in param.iter_mut().zip(exp_avg).zip(exp_avg_sq).zip(grad) {
            let grad = f64::from(grad) * grad_scale;
            *exp_avg = (beta1 * f64::from(*exp_avg) + (1.0 - beta1) * grad) as f32;
            *exp_avg_sq = (beta2 * f64::from(*exp_avg_sq) + (1.0 - beta2) * grad * grad) as f32;
            let denominator = (f64::from(*exp_avg_sq) / bias_correction2).sqrt() + AdamWStep::EPS;
            *param *= decay_factor;
            *param -= (learning_rate * f64::from(*exp_avg) / bias_correction1 / denominator) as f32;
        }
    });
}
