//! The gated delta rule, a row at a time and with a task for each head. A head's state stays in the processor's cache
//! throughout a run, and no result depends on where a sequence was cut into runs.
//!
//! With `S'` for the decayed state and `r = v - S'ᵀk`, a row computes `S = S' + beta k rᵀ`. The backward pass holds one
//! state at a time too. It goes back through the rows with the state's gradient `D`, which needs `r` but not `S`. It
//! then goes forward with `S` for the terms that need it. The gradient of `log_decay` is `⟨D', S'⟩`, which differs from
//! that of the next row only by dot products that are known by then.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use rayon::prelude::*;

use super::buffer::par_zeros;
use super::isa::{Isa, with_simd};
use super::math::{dot, exp};
use super::simd::Simd;
use crate::backend::{DeltaRuleHeads, DeltaRuleInputs, DeltaRuleOutput, RecurrentLayout, Run, from_host, to_host};

/// A gradient that has decayed below this is set to zero, before it becomes subnormal and slow.
const NEGLIGIBLE: f32 = 1e-30;

/// One head's part of each row of a tensor.
type HeadRows<'a> = Vec<&'a mut [f32]>;

/// What one head reads.
struct Head<'a> {
    inputs: &'a DeltaRuleInputs<Vec<f32>>,
    heads: DeltaRuleHeads,
    layout: &'a RecurrentLayout,
    index: usize,
}

/// One head's inputs in one row.
struct Token<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: f32,
    beta: f32,
}

/// Computes [`RecurrentOps::gated_delta_rule`](crate::backend::RecurrentOps::gated_delta_rule).
pub fn delta_rule_on_host<B: Backend>(
    inputs: DeltaRuleInputs<Tensor<B, 2>>,
    heads: DeltaRuleHeads,
    layout: &RecurrentLayout,
    states: Tensor<B, 2>,
) -> DeltaRuleOutput<B> {
    let DeltaRuleHeads { num_heads, key_dim, value_dim } = heads;
    let device = states.device();
    let inputs = inputs.map(to_host);
    let mut states = to_host(states);
    let mut output = par_zeros(inputs.v.len());
    let mut residual = par_zeros(inputs.v.len());

    let tasks = (
        split_by_head(&mut states, num_heads, key_dim * value_dim),
        split_by_head(&mut output, num_heads, value_dim),
        split_by_head(&mut residual, num_heads, value_dim),
    );
    tasks.into_par_iter().enumerate().for_each(|(index, (mut states, mut output, mut residual))| {
        let head = Head { inputs: &inputs, heads, layout, index };
        with_simd!(Isa::current(), |simd| simd.enable(
            #[inline(always)]
            || head.forward(&mut states, &mut output, &mut residual)
        ));
    });
    DeltaRuleOutput {
        output: from_host(output, num_heads * value_dim, &device),
        residual: from_host(residual, num_heads * value_dim, &device),
        states: from_host(states, heads.state_size(), &device),
    }
}

/// Computes [`RecurrentOps::gated_delta_rule_backward`](crate::backend::RecurrentOps::gated_delta_rule_backward).
pub fn delta_rule_backward_on_host<B: Backend>(
    inputs: DeltaRuleInputs<Tensor<B, 2>>,
    heads: DeltaRuleHeads,
    layout: &RecurrentLayout,
    residual: Tensor<B, 2>,
    grad_output: Tensor<B, 2>,
) -> DeltaRuleInputs<Tensor<B, 2>> {
    let DeltaRuleHeads { num_heads, key_dim, value_dim } = heads;
    let [num_rows, _] = residual.dims();
    let device = residual.device();
    let inputs = inputs.map(to_host);
    let residual = to_host(residual);
    let grad_output = to_host(grad_output);

    let head_sizes = DeltaRuleInputs { q: key_dim, k: key_dim, v: value_dim, log_decay: 1, beta: 1 };
    let mut grads = head_sizes.map(|size| par_zeros(num_rows * num_heads * size));
    let tasks = (
        split_by_head(&mut grads.q, num_heads, key_dim),
        split_by_head(&mut grads.k, num_heads, key_dim),
        split_by_head(&mut grads.v, num_heads, value_dim),
        split_by_head(&mut grads.log_decay, num_heads, 1),
        split_by_head(&mut grads.beta, num_heads, 1),
    );
    tasks.into_par_iter().enumerate().for_each(|(index, (q, k, v, log_decay, beta))| {
        let head = Head { inputs: &inputs, heads, layout, index };
        let mut grads = DeltaRuleInputs { q, k, v, log_decay, beta };
        with_simd!(Isa::current(), |simd| simd.enable(
            #[inline(always)]
            || {
                head.backward_through_state_grads(&residual, &grad_output, &mut grads);
                head.backward_through_states(&residual, &grad_output, &mut grads);
                head.sum_decay_grads(&mut grads.log_decay);
            }
        ));
    });
    grads.map(|values| {
        let width = values.len() / num_rows;
        from_host(values, width, &device)
    })
}

