//! Every backward rule against finite differences, on the CPU kernels and on their default bodies.

use std::sync::Arc;

use burn::backend::Autodiff;
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::helpers::{noise, shared_prefix_layout};
use crate::backend::lm_head::{ChunkedLmHead, KlDirection, LmHead, Reference};
use crate::backend::{
    Activation, ExpertBatch, ExpertChoice, ExpertDispatch, GradAccumulator, HeadConfig, HostMatrix, MaybeAutodiff,
    Param, Qkv, TransformerOps, WeightDtype, from_host, ops, to_host,
};

/// A matrix whose gradient is recorded.
type Tracked<B> = Tensor<Autodiff<B>, 2>;

fn random_tensor<B: Backend>([rows, columns]: [usize; 2], name: &str) -> Tensor<B, 2> {
    from_host(noise(rows * columns, name), columns, &Default::default())
}

fn pack<B: TransformerOps>(values: Vec<f32>, in_features: usize) -> B::Weight {
    B::pack_weight(HostMatrix::from_f32(values, in_features), WeightDtype::F32, &Default::default())
}

fn random_weight<B: TransformerOps>(out_features: usize, in_features: usize) -> B::Weight {
    pack::<B>(noise(out_features * in_features, "weight"), in_features)
}

/// Packs a parameter's value, and keeps its gradient accumulator.
fn pack_param<B: TransformerOps>(param: Param<B>) -> Param<B, B::Weight> {
    let [_, in_features] = param.value.dims();
    Param::new(pack::<B>(to_host(param.value), in_features), param.grad)
}

fn dot<B: Backend>(a: Tensor<B, 2>, b: Tensor<B, 2>) -> f64 {
    to_host(a).into_iter().zip(to_host(b)).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
}

/// Compares the gradient of each of `op`'s inputs, along a random direction, with a central difference.
///
/// The inputs are random tensors of these `shapes`, and the loss is the dot product of the output with a random tensor.
fn gradcheck<B: TransformerOps, const N: usize>(
    what: &str,
    shapes: [[usize; 2]; N],
    op: impl Fn([Tracked<B>; N]) -> Tracked<B>,
) {
    const STEP: f32 = 4e-3;
    let inputs: [Tensor<B, 2>; N] =
        std::array::from_fn(|index| random_tensor(shapes[index], &format!("input {index}")));
    let leaves = inputs.clone().map(|x| Tensor::from_inner(x).require_grad());
    let output = op(leaves.clone());
    let grad_output = random_tensor::<B>(output.dims(), "probe");
    let gradients = (output * Tensor::from_inner(grad_output.clone())).sum().backward();
    for index in 0..N {
        let direction = random_tensor::<B>(shapes[index], "direction");
        let loss_at = |step: f32| {
            let mut perturbed = inputs.clone();
            perturbed[index] = inputs[index].clone() + direction.clone() * step;
            dot(op(perturbed.map(Tensor::from_inner)).inner(), grad_output.clone())
        };
        let numeric = (loss_at(STEP) - loss_at(-STEP)) / f64::from(2.0 * STEP);
        let analytic = dot(leaves[index].grad(&gradients).unwrap(), direction);
        assert!(numeric.abs() > 1e-2, "{what}, input {index}: the derivative is too small to test anything");
        assert!(
            (analytic - numeric).abs() < 2e-3 * numeric.abs().max(1.0),
            "{what}, input {index}: {analytic} against {numeric}"
        );
    }
}

/// Runs [`gradcheck`] on an operation with one input and one trained [`Param`].
///
/// The gradient that `op` accumulates in the parameter is passed on to a second input, which holds its value.
fn gradcheck_with_param<B: TransformerOps>(
    what: &str,
    input_shape: [usize; 2],
    param_shape: [usize; 2],
    op: impl Fn(Tracked<B>, Param<B>) -> Tracked<B>,
) {
    gradcheck::<B, 2>(what, [input_shape, param_shape], |[x, value]| {
        let accumulator = GradAccumulator::new(value.dims());
        let device = value.device();
        let param = Param::new(value.clone().inner(), Some(accumulator.clone()));
        // In the backward pass this node comes after those of `op`, so the accumulator has been filled.
        let x = <Autodiff<B> as MaybeAutodiff<B>>::custom_op([x, value], |[x, _]| {
            (x, move |grad_x| [grad_x, accumulator.take(&device)])
        });
        op(x, param)
    });
}

