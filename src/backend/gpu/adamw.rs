//! The optimiser's kernels: one launch updates a tensor, and one adds up its squares.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, empty, flat, grid, grid_of_units, linear_cube};
use super::matrix::{Matrix, at_flat, matrix};
use super::reduce::cube_sum;
use crate::backend::{AdamWStep, AdamWTensors};

/// The number of elements whose squares one cube adds up.
const ELEMENTS_PER_PARTIAL_SUM: usize = 64 * NUM_UNITS;

pub fn adamw_step<R: CubeRuntime>(
    tensors: AdamWTensors<CubeTensor<R>>,
    grad: &CubeTensor<R>,
    step: &AdamWStep,
) -> AdamWTensors<CubeTensor<R>> {
    let param = into_writable(tensors.param);
    let exp_avg = into_writable(tensors.exp_avg);
    let exp_avg_sq = into_writable(tensors.exp_avg_sq);
    // `1 - beta` is formed in f64, since it would lose most of its digits in f32.
    let scalars = AdamWScalarsLaunch::new(
        step.grad_scale as f32,
        step.beta1 as f32,
        (1.0 - step.beta1) as f32,
        step.beta2 as f32,
        (1.0 - step.beta2) as f32,
        step.bias_correction2() as f32,
        AdamWStep::EPS as f32,
        (step.learning_rate / step.bias_correction1()) as f32,
        step.decay_factor(),
    );
    adamw_kernel::launch(
        &grad.client,
        grid_of_units(grad.meta.num_elements()),
        linear_cube(),
        matrix(grad),
        flat(&param),
        flat(&exp_avg),
        flat(&exp_avg_sq),
        scalars,
    );
    AdamWTensors { param, exp_avg, exp_avg_sq }
}

/// Returns `tensor` as a contiguous one whose buffer nothing else refers to. It is copied only if need be.
fn into_writable<R: CubeRuntime>(tensor: CubeTensor<R>) -> CubeTensor<R> {
    let tensor = into_contiguous(tensor);
    if tensor.can_mut() { tensor } else { into_contiguous(tensor.copy()) }
}

/// Returns a row of numbers that add up to the sum of the squares of all elements of `tensors`, which is not empty.
pub fn partial_squared_norms<R: CubeRuntime>(tensors: &[CubeTensor<R>]) -> CubeTensor<R> {
    let num_sums_of = |tensor: &CubeTensor<R>| tensor.meta.num_elements().div_ceil(ELEMENTS_PER_PARTIAL_SUM);
    let sums = empty(&tensors[0], [1, tensors.iter().map(num_sums_of).sum()]);
    let mut first_sum = 0;
    for tensor in tensors {
        let num_sums = num_sums_of(tensor);
        squared_norm_kernel::launch(
            &sums.client,
            grid(num_sums),
            linear_cube(),
            matrix(tensor),
            flat(&sums),
            first_sum,
        );
        first_sum += num_sums;
    }
    sums
}

#[derive(CubeLaunch, CubeType)]
pub struct AdamWScalars {
    pub grad_scale: f32,
    pub beta1: f32,
    pub one_minus_beta1: f32,
    pub beta2: f32,
    pub one_minus_beta2: f32,
    pub bias_correction2: f32,
    pub eps: f32,
    pub step_size: f32,
    pub decay_factor: f32,
}

#[cube(launch)]
fn adamw_kernel(
    grad: &Matrix,
    param: &mut Array<f32>,
    exp_avg: &mut Array<f32>,
    exp_avg_sq: &mut Array<f32>,
    scalars: &AdamWScalars,
) {
    let index = ABSOLUTE_POS;
    if index < param.len() {
        let clipped_grad = at_flat(grad, index) * scalars.grad_scale;
        let mean = exp_avg[index] * scalars.beta1 + clipped_grad * scalars.one_minus_beta1;
        let mean_square = exp_avg_sq[index] * scalars.beta2 + clipped_grad * clipped_grad * scalars.one_minus_beta2;
        let denominator = f32::sqrt(mean_square / scalars.bias_correction2) + scalars.eps;
        param[index] = param[index] * scalars.decay_factor - mean / denominator * scalars.step_size;
        exp_avg[index] = mean;
        exp_avg_sq[index] = mean_square;
    }
}

#[cube(launch)]
fn squared_norm_kernel(tensor: &Matrix, sums: &mut Array<f32>, first_sum: usize) {
    let start = CUBE_POS * ELEMENTS_PER_PARTIAL_SUM;
    let num_elements = tensor.num_rows * tensor.num_columns;
    if start >= num_elements {
        terminate!();
    }
    let end = min(start + ELEMENTS_PER_PARTIAL_SUM, num_elements);
    let mut sum = 0.0f32;
    for index in range_stepped(start + UNIT_POS as usize, end, NUM_UNITS) {
        let value = at_flat(tensor, index);
        sum += value * value;
    }
    let total = cube_sum(sum);
    if UNIT_POS == 0 {
        sums[first_sum + CUBE_POS] = total;
    }
}
