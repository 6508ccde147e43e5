//! SwiGLU, `silu(gate) ⊙ up`, forward and backward.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{at_flat, dims, elementwise_grid, empty, flat, linear_cube, strided};

pub struct GateAndUp<R: CubeRuntime> {
    pub gate: CubeTensor<R>,
    pub up: CubeTensor<R>,
}

pub fn swiglu<R: CubeRuntime>(GateAndUp { gate, up }: &GateAndUp<R>) -> CubeTensor<R> {
    let output = empty(gate, dims(gate));
    swiglu_kernel::launch(
        &gate.client,
        elementwise_grid(gate),
        linear_cube(),
        strided(gate),
        strided(up),
        flat(&output),
    );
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
        elementwise_grid(gate),
        linear_cube(),
        strided(gate),
        strided(up),
        strided(grad_output),
        flat(&grads.gate),
        flat(&grads.up),
    );
    grads
}

/// The exponent is bounded, because WGSL leaves the result of an overflow undefined.
#[cube]
fn sigmoid(x: f32) -> f32 {
    1.0f32 / (1.0f32 + f32::exp(min(-x, 80.0f32)))
}

#[cube(launch)]
pub fn swiglu_kernel(gate: &Tensor<f32>, up: &Tensor<f32>, output: &mut Array<f32>) {
    let index = ABSOLUTE_POS;
    if index < output.len() {
        let gate_value = at_flat(gate, index);
        output[index] = sigmoid(gate_value) * gate_value * at_flat(up, index);
    }
}

#[cube(launch)]
pub fn swiglu_backward_kernel(
    gate: &Tensor<f32>,
    up: &Tensor<f32>,
    grad_output: &Tensor<f32>,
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