fn check_linear<B: TransformerOps>() {
    gradcheck_with_param::<B>("linear", [5, 37], [19, 37], |x, weight| ops::linear::<B, _>(x, &pack_param(weight)));
    gradcheck_with_param::<B>("add_bias", [5, 21], [1, 21], |x, bias| ops::add_bias::<B, _>(x, &bias));

    let outputs = [3, 0, 18, 3, 7];
    gradcheck_with_param::<B>("linear_at by its weight", [5, 37], [19, 37], |x, weight| {
        ops::linear_at::<B, _>(x, &pack_param(weight), &Param::frozen(random_tensor([1, 19], "bias")), &outputs)
    });
    gradcheck_with_param::<B>("linear_at by its bias", [5, 37], [1, 19], |x, bias| {
        ops::linear_at::<B, _>(x, &Param::frozen(random_weight::<B>(19, 37)), &bias, &outputs)
    });
}

fn check_svf<B: TransformerOps>() {
    gradcheck_with_param::<B>("SVF", [5, 21], [1, 21], |x, delta| {
        let basis = random_weight::<B>(21, 21);
        <Autodiff<B> as MaybeAutodiff<B>>::custom_op([x], |[x]| ops::svf_with_backward(x, &basis, delta))
    });
}

fn check_lora<B: TransformerOps>() {
    let frozen_factor = |shape| Param::frozen(random_tensor(shape, "factor"));
    for has_dropout in [false, true] {
        let lora = |x, a_transposed, b_transposed| {
            let scaling = random_tensor([1, 3], "gates");
            let mut weights = ops::LoraWeights { a_transposed, b_transposed, scaling, dropout_mask: None };
            if has_dropout {
                weights.dropout_mask = Some(Arc::new(|| noise(5 * 37, "mask")));
            }
            let base_weight = Param::frozen(random_weight::<B>(19, 37));
            <Autodiff<B> as MaybeAutodiff<B>>::custom_op([x], |[x]| ops::lora_with_backward(x, &base_weight, weights))
        };
        gradcheck_with_param::<B>("LoRA's A", [5, 37], [37, 3], |x, a| lora(x, a, frozen_factor([3, 19])));
        gradcheck_with_param::<B>("LoRA's B", [5, 37], [3, 19], |x, b| lora(x, frozen_factor([37, 3]), b));
    }
}

fn check_activations<B: TransformerOps>() {
    gradcheck::<B, 2>("swiglu", [[5, 37]; 2], |[gate, up]| ops::swiglu::<B, _>(gate * 3.0, up));
    for activation in [Activation::Gelu, Activation::GeluTanh] {
        gradcheck::<B, 1>(&format!("{activation:?}"), [[5, 37]], |[x]| ops::activation::<B, _>(x * 3.0, activation));
    }
    // The inputs are moved away from zero, where ReLU has no derivative.
    gradcheck::<B, 1>("Relu", [[5, 37]], |[x]| {
        ops::activation::<B, _>(x + random_tensor([5, 37], "sides").sign() * 2.0, Activation::Relu)
    });
}

fn check_norms<B: TransformerOps>() {
    gradcheck::<B, 1>("subtract_mean", [[5, 37]], |[x]| ops::subtract_mean::<B, _>(x));
    // The norm covers each head, and then the whole row.
    for width in [12, 36] {
        gradcheck_with_param::<B>("rms_norm", [5, 36], [1, width], |x, weight| {
            ops::rms_norm::<B, _>(x, &weight, 1e-2, DType::F32)
        });
    }
}

fn check_rope<B: TransformerOps>() {
    let cos = random_tensor([5, 6], "cos");
    let sin = random_tensor([5, 6], "sin");
    // The whole head is rotated, and then only a part of it.
    for head_dim in [12, 18] {
        gradcheck::<B, 1>("rope", [[5, 36]], |[x]| ops::rope::<B, _>(x, head_dim, &cos, &sin));
    }
}

fn check_attention<B: TransformerOps>() {
    let layout = shared_prefix_layout();
    let heads = HeadConfig { num_heads: 4, num_kv_heads: 2, head_dim: 6 };
    let plan = Arc::new(B::attention_plan(&layout, heads, None, DType::F32, &Default::default()));
    let num_tokens = layout.slots.len();
    for sliding_window in [None, Some(9)] {
        gradcheck::<B, 3>("attention", [[num_tokens, 24], [num_tokens, 12], [num_tokens, 12]], |[q, k, v]| {
            ops::attention::<B, _>(Qkv { q, k, v }, &plan, sliding_window)
        });
    }
}

