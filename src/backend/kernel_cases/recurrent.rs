//! The convolution and the gated delta rule, over sequences that share prefixes.

use burn::tensor::Tensor;

use super::case::{Inputs, KernelResult};
use crate::backend::{ConvLayout, DeltaRuleHeads, DeltaRuleInputs, RecurrentLayout, Run, TransformerOps};

const NUM_ROWS: usize = 30;

pub fn cases<B: TransformerOps>(inputs: &Inputs<B>) -> Vec<KernelResult> {
    vec![causal_conv(inputs), gated_delta_rule(inputs)]
}

/// Three sequences go on from a prefix of two tokens, and a fourth reuses one of their states.
fn layout() -> RecurrentLayout {
    let runs = vec![
        Run { rows: 0..2, state: 0, source: None },
        Run { rows: 2..15, state: 1, source: Some(0) },
        Run { rows: 15..16, state: 1, source: Some(0) },
        Run { rows: 16..23, state: 0, source: Some(0) },
        Run { rows: 23..NUM_ROWS, state: 1, source: None },
    ];
    RecurrentLayout { runs, num_states: 2 }
}

fn causal_conv<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    const KERNEL_SIZE: usize = 4;
    const CHANNELS: usize = 37;
    let positions: Vec<usize> = [0..15, 2..3, 2..9, 0..7].into_iter().flatten().collect();
    let layout = ConvLayout::new(&layout(), &positions, KERNEL_SIZE, 0);
    let weight = inputs.f32([KERNEL_SIZE, CHANNELS], "weight");
    let output = B::causal_conv(inputs.f32([NUM_ROWS, CHANNELS], "x"), weight.clone(), &layout);
    let grad = B::causal_conv_backward(weight, &layout, inputs.f32([NUM_ROWS, CHANNELS], "grad"));
    inputs.result("causal convolution", vec![output, grad])
}

fn gated_delta_rule<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let heads = DeltaRuleHeads { num_heads: 3, key_dim: 7, value_dim: 19 };
    let input = |size: usize, name| inputs.f32([NUM_ROWS, heads.num_heads * size], name);
    let rule_inputs = DeltaRuleInputs {
        q: input(heads.key_dim, "q"),
        k: input(heads.key_dim, "k") * 0.5,
        v: input(heads.value_dim, "v"),
        log_decay: input(1, "decay").abs().neg(),
        beta: input(1, "beta").abs(),
    };
    let layout = layout();
    let states = Tensor::ones([layout.num_states, heads.state_size()], &inputs.device);
    let result = B::gated_delta_rule(rule_inputs.clone(), heads, &layout, states);
    let grad_output = input(heads.value_dim, "grad");
    let grads = B::gated_delta_rule_backward(rule_inputs, heads, &layout, result.residual, grad_output);
    let outputs = vec![result.output, result.states, grads.q, grads.k, grads.v, grads.log_decay, grads.beta];
    inputs.result("gated delta rule", outputs)
}
