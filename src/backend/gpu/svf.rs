//! SVF's map from logits to `ρ - 1`, forward and backward. One cube handles one adapter's logits for one matrix.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, dims, empty, flat, grid, linear_cube};
use super::matrix::{Matrix, at, matrix};
use super::reduce::cube_sum;
use super::swiglu::sigmoid;
use crate::backend::parameter_ops::{MIN_SINGULAR_VALUE, MIN_SVF_LOGIT};

pub fn svf_delta<R: CubeRuntime>(logits: &CubeTensor<R>, singular_values: &CubeTensor<R>) -> CubeTensor<R> {
    let shape @ [num_adapters, _] = dims(logits);
    let delta = empty(logits, shape);
    svf_delta_kernel::launch(
        &logits.client,
        grid(num_adapters),
        linear_cube(),
        matrix(logits),
        matrix(singular_values),
        flat(&delta),
    );
    delta
}

/// Returns the gradient of a single row of logits.
pub fn svf_delta_backward<R: CubeRuntime>(
    logits: &CubeTensor<R>,
    singular_values: &CubeTensor<R>,
    grad_delta: &CubeTensor<R>,
) -> CubeTensor<R> {
    let grad_logits = empty(logits, dims(logits));
    svf_delta_backward_kernel::launch(
        &logits.client,
        grid(1),
        linear_cube(),
        matrix(logits),
        matrix(singular_values),
        matrix(grad_delta),
        flat(&grad_logits),
    );
    grad_logits
}

#[cube]
fn mask_at(logits: &Matrix, row: usize, column: usize) -> f32 {
    sigmoid(max(at(logits, row, column), f32::new(MIN_SVF_LOGIT)))
}

#[cube]
fn singular_value_at(singular_values: &Matrix, column: usize) -> f32 {
    max(at(singular_values, 0, column), f32::new(MIN_SINGULAR_VALUE))
}

#[derive(CubeType, Clone, Copy)]
struct MaskMean {
    /// The mean of the mask, weighted by the singular values.
    mean: f32,
    /// The sum of those weights.
    total_weight: f32,
}

/// Taken relative to the first element, the mean of a constant mask is that constant exactly, and `ρ` is then 1.
#[cube]
fn mask_mean(logits: &Matrix, singular_values: &Matrix, row: usize) -> MaskMean {
    let first = mask_at(logits, row, 0);
    let mut weighted_sum = 0.0f32;
    let mut weight_sum = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, logits.num_columns, NUM_UNITS) {
        let weight = singular_value_at(singular_values, column);
        weighted_sum += (mask_at(logits, row, column) - first) * weight;
        weight_sum += weight;
    }
    let total_weight = cube_sum(weight_sum);
    MaskMean { mean: first + cube_sum(weighted_sum) / total_weight, total_weight }
}

#[cube(launch)]
fn svf_delta_kernel(logits: &Matrix, singular_values: &Matrix, delta: &mut Array<f32>) {
    let row = CUBE_POS;
    if row >= logits.num_rows {
        terminate!();
    }
    let mean = mask_mean(logits, singular_values, row).mean;
    for column in range_stepped(UNIT_POS as usize, logits.num_columns, NUM_UNITS) {
        delta[row * logits.num_columns + column] = (mask_at(logits, row, column) - mean) / mean;
    }
}

#[cube(launch)]
fn svf_delta_backward_kernel(
    logits: &Matrix,
    singular_values: &Matrix,
    grad_delta: &Matrix,
    grad_logits: &mut Array<f32>,
) {
    let weighted = mask_mean(logits, singular_values, 0);
    let mut own_through_mean = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, logits.num_columns, NUM_UNITS) {
        own_through_mean += at(grad_delta, 0, column) * mask_at(logits, 0, column) / weighted.mean;
    }
    let through_mean = cube_sum(own_through_mean);
    for column in range_stepped(UNIT_POS as usize, logits.num_columns, NUM_UNITS) {
        let mask = mask_at(logits, 0, column);
        let weight = singular_value_at(singular_values, column) / weighted.total_weight;
        let grad_rho = at(grad_delta, 0, column) - through_mean * weight;
        grad_logits[column] = grad_rho * mask / weighted.mean * (1.0f32 - mask);
    }
}