fn check_moe_dispatch<B: TransformerOps>() {
    const TOP_K: usize = 2;
    // Expert 2 gets no token.
    const CHOSEN_EXPERTS: [u32; 4 * TOP_K] = [0, 1, 3, 0, 1, 3, 3, 1];
    // The router's scores are the routing weights themselves, so its backward rule is the identity.
    gradcheck::<B, 2>("MoE dispatch", [[4, 9], [4, TOP_K]], |[x, weights]| {
        let choices: Vec<ExpertChoice> = CHOSEN_EXPERTS
            .into_iter()
            .zip(to_host(weights.clone()))
            .map(|(expert, weight)| ExpertChoice { expert, weight })
            .collect();
        let run_batch = |batch: &ExpertBatch, x: Tracked<B>| {
            let factors = batch.experts.iter().map(|&expert| expert as f32 + 1.0).collect();
            ops::swiglu::<B, _>(x.clone() * from_host(factors, 1, &Default::default()), x)
        };
        // Experts 0 and 3 share a batch.
        let dispatch = ExpertDispatch::new(&choices, TOP_K, |expert| expert != 1);
        dispatch.apply::<B, _>(x, weights, run_batch, <[f32]>::to_vec)
    });
}

fn check_lm_head<B: TransformerOps>() {
    const CHUNK_ROWS: usize = 8;
    const NUM_TOKENS: usize = 2 * CHUNK_ROWS + 3;
    const HIDDEN_SIZE: usize = 7;
    const VOCAB_SIZE: usize = 14;
    let targets: Vec<u32> = (0..NUM_TOKENS as u32).map(|row| row % 11).collect();
    let constraints: Vec<Arc<[u32]>> = targets.iter().map(|&target| Arc::from([target, 11, 13])).collect();
    for kl_direction in [None, Some(KlDirection::PolicyBase), Some(KlDirection::BasePolicy)] {
        for allowed in [None, Some(&constraints)] {
            let losses = |hidden, weight| {
                let reference = kl_direction.map(|direction| Reference {
                    hidden: random_tensor([NUM_TOKENS, HIDDEN_SIZE], "base"),
                    lm_head: LmHead {
                        weight: Param::frozen(random_weight::<B>(VOCAB_SIZE, HIDDEN_SIZE)),
                        softcap: None,
                    },
                    direction,
                });
                let head = ChunkedLmHead {
                    weight: pack_param(weight),
                    bias: None,
                    softcap: allowed.map(|_| 1.5),
                    temperature: 0.8,
                    targets: targets.clone(),
                    allowed: allowed.cloned(),
                    with_entropy: allowed.is_some() || reference.is_some(),
                    reference,
                    chunk_rows: CHUNK_ROWS,
                };
                token_losses(hidden, head)
            };
            gradcheck_with_param::<B>("LM head", [NUM_TOKENS, HIDDEN_SIZE], [VOCAB_SIZE, HIDDEN_SIZE], losses);
            gradcheck::<B, 1>("frozen LM head", [[NUM_TOKENS, HIDDEN_SIZE]], |[hidden]| {
                losses(hidden, Param::frozen(random_tensor([VOCAB_SIZE, HIDDEN_SIZE], "head")))
            });
        }
    }
}

/// Returns a loss for each token, `[num_tokens, 1]`, that depends on everything that the head computes.
fn token_losses<B: TransformerOps>(hidden: Tracked<B>, head: ChunkedLmHead<B>) -> Tracked<B> {
    let num_tokens = head.targets.len();
    let advantages = Tensor::from_inner(random_tensor::<B>([num_tokens, 1], "factors")).reshape([num_tokens]);
    let stats = head.token_stats(hidden);
    let mut losses = stats.log_probs * advantages;
    if let Some(kl) = stats.kl {
        losses = losses + kl * 0.3;
    }
    if let Some(entropy) = stats.entropy {
        losses = losses - entropy * 0.2;
    }
    losses.reshape([num_tokens, 1])
}

fn check_every_backward_rule<B: TransformerOps>() {
    check_linear::<B>();
    check_svf::<B>();
    check_lora::<B>();
    check_activations::<B>();
    check_norms::<B>();
    check_rope::<B>();
    check_attention::<B>();
    check_moe_dispatch::<B>();
    check_lm_head::<B>();
}

#[test]
fn cpu_backward_rules_match_finite_differences() {
    check_every_backward_rule::<Flex>();
}

#[test]
fn default_backward_rules_match_finite_differences() {
    check_every_backward_rule::<NdArray>();
}
