//! The kernels that work on rows or on elements.

use super::*;
use crate::backend::{AdamWStep, AdamWTensors, ParameterOps};

/// One shape is narrower than a cube, and the other is wider.
const SHAPES: [[usize; 2]; 2] = [[5, 42], [3, 602]];

#[test]
fn rms_norm_agrees_in_both_directions() {
    fn run<B: TransformerOps>([rows, columns]: [usize; 2]) -> Vec<Tensor<B, 2>> {
        let x = strided_noise::<B>(rows, columns, "x");
        let weight = strided_noise::<B>(1, columns, "weight");
        let grad_output = strided_noise(rows, columns, "grad");
        vec![B::rms_norm(x.clone(), weight.clone(), 0.01), B::rms_norm_backward(x, weight, 0.01, grad_output)]
    }
    // The last shape needs more cubes than fit along one axis of a grid.
    for shape in SHAPES.into_iter().chain([[32_771, 3]]) {
        assert_agree(run(shape), run(shape), "RMSNorm");
    }
}

#[test]
fn swiglu_agrees_in_both_directions() {
    fn run<B: TransformerOps>([rows, columns]: [usize; 2], scale: f32) -> Vec<Tensor<B, 2>> {
        let gate = strided_noise::<B>(rows, columns, "gate") * scale;
        let up = strided_noise::<B>(rows, columns, "up");
        let grads = B::swiglu_backward(gate.clone(), up.clone(), strided_noise(rows, columns, "grad"));
        vec![B::swiglu(gate, up), grads.grad_gate, grads.grad_up]
    }
    for (shape, scale) in SHAPES.into_iter().zip([3.0, 200.0]) {
        assert_agree(run(shape, scale), run(shape, scale), "SwiGLU");
    }
}

#[test]
fn rope_agrees_on_whole_and_partial_heads() {
    fn run<B: TransformerOps>(num_pairs: usize) -> Vec<Tensor<B, 2>> {
        let x = strided_noise(9, 42, "x");
        vec![B::rope(x, 14, strided_noise(9, num_pairs, "cos"), strided_noise(9, num_pairs, "sin"))]
    }
    for num_pairs in [7, 3] {
        assert_agree(run(num_pairs), run(num_pairs), "RoPE");
    }
}

#[test]
fn cross_entropy_agrees_and_prefers_the_first_of_equal_logits() {
    fn run<B: TransformerOps>(vocab_size: usize) -> Vec<Tensor<B, 2>> {
        let mut logits = noise(3 * vocab_size, "logits");
        for row in logits.chunks_mut(vocab_size) {
            row[7] = 2.0;
            row[40] = 2.0;
        }
        let logits = from_host::<B>(logits, vocab_size, &Default::default()) * 4.0;
        let scores = B::token_log_probs(logits.clone(), &[7, 40, 41]);
        assert_eq!(to_host(scores.is_argmax), [1.0, 0.0, 0.0]);
        vec![scores.log_prob, scores.grad_logits, B::log_softmax_rows(logits)]
    }
    for [_, vocab_size] in SHAPES {
        assert_agree(run(vocab_size), run(vocab_size), "cross-entropy");
    }
}

#[test]
fn adamw_agrees_and_leaves_shared_tensors_alone() {
    fn run<B: ParameterOps>() -> Vec<Tensor<B, 2>> {
        let initial = from_host::<B>(noise(7 * 45, "param"), 45, &Default::default());
        let mut tensors =
            AdamWTensors { param: initial.clone(), exp_avg: initial.zeros_like(), exp_avg_sq: initial.zeros_like() };
        for step in 1..=3 {
            let settings =
                AdamWStep { step, learning_rate: 0.1, beta1: 0.9, beta2: 0.999, weight_decay: 0.2, grad_scale: 0.5 };
            tensors = B::adamw_step(tensors, strided_noise(7, 45, &format!("grad {step}")), &settings);
        }
        vec![initial, tensors.param, tensors.exp_avg, tensors.exp_avg_sq]
    }
    assert_agree(run(), run(), "AdamW");
}

#[test]
fn the_squared_norm_covers_every_element_of_every_tensor() {
    fn run<B: ParameterOps>() -> f32 {
        B::squared_norm(vec![
            strided_noise(131, 257, "large"),
            strided_noise(1, 1, "one"),
            strided_noise(3, 5, "small"),
        ]) as f32
    }
    assert_close(&[run::<Gpu>()], &[run::<NdArray>()], 2e-6, "the squared norm");
}
