//! The differentiable operations of recurrent layers.
//!
//! Each takes a `cache` with the states that earlier batches left, and updates it. Without one, the batch must hold its
//! whole context, and only then can it be differentiated.

use std::sync::Arc;

use burn::tensor::Tensor;

use crate::backend::recurrent_ops::gather_taps;
use crate::backend::{
    ConvLayout, DeltaRuleHeads, DeltaRuleInputs, DeltaRuleOutput, MaybeAutodiff, Param, RecurrentLayout,
    TransformerOps, contiguous, index_tensor,
};

/// A cache grows by this many states at a time.
const STATES_PER_GROWTH: usize = 8;

/// Computes a causal depthwise convolution of `x`, `[rows, channels]`. `weight` is that of a `torch.nn.Conv1d`,
/// flattened to `[1, channels * kernel_size]`.
pub fn causal_conv<B: TransformerOps, T: MaybeAutodiff<B>>(
    x: Tensor<T, 2>,
    weight: &Param<B>,
    layout: &Arc<ConvLayout>,
    cache: Option<&mut Option<Tensor<B, 2>>>,
) -> Tensor<T, 2> {
    let [_, channels] = x.dims();
    let accumulator = weight.grad.clone();
    let weight = contiguous(weight.value.clone().reshape([channels, layout.kernel_size]).transpose());
    let layout = Arc::clone(layout);
    T::custom_op([x], |[mut inputs]| {
        if let Some(states) = cache {
            if let Some(earlier_inputs) = states.take() {
                inputs = Tensor::cat(vec![inputs, earlier_inputs], 0);
            }
            *states = Some(inputs.clone().select(0, index_tensor(&layout.next_states, &inputs.device())));
        }
        // The input is saved only if the weight is trained.
        let saved = accumulator.map(|accumulator| (accumulator, inputs.clone()));
        let output = B::causal_conv(inputs, weight.clone(), &layout);
        let backward = move |grad: Tensor<B, 2>| {
            if let Some((accumulator, inputs)) = saved {
                let grad_weight = (gather_taps(inputs, &layout) * grad.clone().unsqueeze_dim(1)).sum_dim(0);
                accumulator.add(grad_weight.swap_dims(1, 2).reshape([1, channels * layout.kernel_size]));
            }
            [B::causal_conv_backward(weight, &layout, grad)]
        };
        (output, backward)
    })
}

/// Runs the gated delta rule, and returns `[rows, num_heads * value_dim]`.
pub fn gated_delta_rule<B: TransformerOps, T: MaybeAutodiff<B>>(
    DeltaRuleInputs { q, k, v, log_decay, beta }: DeltaRuleInputs<Tensor<T, 2>>,
    heads: DeltaRuleHeads,
    layout: &Arc<RecurrentLayout>,
    mut cache: Option<&mut Option<Tensor<B, 2>>>,
) -> Tensor<T, 2> {
    let layout = Arc::clone(layout);
    T::custom_op([q, k, v, log_decay, beta], |[q, k, v, log_decay, beta]| {
        let device = q.device();
        let zeros = |num_states| Tensor::zeros([num_states, heads.state_size()], &device);
        let states = match cache.as_mut().and_then(|states| states.take()) {
            None => zeros(layout.num_states),
            Some(states) if states.dims()[0] >= layout.num_states => states,
            Some(states) => {
                let num_new = layout.num_states.next_multiple_of(STATES_PER_GROWTH) - states.dims()[0];
                Tensor::cat(vec![states, zeros(num_new)], 0)
            }
        };
        let inputs = DeltaRuleInputs { q, k, v, log_decay, beta };
        let DeltaRuleOutput { output, residual, states } = B::gated_delta_rule(inputs.clone(), heads, &layout, states);
        if let Some(cache) = cache {
            *cache = Some(states);
        }
        let backward = move |grad| {
            let grads = B::gated_delta_rule_backward(inputs, heads, &layout, residual, grad);
            [grads.q, grads.k, grads.v, grads.log_decay, grads.beta]
        };
        (output, backward)
    })
}
