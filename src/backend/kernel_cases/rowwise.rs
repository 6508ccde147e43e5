//! The kernels that work on rows or on elements.

use burn::tensor::Tensor;

use super::case::{Inputs, KernelResult};
use crate::backend::{AdamWStep, AdamWTensors, TransformerOps, from_host};

/// One shape is narrower than a GPU's thread block, one is wider, and one has an odd width.
const SHAPES: [[usize; 2]; 3] = [[5, 42], [3, 602], [4, 45]];

/// Returns the cases of the kernels that take activations of any dtype.
pub fn activation_cases<B: TransformerOps>(inputs: &Inputs<B>) -> Vec<KernelResult> {
    vec![rms_norm(inputs), swiglu(inputs), rope(inputs), additions(inputs)]
}

/// Returns the cases of the kernels that work only in f32.
pub fn f32_cases<B: TransformerOps>(inputs: &Inputs<B>) -> Vec<KernelResult> {
    vec![cross_entropy(inputs), softcap(inputs), svf_logits(inputs), adamw(inputs), squared_norm(inputs)]
}

fn rms_norm<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    const EPS: f32 = 0.01;
    let mut outputs = Vec::new();
    for shape @ [_, columns] in SHAPES {
        let x = inputs.activation(shape, 1.0, "x");
        let weight = inputs.f32([1, columns], "weight");
        outputs.push(B::rms_norm(inputs.f32(shape, "residual"), weight.clone(), EPS, inputs.activation_dtype));
        outputs.push(B::rms_norm(x.clone(), weight.clone(), EPS, inputs.activation_dtype));
        outputs.push(B::rms_norm_backward(x, weight, EPS, inputs.f32(shape, "grad")));
    }
    inputs.result("RMSNorm", outputs)
}

fn swiglu<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let mut outputs = Vec::new();
    // The second scale would make a plain exponential overflow.
    for (shape, scale) in SHAPES.into_iter().zip([4.0, 256.0, 1.0]) {
        let gate = inputs.activation(shape, scale, "gate");
        let up = inputs.activation(shape, 1.0, "up");
        let grads = B::swiglu_backward(gate.clone(), up.clone(), inputs.f32(shape, "grad"));
        outputs.extend([B::swiglu(gate, up), grads.grad_gate, grads.grad_up]);
    }
    inputs.result("SwiGLU", outputs)
}

/// Rotates whole heads, and then a part of each head.
fn rope<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let rotate = |num_angles: usize| {
        let x = inputs.activation([9, 42], 1.0, "x");
        B::rope(x, 14, inputs.f32([9, num_angles], "cos"), inputs.f32([9, num_angles], "sin"))
    };
    inputs.result("RoPE", vec![rotate(7), rotate(3)])
}

fn additions<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let mut outputs = Vec::new();
    for shape @ [_, columns] in SHAPES {
        let x = inputs.activation(shape, 1.0, "x");
        outputs.push(B::add_bias(x.clone(), inputs.f32([1, columns], "bias")));
        outputs.push(B::add_residual(x.clone(), inputs.f32(shape, "residual")));
        outputs.push(B::mul_sum_rows(inputs.f32(shape, "grad"), x));
    }
    inputs.result("bias, residual and row sum", outputs)
}

fn cross_entropy<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let mut outputs = Vec::new();
    for [_, vocab_size] in SHAPES {
        let mut logits = inputs.values(3 * vocab_size, "logits");
        // Of two equal largest logits, only the first is the argmax.
        for row in logits.chunks_mut(vocab_size) {
            row[7] = 2.0;
            row[40] = 2.0;
        }
        let logits = from_host::<B>(logits, vocab_size, &inputs.device) * 4.0;
        let scores = B::token_log_probs(logits.clone(), &[7, 40, 41]);
        outputs.extend([scores.log_prob, scores.is_argmax, scores.grad_logits, B::log_softmax_rows(logits)]);
    }
    inputs.result("cross-entropy", outputs)
}

/// The last scale would make a plain hyperbolic tangent overflow.
fn softcap<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let cap = |(shape, scale): ([usize; 2], f32)| B::softcap(inputs.f32(shape, "logits") * scale, 30.0);
    inputs.result("softcap", SHAPES.into_iter().zip([8.0, 64.0, 1e5]).map(cap).collect())
}

/// The second matrix is all zeros, and the logits of the last row are far beyond the range of a sigmoid.
fn svf_logits<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let mut outputs = Vec::new();
    for ([_, rank], scale) in SHAPES.into_iter().zip([1.0, 0.0, 9.0]) {
        let singular_values = inputs.f32([1, rank], "singular values").abs() * scale;
        let logits = inputs.f32([1, rank], "logits");
        let population = Tensor::cat(vec![logits.clone(), logits.zeros_like(), logits.clone() * 1e30], 0);
        outputs.push(B::svf_delta(population, singular_values.clone()));
        outputs.push(B::svf_delta_backward(logits, singular_values, inputs.f32([1, rank], "grad")));
    }
    inputs.result("SVF's logits", outputs)
}

fn adamw<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    // The first update must not write to this tensor, which has another owner.
    let initial = from_host::<B>(inputs.values(7 * 45, "param"), 45, &inputs.device);
    let mut tensors =
        AdamWTensors { param: initial.clone(), exp_avg: initial.zeros_like(), exp_avg_sq: initial.zeros_like() };
    for step in 1..=3 {
        let settings =
            AdamWStep { step, learning_rate: 0.1, beta1: 0.9, beta2: 0.999, weight_decay: 0.2, grad_scale: 0.5 };
        tensors = B::adamw_step(tensors, inputs.f32([7, 45], &format!("grad {step}")), &settings);
    }
    inputs.result("AdamW", vec![initial, tensors.param, tensors.exp_avg, tensors.exp_avg_sq])
}

fn squared_norm<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let tensors: Vec<Tensor<B, 2>> = [[131, 257], [1, 1], [3, 5]].map(|shape| inputs.f32(shape, "grad")).into();
    let outputs = vec![vec![B::squared_norm(tensors) as f32]];
    KernelResult { name: "gradient norm in f32".into(), outputs, tolerance: 2e-6, activation_rounding: 0.0 }
}
