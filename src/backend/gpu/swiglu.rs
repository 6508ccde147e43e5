//! SwiGLU, `silu(gate) ⊙ up`, forward and backward.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{dims, empty, empty_activations, flat, grid_of_units, linear_cube, pairwise_grid};
use super::matrix::{Matrix, Pair, at_flat, matrix, own_pair, pair_at, set_pair};

pub struct GateAndUp<R: CubeRuntime> {
    pub gate: CubeTensor<R>,
    pub up: CubeTensor<R>,
}

pub fn swiglu<R: CubeRuntime>(GateAndUp { gate, up }: &GateAndUp<R>) -> CubeTensor<R> {
    let output = empty_activations(gate, dims(gate), gate.dtype);
    swiglu_kernel::launch(&gate.client, pairwise_grid(gate), linear_cube(), matrix(gate), matrix(up), matrix(&output));
    output
}

/// Returns the gradients of both inputs.
pub fn swiglu_backward<R: CubeRuntime>(
    GateAndUp { gate, up }: &GateAndUp<R>,
    grad_output: &CubeTensor<R>,
) -> GateAndUp<R> {
    let grads = GateAndUp { gate: empty(gate, dims(gate)), up: empty(up, dims(up)) };
    swiglu_backward_kernel::launch(
        &gate.client,
        grid_of_units(gate.meta.num_elements()),
        linear_cube(),
        matrix(gate),
        matrix(up),
        matrix(grad_output),
        flat(&grads.gate),
        flat(&grads.up),
    );
    grads
}

/// The exponent is bounded, because WGSL leaves the result of an overflow undefined.
#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0f32 / (1.0f32 + f32::exp(min(-x, 80.0f32)))
}

#[cube(launch)]
fn swiglu_kernel(gate: &Matrix, up: &Matrix, output: &mut Matrix) {
    let own = own_pair(gate.num_columns);
    if own.row < gate.num_rows {
        let gates = pair_at(gate, own.row, own.column);
        let ups = pair_at(up, own.row, own.column);
        let first = sigmoid(gates.first) * gates.first * ups.first;
        let second = sigmoid(gates.second) * gates.second * ups.second;
        set_pair(output, own.row, own.column, Pair { first, second });
    }
}

#[cube(launch)]
fn swiglu_backward_kernel(
    gate: &Matrix,
    up: &Matrix,
    grad_output: &Matrix,
    grad_gate: &mut Array<f32>,
    grad_up: &mut Array<f32>,
) {
    let index = ABSOLUTE_POS;
    if index < grad_gate.len() {
        let gate_value = at_flat(gate, index);
        let grad = at_flat(grad_output, index);
        let sigmoid_gate = sigmoid(gate_value);
        let silu = gate_value * sigmoid_gate;
        let silu_derivative = sigmoid_gate + silu * (1.0f32 - sigmoid_gate);
        grad_gate[index] = grad * at_flat(up, index) * silu_derivative;
        grad_up[index] = grad * silu;
    }
}