/// Divides `[rows, num_heads, size]` among the heads.
fn split_by_head(values: &mut [f32], num_heads: usize, size: usize) -> Vec<HeadRows<'_>> {
    let mut by_head: Vec<HeadRows> = (0..num_heads).map(|_| Vec::new()).collect();
    for (index, part) in values.chunks_mut(size).enumerate() {
        by_head[index % num_heads].push(part);
    }
    by_head
}

impl Head<'_> {
    /// Returns this head's part of one row of `[rows, num_heads, size]`.
    #[inline(always)]
    fn part<'v>(&self, values: &'v [f32], row: usize, size: usize) -> &'v [f32] {
        &values[(row * self.heads.num_heads + self.index) * size..][..size]
    }

    #[inline(always)]
    fn token(&self, row: usize) -> Token<'_> {
        Token {
            q: self.part(&self.inputs.q, row, self.heads.key_dim),
            k: self.part(&self.inputs.k, row, self.heads.key_dim),
            v: self.part(&self.inputs.v, row, self.heads.value_dim),
            decay: exp(self.part(&self.inputs.log_decay, row, 1)[0]),
            beta: self.part(&self.inputs.beta, row, 1)[0],
        }
    }

    fn zero_states(&self, size: usize) -> Vec<Vec<f32>> {
        vec![vec![0.0; size]; self.layout.num_states]
    }

    #[inline(always)]
    fn forward(&self, states: &mut HeadRows, output: &mut HeadRows, residual: &mut HeadRows) {
        let value_dim = self.heads.value_dim;
        for run in &self.layout.runs {
            start_run(states, run);
            let state = &mut *states[run.state]; // [key_dim, value_dim]
            for row in run.rows.clone() {
                let Token { q, k, v, decay, beta } = self.token(row);
                let residual = &mut *residual[row];
                for (state_row, &k) in state.chunks_exact(value_dim).zip(k) {
                    add_scaled(residual, k, state_row);
                }
                for (residual, v) in residual.iter_mut().zip(v) {
                    *residual = v - decay * *residual;
                }
                for ((state_row, &k), &q) in state.chunks_exact_mut(value_dim).zip(k).zip(q) {
                    decay_and_add(state_row, decay, beta * k, residual);
                    add_scaled(output[row], q, state_row);
                }
            }
        }
    }

    /// Goes back through the rows. Writes the gradients of `v` and `beta`, and the terms of `k` and `log_decay` that come
    /// through what a row adds to the state.
    #[inline(always)]
    fn backward_through_state_grads(
        &self,
        residual: &[f32],
        grad_output: &[f32],
        grads: &mut DeltaRuleInputs<HeadRows>,
    ) {
        let DeltaRuleHeads { key_dim, value_dim, .. } = self.heads;
        let mut state_grads = self.zero_states(key_dim * value_dim);
        for run in self.layout.runs.iter().rev() {
            let state_grad = &mut state_grads[run.state];
            for row in run.rows.clone().rev() {
                let Token { q, k, decay, beta, .. } = self.token(row);
                let residual = self.part(residual, row, value_dim);
                let grad_output = self.part(grad_output, row, value_dim);
                let grad_v = &mut *grads.v[row];
                for (i, grad_row) in state_grad.chunks_exact_mut(value_dim).enumerate() {
                    add_scaled(grad_row, q[i], grad_output);
                    add_scaled(grad_v, k[i], grad_row);
                    grads.k[row][i] = beta * dot(grad_row, residual);
                }
                grads.beta[row][0] = dot(grad_v, residual);
                grads.log_decay[row][0] = -dot(k, grads.k[row]);
                for grad in grad_v.iter_mut() {
                    *grad *= beta;
                }
                for (grad_row, &k) in state_grad.chunks_exact_mut(value_dim).zip(k) {
                    for (grad, grad_v) in grad_row.iter_mut().zip(&*grad_v) {
                        let earlier = decay * (*grad - k * grad_v);
                        *grad = if earlier.abs() < NEGLIGIBLE { 0.0 } else { earlier };
                    }
                }
            }
            start_run_backward(&mut state_grads, run);
        }
    }

    /// Computes the states again. Writes the gradient of `q`, and adds the terms of `k` and `log_decay` that come through
    /// what a row reads from the state.
    #[inline(always)]
    fn backward_through_states(&self, residual: &[f32], grad_output: &[f32], grads: &mut DeltaRuleInputs<HeadRows>) {
        let DeltaRuleHeads { key_dim, value_dim, .. } = self.heads;
        let mut states = self.zero_states(key_dim * value_dim);
        for run in &self.layout.runs {
            start_run(&mut states, run);
            for row in run.rows.clone() {
                let Token { q, k, decay, beta, .. } = self.token(row);
                let residual = self.part(residual, row, value_dim);
                let grad_output = self.part(grad_output, row, value_dim);
                for (i, state_row) in states[run.state].chunks_exact_mut(value_dim).enumerate() {
                    let grad_k = -decay * dot(state_row, grads.v[row]);
                    decay_and_add(state_row, decay, beta * k[i], residual);
                    let grad_q = dot(state_row, grad_output);
                    grads.q[row][i] = grad_q;
                    grads.k[row][i] += grad_k;
                    grads.log_decay[row][0] += q[i] * grad_q + k[i] * grad_k;
                }
            }
        }
    }

    /// Adds to each row's terms those of all rows that follow it.
    fn sum_decay_grads(&self, grads: &mut HeadRows) {
        let mut sums = self.zero_states(1);
        for run in self.layout.runs.iter().rev() {
            for row in run.rows.clone().rev() {
                sums[run.state][0] += grads[row][0];
                grads[row][0] = sums[run.state][0];
            }
            start_run_backward(&mut sums, run);
        }
    }
}

/// Gives a run's state its first value.
fn start_run(states: &mut [impl AsMut<[f32]>], run: &Run) {
    let Some(source) = run.source else { return states[run.state].as_mut().fill(0.0) };
    // The two are the same if the run continues a state in place.
    if let Ok([state, source]) = states.get_disjoint_mut([run.state, source]) {
        state.as_mut().copy_from_slice(source.as_mut());
    }
}

/// Moves the gradient of a run's first state to where [`start_run`] took that state from.
fn start_run_backward(grads: &mut [Vec<f32>], run: &Run) {
    let Some(source) = run.source else { return grads[run.state].fill(0.0) };
    if let Ok([grad, source_grad]) = grads.get_disjoint_mut([run.state, source]) {
        add_scaled(source_grad, 1.0, grad);
        grad.fill(0.0);
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, x: &[f32]) {
    for (sum, x) in sums.iter_mut().zip(x) {
        *sum += factor * x;
    }
}

#[inline(always)]
fn decay_and_add(state_row: &mut [f32], decay: f32, factor: f32, x: &[f32]) {
    for (state, x) in state_row.iter_mut().zip(x) {
        *state = decay * *state + factor * x;
    }
}
