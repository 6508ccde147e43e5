//! The gated delta rule, by the formulas of `cpu::delta_rule`.
//!
//! The columns of a head's state do not depend on each other. Given the residuals and their gradients, neither do its
//! rows. So a unit takes one column or one row through all runs, and waits for no other.

use burn::tensor::Tensor;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{BoolElement, CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{empty, flat, grid_of_units, linear_cube, upload};
use super::transformer_ops::{Gpu, raw, wrap};
use crate::backend::{DeltaRuleHeads, DeltaRuleInputs, DeltaRuleOutput, RecurrentLayout, RecurrentOps, contiguous};

/// The words of each [`Run`] in the table of runs.
const RUN_WORDS: usize = 4;
/// The `source` of a run whose state starts at zero.
const NO_SOURCE: usize = i32::MAX as usize;

impl<R: CubeRuntime, Bool: BoolElement> RecurrentOps for Gpu<R, Bool> {
    fn gated_delta_rule(
        inputs: DeltaRuleInputs<Tensor<Self, 2>>,
        heads: DeltaRuleHeads,
        layout: &RecurrentLayout,
        states: Tensor<Self, 2>,
    ) -> DeltaRuleOutput<Self> {
        let shape = inputs.v.dims();
        let DeltaRuleInputs { q, k, v, log_decay, beta } = inputs.map(dense);
        let states = dense(states);
        let output = empty(&v, shape);
        let residual = empty(&v, shape);
        delta_rule_kernel::launch(
            &v.client,
            grid_of_units(heads.num_heads * heads.value_dim),
            linear_cube(),
            flat(&upload_runs(layout, &v)),
            flat(&q),
            flat(&k),
            flat(&v),
            flat(&log_decay),
            flat(&beta),
            flat(&states),
            flat(&output),
            flat(&residual),
            heads,
        );
        DeltaRuleOutput { output: wrap(output), residual: wrap(residual), states: wrap(states) }
    }

    fn gated_delta_rule_backward(
        inputs: DeltaRuleInputs<Tensor<Self, 2>>,
        heads: DeltaRuleHeads,
        layout: &RecurrentLayout,
        residual: Tensor<Self, 2>,
        grad_output: Tensor<Self, 2>,
    ) -> DeltaRuleInputs<Tensor<Self, 2>> {
        let DeltaRuleHeads { num_heads, key_dim, value_dim } = heads;
        let [num_rows, _] = residual.dims();
        let device = residual.device();
        let DeltaRuleInputs { q, k, log_decay, beta, .. } = inputs.map(dense);
        let residual = dense(residual);
        let grad_output = dense(grad_output);
        let runs = upload_runs(layout, &q);
        let zero_states = |size| dense(Tensor::<Self, 2>::zeros([layout.num_states, size], &device));

        let [grad_v, beta_terms] = [(); 2].map(|()| empty(&q, [num_rows, num_heads * value_dim]));
        delta_rule_grad_columns_kernel::launch(
            &q.client,
            grid_of_units(num_heads * value_dim),
            linear_cube(),
            flat(&runs),
            flat(&q),
            flat(&k),
            flat(&log_decay),
            flat(&beta),
            flat(&residual),
            flat(&grad_output),
            flat(&zero_states(heads.state_size())),
            flat(&grad_v),
            flat(&beta_terms),
            heads,
        );
        let [grad_q, grad_k, decay_terms] = [(); 3].map(|()| empty(&q, [num_rows, num_heads * key_dim]));
        delta_rule_grad_rows_kernel::launch(
            &q.client,
            grid_of_units(num_heads * key_dim),
            linear_cube(),
            flat(&runs),
            flat(&q),
            flat(&k),
            flat(&log_decay),
            flat(&beta),
            flat(&residual),
            flat(&grad_output),
            flat(&grad_v),
            flat(&zero_states(num_heads * key_dim * (2 * value_dim + 1))),
            flat(&grad_q),
            flat(&grad_k),
            flat(&decay_terms),
            heads,
        );

        let sum_in_heads = |terms, size| {
            wrap::<R, Bool>(terms).reshape([num_rows * num_heads, size]).sum_dim(1).reshape([num_rows, num_heads])
        };
        DeltaRuleInputs {
            q: wrap(grad_q),
            k: wrap(grad_k),
            v: wrap(grad_v),
            log_decay: sum_in_heads(decay_terms, key_dim),
            beta: sum_in_heads(beta_terms, value_dim),
        }
    }
}

/// Returns the buffer of a tensor with no gaps between its rows.
fn dense<R: CubeRuntime, Bool: BoolElement>(x: Tensor<Gpu<R, Bool>, 2>) -> CubeTensor<R> {
    raw(contiguous(x))
}

fn upload_runs<R: CubeRuntime>(layout: &RecurrentLayout, like: &CubeTensor<R>) -> CubeTensor<R> {
    let runs = layout.runs.iter();
    let words = runs.flat_map(|run| [run.rows.start, run.rows.end, run.state, run.source.unwrap_or(NO_SOURCE)]);
    upload::<R>(&words.map(|word| word as u32).collect::<Vec<_>>(), RUN_WORDS, &like.device)
}

/// A [`crate::backend::Run`] as a kernel reads it.
#[derive(CubeType)]
struct Run {
    first_row: usize,
    num_rows: usize,
    state: usize,
    source: usize,
}

#[cube]
fn read_run(runs: &Array<u32>, index: usize) -> Run {
    let entry = index * RUN_WORDS;
    Run {
        first_row: runs[entry] as usize,
        num_rows: (runs[entry + 1] - runs[entry]) as usize,
        state: runs[entry + 2] as usize,
        source: runs[entry + 3] as usize,
    }
}

/// A unit's `len` values in each state. They begin at `offset` and lie `stride` apart.
#[derive(CubeType)]
struct StatePart {
    state_size: usize,
    offset: usize,
    stride: usize,
    len: usize,
}

#[cube]
fn state_index(part: &StatePart, state: usize, element: usize) -> usize {
    state * part.state_size + part.offset + element * part.stride
}

/// Returns the column of a head's state that a unit takes, in a kernel with a unit for each.
#[cube]
fn own_column(#[comptime] heads: DeltaRuleHeads) -> StatePart {
    let value_dim = comptime!(heads.value_dim);
    StatePart {
        state_size: comptime!(heads.state_size()).runtime(),
        offset: ABSOLUTE_POS / value_dim * comptime!(heads.key_dim * value_dim) + ABSOLUTE_POS % value_dim,
        stride: value_dim.runtime(),
        len: comptime!(heads.key_dim).runtime(),
    }
}

/// Gives a run's state its first value.
#[cube]
fn start_run(states: &mut Array<f32>, part: &StatePart, run: &Run) {
    if run.source != run.state {
        for element in 0..part.len {
            let mut value = 0.0f32;
            if run.source != NO_SOURCE {
                value = states[state_index(part, run.source, element)];
            }
            states[state_index(part, run.state, element)] = value;
        }
    }
}

/// Moves the gradient of a run's first state to where [`start_run`] took that state from.
#[cube]
fn start_run_backward(grads: &mut Array<f32>, part: &StatePart, run: &Run) {
    if run.source != run.state {
        for element in 0..part.len {
            let grad = grads[state_index(part, run.state, element)];
            if run.source != NO_SOURCE {
                grads[state_index(part, run.source, element)] += grad;
            }
            grads[state_index(part, run.state, element)] = 0.0f32;
        }
    }
}

#[cube(launch)]
fn delta_rule_kernel(
    runs: &Array<u32>,
    q: &Array<f32>,
    k: &Array<f32>,
    v: &Array<f32>,
    log_decay: &Array<f32>,
    beta: &Array<f32>,
    states: &mut Array<f32>,
    output: &mut Array<f32>,
    residual: &mut Array<f32>,
    #[comptime] heads: DeltaRuleHeads,
) {
    let num_heads = comptime!(heads.num_heads);
    let key_dim = comptime!(heads.key_dim);
    let value_dim = comptime!(heads.value_dim);
    if ABSOLUTE_POS >= num_heads * value_dim {
        terminate!();
    }
    let column = own_column(heads);
    for run_index in 0..runs.len() / RUN_WORDS {
        let run = read_run(runs, run_index);
        start_run(states, &column, &run);
        for row in run.first_row..run.first_row + run.num_rows {
            let head = row * num_heads + ABSOLUTE_POS / value_dim;
            let own = row * num_heads * value_dim + ABSOLUTE_POS;
            let decay = f32::exp(log_decay[head]);
            let mut recalled = 0.0f32;
            for i in 0..key_dim {
                recalled += k[head * key_dim + i] * states[state_index(&column, run.state, i)];
            }
            let own_residual = v[own] - decay * recalled;
            let update = beta[head] * own_residual;
            let mut sum = 0.0f32;
            for i in 0..key_dim {
                let index = state_index(&column, run.state, i);
                let state = decay * states[index] + k[head * key_dim + i] * update;
                states[index] = state;
                sum += q[head * key_dim + i] * state;
            }
            residual[own] = own_residual;
            output[own] = sum;
        }
    }
}

/// Takes one column of the state's gradient back through the rows. The gradient of `beta` is the sum of its terms.
#[cube(launch)]
fn delta_rule_grad_columns_kernel(
    runs: &Array<u32>,
    q: &Array<f32>,
    k: &Array<f32>,
    log_decay: &Array<f32>,
    beta: &Array<f32>,
    residual: &Array<f32>,
    grad_output: &Array<f32>,
    state_grads: &mut Array<f32>,
    grad_v: &mut Array<f32>,
    beta_terms: &mut Array<f32>,
    #[comptime] heads: DeltaRuleHeads,
) {
    let num_heads = comptime!(heads.num_heads);
    let key_dim = comptime!(heads.key_dim);
    let value_dim = comptime!(heads.value_dim);
    if ABSOLUTE_POS >= num_heads * value_dim {
        terminate!();
    }
    let column = own_column(heads);
    let num_runs = runs.len() / RUN_WORDS;
    for runs_done in 0..num_runs {
        let run = read_run(runs, num_runs - 1 - runs_done);
        for rows_done in 0..run.num_rows {
            let row = run.first_row + run.num_rows - 1 - rows_done;
            let head = row * num_heads + ABSOLUTE_POS / value_dim;
            let own = row * num_heads * value_dim + ABSOLUTE_POS;
            let mut grad_update = 0.0f32;
            for i in 0..key_dim {
                let index = state_index(&column, run.state, i);
                let grad = state_grads[index] + q[head * key_dim + i] * grad_output[own];
                state_grads[index] = grad;
                grad_update += k[head * key_dim + i] * grad;
            }
            let grad_residual = beta[head] * grad_update;
            let decay = f32::exp(log_decay[head]);
            for i in 0..key_dim {
                let index = state_index(&column, run.state, i);
                state_grads[index] = decay * (state_grads[index] - k[head * key_dim + i] * grad_residual);
            }
            grad_v[own] = grad_residual;
            beta_terms[own] = grad_update * residual[own];
        }
        start_run_backward(state_grads, &column, &run);
    }
}

/// Takes one row of the state forward, and then that row of its gradient back. The gradient of `log_decay` is the sum of
/// its terms.
///
/// For each state, `scratch` holds that row, its gradient, and the running sum of the unit's terms.
#[cube(launch)]
fn delta_rule_grad_rows_kernel(
    runs: &Array<u32>,
    q: &Array<f32>,
    k: &Array<f32>,
    log_decay: &Array<f32>,
    beta: &Array<f32>,
    residual: &Array<f32>,
    grad_output: &Array<f32>,
    grad_v: &Array<f32>,
    scratch: &mut Array<f32>,
    grad_q: &mut Array<f32>,
    grad_k: &mut Array<f32>,
    decay_terms: &mut Array<f32>,
    #[comptime] heads: DeltaRuleHeads,
) {
    let num_heads = comptime!(heads.num_heads);
    let key_dim = comptime!(heads.key_dim);
    let value_dim = comptime!(heads.value_dim);
    let num_units = comptime!(num_heads * key_dim).runtime();
    if ABSOLUTE_POS >= num_units {
        terminate!();
    }
    let state_size = num_units * comptime!(2 * value_dim + 1);
    let state_row = StatePart { state_size, offset: ABSOLUTE_POS, stride: num_units, len: value_dim.runtime() };
    let grad_row = StatePart {
        state_size,
        offset: num_units * value_dim + ABSOLUTE_POS,
        stride: num_units,
        len: comptime!(value_dim + 1).runtime(),
    };
    let num_runs = runs.len() / RUN_WORDS;

    for run_index in 0..num_runs {
        let run = read_run(runs, run_index);
        start_run(scratch, &state_row, &run);
        for row in run.first_row..run.first_row + run.num_rows {
            let head = row * num_heads + ABSOLUTE_POS / key_dim;
            let own = row * num_units + ABSOLUTE_POS;
            let decay = f32::exp(log_decay[head]);
            let mut own_grad_q = 0.0f32;
            let mut own_grad_k = 0.0f32;
            for j in 0..value_dim {
                let index = state_index(&state_row, run.state, j);
                let decayed = decay * scratch[index];
                let state = decayed + beta[head] * k[own] * residual[head * value_dim + j];
                scratch[index] = state;
                own_grad_k -= decayed * grad_v[head * value_dim + j];
                own_grad_q += state * grad_output[head * value_dim + j];
            }
            grad_q[own] = own_grad_q;
            grad_k[own] = own_grad_k;
        }
    }

    for runs_done in 0..num_runs {
        let run = read_run(runs, num_runs - 1 - runs_done);
        for rows_done in 0..run.num_rows {
            let row = run.first_row + run.num_rows - 1 - rows_done;
            let head = row * num_heads + ABSOLUTE_POS / key_dim;
            let own = row * num_units + ABSOLUTE_POS;
            let decay = f32::exp(log_decay[head]);
            let mut through_update = 0.0f32;
            for j in 0..value_dim {
                let index = state_index(&grad_row, run.state, j);
                let grad = scratch[index] + q[own] * grad_output[head * value_dim + j];
                through_update += grad * beta[head] * residual[head * value_dim + j];
                scratch[index] = decay * (grad - k[own] * grad_v[head * value_dim + j]);
            }
            let sum_index = state_index(&grad_row, run.state, value_dim);
            let sum = scratch[sum_index] + q[own] * grad_q[own] + k[own] * (grad_k[own] - through_update);
            scratch[sum_index] = sum;
            decay_terms[own] = sum;
            grad_k[own] += through_update;
        }
        start_run_backward(scratch, &grad_row, &run);
    }
}
