//! The kernels of the layers that keep a state: the causal convolution and the gated delta rule.

use burn::tensor::backend::Backend;
use burn::tensor::{IndexingUpdateOp, Tensor};

use super::cpu::delta_rule::{delta_rule_backward_on_host, delta_rule_on_host};
use super::delta_rule::{DeltaRuleHeads, DeltaRuleInputs, DeltaRuleOutput};
use super::recurrent_layout::{ConvLayout, PADDING, RecurrentLayout};
use super::{from_host, index_tensor};

/// The kernels of recurrent layers, forward and backward. All their tensors are f32.
pub trait RecurrentOps: Backend {
    /// Computes a depthwise convolution of `inputs`, `[num_inputs, channels]`, as `[rows, channels]`. `weight` is
    /// `[kernel_size, channels]`.
    fn causal_conv(inputs: Tensor<Self, 2>, weight: Tensor<Self, 2>, layout: &ConvLayout) -> Tensor<Self, 2> {
        (gather_taps(inputs, layout) * weight.unsqueeze_dim(0)).sum_dim(1).squeeze_dim(1)
    }

    /// Computes the gradient of [`Self::causal_conv`] with respect to its inputs, which are the batch's rows alone.
    fn causal_conv_backward(weight: Tensor<Self, 2>, layout: &ConvLayout, grad: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [rows, channels] = grad.dims();
        let device = grad.device();
        let grad_taps = grad.unsqueeze_dim::<3>(1) * weight.unsqueeze_dim(0); // [rows, kernel_size, channels]
        let grad_taps = grad_taps.reshape([layout.taps.len(), channels]);
        // The padding's gradient goes to one more row, which is dropped.
        let taps: Vec<u32> = layout.taps.iter().map(|&tap| tap.min(rows as u32)).collect();
        let sums = Tensor::zeros([rows + 1, channels], &device);
        sums.select_assign(0, index_tensor(&taps, &device), grad_taps, IndexingUpdateOp::Add).narrow(0, 0, rows)
    }

    /// Runs the gated delta rule on `states`, which has a row for each of the layout's states, or more. For each head
    /// and each row in turn:
    ///
    /// ```text
    /// S ← exp(log_decay) S
    /// S ← S + beta k (v - Sᵀk)ᵀ
    /// output = Sᵀq
    /// ```
    fn gated_delta_rule(
        inputs: DeltaRuleInputs<Tensor<Self, 2>>,
        heads: DeltaRuleHeads,
        layout: &RecurrentLayout,
        states: Tensor<Self, 2>,
    ) -> DeltaRuleOutput<Self> {
        delta_rule_on_host(inputs, heads, layout, states)
    }

    /// Computes the gradients of [`Self::gated_delta_rule`] in a batch that holds its whole context. No state is saved:
    /// the `residual` is enough to compute them again.
    fn gated_delta_rule_backward(
        inputs: DeltaRuleInputs<Tensor<Self, 2>>,
        heads: DeltaRuleHeads,
        layout: &RecurrentLayout,
        residual: Tensor<Self, 2>,
        grad_output: Tensor<Self, 2>,
    ) -> DeltaRuleInputs<Tensor<Self, 2>> {
        delta_rule_backward_on_host(inputs, heads, layout, residual, grad_output)
    }
}

/// Returns the inputs of each row of a convolution, `[rows, kernel_size, channels]`.
pub(super) fn gather_taps<B: Backend>(inputs: Tensor<B, 2>, layout: &ConvLayout) -> Tensor<B, 3> {
    let [num_inputs, channels] = inputs.dims();
    let device = inputs.device();
    let padded = Tensor::cat(vec![inputs, from_host(vec![0.0; channels], channels, &device)], 0);
    let taps: Vec<u32> = layout.taps.iter().map(|&tap| if tap == PADDING { num_inputs as u32 } else { tap }).collect();
    let rows = taps.len() / layout.kernel_size;
    padded.select(0, index_tensor(&taps, &device)).reshape([rows, layout.kernel_size, channels])
}
