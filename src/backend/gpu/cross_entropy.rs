//! The softmax over a chunk of logits: each target's log-probability with its gradient, or the whole log-softmax. One
//! cube handles one row.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, dims, empty, flat, grid, linear_cube, upload};
use super::matrix::{Matrix, at, matrix};
use super::reduce::{LOWEST, cube_max, cube_sum};

/// The fields of [`TokenLogProbs`](crate::backend::TokenLogProbs).
pub struct TargetScores<R: CubeRuntime> {
    pub log_prob: CubeTensor<R>,
    pub is_argmax: CubeTensor<R>,
    pub grad_logits: CubeTensor<R>,
}

pub fn token_log_probs<R: CubeRuntime>(logits: &CubeTensor<R>, targets: &[u32]) -> TargetScores<R> {
    let shape @ [num_rows, _] = dims(logits);
    let scores = TargetScores {
        log_prob: empty(logits, [num_rows, 1]),
        is_argmax: empty(logits, [num_rows, 1]),
        grad_logits: empty(logits, shape),
    };
    token_log_probs_kernel::launch(
        &logits.client,
        grid(num_rows),
        linear_cube(),
        matrix(logits),
        flat(&upload::<R>(targets, 1, &logits.device)),
        flat(&scores.log_prob),
        flat(&scores.is_argmax),
        flat(&scores.grad_logits),
    );
    scores
}

pub fn log_softmax<R: CubeRuntime>(logits: &CubeTensor<R>) -> CubeTensor<R> {
    let shape @ [num_rows, _] = dims(logits);
    let output = empty(logits, shape);
    log_softmax_kernel::launch(&logits.client, grid(num_rows), linear_cube(), matrix(logits), flat(&output));
    output
}

#[cube]
fn row_max(logits: &Matrix, row: usize) -> f32 {
    let mut largest = f32::new(LOWEST);
    for column in range_stepped(UNIT_POS as usize, logits.num_columns, NUM_UNITS) {
        largest = max(largest, at(logits, row, column));
    }
    cube_max(largest)
}

/// Returns `log Σ exp(logit - max_logit)` over a row.
#[cube]
fn shifted_log_sum_exp(logits: &Matrix, row: usize, max_logit: f32) -> f32 {
    let mut sum = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, logits.num_columns, NUM_UNITS) {
        sum += f32::exp(at(logits, row, column) - max_logit);
    }
    f32::ln(cube_sum(sum))
}

#[cube(launch)]
fn token_log_probs_kernel(
    logits: &Matrix,
    targets: &Array<u32>,
    log_prob: &mut Array<f32>,
    is_argmax: &mut Array<f32>,
    grad_logits: &mut Array<f32>,
) {
    let row = CUBE_POS;
    if row >= logits.num_rows {
        terminate!();
    }
    let vocab_size = logits.num_columns;
    let target = targets[row] as usize;
    let target_logit = at(logits, row, target);
    let max_logit = row_max(logits, row);
    let log_sum = shifted_log_sum_exp(logits, row, max_logit);

    // Greedy decoding would take a larger logit, or an equal one that comes earlier.
    let mut num_preferred = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, vocab_size, NUM_UNITS) {
        let logit = at(logits, row, column);
        if logit > target_logit || (logit == target_logit && column < target) {
            num_preferred += 1.0f32;
        }
        let one_hot = f32::cast_from(column == target);
        grad_logits[row * vocab_size + column] = one_hot - f32::exp(logit - max_logit - log_sum);
    }
    let total_preferred = cube_sum(num_preferred);
    if UNIT_POS == 0 {
        log_prob[row] = target_logit - max_logit - log_sum;
        is_argmax[row] = f32::cast_from(total_preferred == 0.0f32);
    }
}

#[cube(launch)]
fn log_softmax_kernel(logits: &Matrix, output: &mut Array<f32>) {
    let row = CUBE_POS;
    if row >= logits.num_rows {
        terminate!();
    }
    let vocab_size = logits.num_columns;
    let max_logit = row_max(logits, row);
    let log_sum = shifted_log_sum_exp(logits, row, max_logit);
    for column in range_stepped(UNIT_POS as usize, vocab_size, NUM_UNITS) {
        output[row * vocab_size + column] = at(logits, row, column) - max_logit - log_sum;
    }
}
