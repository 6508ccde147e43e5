//! RMSNorm, forward and backward. One cube handles one row.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, dims, empty, empty_activations, flat, grid, linear_cube};
use super::matrix::{Matrix, Pair, at, matrix, pair_at, set_pair};
use super::reduce::cube_sum;

pub fn rms_norm<R: CubeRuntime>(x: &CubeTensor<R>, weight: &CubeTensor<R>, eps: f32, dtype: DType) -> CubeTensor<R> {
    let shape @ [num_rows, _] = dims(x);
    let output = empty_activations(x, shape, dtype);
    rms_norm_kernel::launch(&x.client, grid(num_rows), linear_cube(), matrix(x), matrix(weight), matrix(&output), eps);
    output
}

/// Returns the gradient of `x`.
pub fn rms_norm_backward<R: CubeRuntime>(
    x: &CubeTensor<R>,
    weight: &CubeTensor<R>,
    eps: f32,
    grad_output: &CubeTensor<R>,
) -> CubeTensor<R> {
    let shape @ [num_rows, _] = dims(x);
    let grad_x = empty(x, shape);
    rms_norm_backward_kernel::launch(
        &x.client,
        grid(num_rows),
        linear_cube(),
        matrix(x),
        matrix(weight),
        matrix(grad_output),
        flat(&grad_x),
        eps,
    );
    grad_x
}

#[cube]
fn root_mean_square(x: &Matrix, row: usize, eps: f32) -> f32 {
    let width = x.num_columns;
    let mut sum_of_squares = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, width, NUM_UNITS) {
        let value = at(x, row, column);
        sum_of_squares += value * value;
    }
    f32::sqrt(cube_sum(sum_of_squares) / width as f32 + eps)
}

#[cube(launch)]
fn rms_norm_kernel(x: &Matrix, weight: &Matrix, output: &mut Matrix, eps: f32) {
    let row = CUBE_POS;
    if row >= x.num_rows {
        terminate!();
    }
    let rms = root_mean_square(x, row, eps);
    for column in range_stepped(2 * UNIT_POS as usize, x.num_columns, comptime!(2 * NUM_UNITS)) {
        let values = pair_at(x, row, column);
        let weights = pair_at(weight, 0, column);
        let first = values.first / rms * weights.first;
        let second = values.second / rms * weights.second;
        set_pair(output, row, column, Pair { first, second });
    }
}

/// With `n = x / rms` and `g = grad_output ⊙ weight`, the gradient is `(g - n mean(n ⊙ g)) / rms`.
#[cube(launch)]
fn rms_norm_backward_kernel(x: &Matrix, weight: &Matrix, grad_output: &Matrix, grad_x: &mut Array<f32>, eps: f32) {
    let row = CUBE_POS;
    if row >= x.num_rows {
        terminate!();
    }
    let width = x.num_columns;
    let rms = root_mean_square(x, row, eps);
    let mut dot = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, width, NUM_UNITS) {
        dot += at(x, row, column) / rms * at(grad_output, row, column) * at(weight, 0, column);
    }
    let mean_dot = cube_sum(dot) / width as f32;
    for column in range_stepped(UNIT_POS as usize, width, NUM_UNITS) {
        let grad_normalized = at(grad_output, row, column) * at(weight, 0, column);
        grad_x[row * width + column] = (grad_normalized - at(x, row, column) / rms * mean_dot) / rms;
    }
}
