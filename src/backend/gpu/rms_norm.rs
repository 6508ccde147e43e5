//! RMSNorm, forward and backward. One cube handles one row.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, at, dims, empty, flat, grid, linear_cube, strided};
use super::reduce::cube_sum;

pub fn rms_norm<R: CubeRuntime>(x: &CubeTensor<R>, weight: &CubeTensor<R>, eps: f32) -> CubeTensor<R> {
    let shape @ [num_rows, _] = dims(x);
    let output = empty(x, shape);
    rms_norm_kernel::launch(&x.client, grid(num_rows), linear_cube(), strided(x), strided(weight), flat(&output), eps);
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
        strided(x),
        strided(weight),
        strided(grad_output),
        flat(&grad_x),
        eps,
    );
    grad_x
}

#[cube]
fn root_mean_square(x: &Tensor<f32>, row: usize, eps: f32) -> f32 {
    let width = x.shape(1);
    let mut sum_of_squares = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, width, NUM_UNITS) {
        let value = at(x, row, column);
        sum_of_squares += value * value;
    }
    f32::sqrt(cube_sum(sum_of_squares) / width as f32 + eps)
}

#[cube(launch)]
pub fn rms_norm_kernel(x: &Tensor<f32>, weight: &Tensor<f32>, output: &mut Array<f32>, eps: f32) {
    let row = CUBE_POS;
    if row >= x.shape(0) {
        terminate!();
    }
    let width = x.shape(1);
    let rms = root_mean_square(x, row, eps);
    for column in range_stepped(UNIT_POS as usize, width, NUM_UNITS) {
        output[row * width + column] = at(x, row, column) / rms * at(weight, 0, column);
    }
}

/// With `n = x / rms` and `g = grad_output ⊙ weight`, the gradient is `(g - n mean(n ⊙ g)) / rms`.
#[cube(launch)]
pub fn rms_norm_backward_kernel(
    x: &Tensor<f32>,
    weight: &Tensor<f32>,
    grad_output: &Tensor<f32>,
    grad_x: &mut Array<f32>,
    eps: f32,
) {
    let row = CUBE_POS;
    if row >= x.shape(0) {
        terminate!();
    }
    let width = x.shape(1);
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
