//! The differentiable operations: each pairs a kernel with its backward rule.
//!
//! The functions named `*_with_backward` return the rule and record nothing. They make up an adapted linear layer,
//! which expert parallelism must be able to differentiate outside Burn's graph.

mod recurrent;

use std::sync::Arc;

use burn::tensor::{DType, IndexingUpdateOp, Tensor};

pub use self::recurrent::{causal_conv, gated_delta_rule};
use super::{
    Activation, BackwardFn, MaybeAutodiff, Param, Qkv, RowGroup, SwigluGrads, TransformerOps, contiguous, from_host,
    index_tensor,
};

/// Converts an activation to f32, as Burn's own operations need it. The gradient is f32 on both sides.
pub fn to_f32<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>) -> Tensor<T, 2> {
    if x.dtype() == DType::F32 {
        return x;
    }
    T::custom_op([x], |[x]| (B::cast(x, DType::F32), |grad| [grad]))
}

/// Multiplies `x` by one of a model's constant multipliers, at no cost if that is 1.
pub fn scale<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>, multiplier: f32) -> Tensor<T, 2> {
    if multiplier == 1.0 { x } else { to_f32::<B, T>(x) * multiplier }
}

/// Adds the output of a block to the residual stream.
pub fn add_residual<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>, residual: Tensor<T, 2>) -> Tensor<T, 2> {
    T::custom_op([x, residual], |[x, residual]| {
        (B::add_residual(x, residual), |grad: Tensor<B, 2>| [grad.clone(), grad])
    })
}

/// Computes `x Wᵀ` for each group's rows of `x`, with its own frozen `W`.
pub fn grouped_linear<B: TransformerOps, T: MaybeAutodiff<B>>(
    x: Tensor<T, 2>,
    groups: Vec<RowGroup<B::Weight>>,
) -> Tensor<T, 2> {
    T::custom_op([x], |[x]| {
        (B::grouped_linear(x, &groups), move |grad| [B::grouped_linear_backward_input(grad, &groups)])
    })
}

/// Computes `x Wᵀ`.
pub fn linear<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>, weight: &Param<B, B::Weight>) -> Tensor<T, 2> {
    T::custom_op([x], |[x]| linear_with_backward(x, weight))
}

/// Computes `x Wᵀ`, and returns it with its backward rule.
pub fn linear_with_backward<B: TransformerOps>(
    x: Tensor<B, 2>,
    weight: &Param<B, B::Weight>,
) -> (Tensor<B, 2>, impl BackwardFn<B, 1> + use<B>) {
    let packed = weight.value.clone();
    // The input is saved only if the weight is trained.
    let saved = weight.grad.clone().map(|accumulator| (accumulator, x.clone()));
    let backward = move |grad: Tensor<B, 2>| {
        if let Some((accumulator, x)) = saved {
            accumulator.add_with(|sum| B::addmm_transposed(sum, grad.clone(), x));
        }
        [B::linear_backward_input(grad, &packed)]
    };
    (weight.linear(x), backward)
}

/// Computes one output of `x Wᵀ + bias` for each row of `x`, that which `outputs` names, as `[num_tokens, 1]`.
pub fn linear_at<B: TransformerOps, T: MaybeAutodiff<B>>(
    x: Tensor<T, 2>,
    weight: &Param<B, B::Weight>,
    bias: &Param<B>,
    outputs: &[u32],
) -> Tensor<T, 2> {
    let device = bias.value.device();
    let num_tokens = outputs.len();
    let indices = index_tensor::<B>(outputs, &device);
    let weight_rows = weight.select_rows(outputs); // [num_tokens, in_features]
    let biases = bias.value.clone().select(1, indices.clone()).reshape([num_tokens, 1]);
    let weight_grad = weight.grad.as_ref().map(|accumulator| accumulator.for_rows(outputs));
    let bias_grad = bias.grad.clone();
    let bias_shape = bias.value.dims();

    T::custom_op([x], |[x]| {
        let output = (weight_rows.clone() * x.clone()).sum_dim(1) + biases;
        let backward = move |grad: Tensor<B, 2>| {
            if let Some(accumulator) = weight_grad {
                accumulator.add(x * grad.clone());
            }
            if let Some(accumulator) = bias_grad {
                accumulator.add_with(|sum| {
                    let sum = sum.unwrap_or_else(|| Tensor::zeros(bias_shape, &device));
                    sum.select_assign(1, indices, grad.clone().reshape([1, num_tokens]), IndexingUpdateOp::Add)
                });
            }
            [weight_rows * grad]
        };
        (output, backward)
    })
}

/// Adds the single row `bias` to each row of `x`.
pub fn add_bias<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>, bias: &Param<B>) -> Tensor<T, 2> {
    let Param { value: bias, grad: accumulator, .. } = bias.clone();
    T::custom_op([x], |[x]| {
        let backward = move |grad: Tensor<B, 2>| {
            if let Some(accumulator) = accumulator {
                accumulator.add(grad.clone().sum_dim(0));
            }
            [grad]
        };
        (B::add_bias(x, bias), backward)
    })
}

/// Scales each row of `x` by `1 + delta[i]` along row `i` of an orthonormal `basis`, which is SVF's residual.
///
/// The map is symmetric, so it is its own backward rule. Only a `delta` of a single row can be trained.
pub fn svf_with_backward<B: TransformerOps>(
    x: Tensor<B, 2>,
    basis: &B::Weight,
    delta: Param<B>,
) -> (Tensor<B, 2>, impl BackwardFn<B, 1> + use<B>) {
    let basis = basis.clone();
    let coordinates = B::packed_linear(x.clone(), &basis); // [num_tokens, rank]
    let output = B::svf_residual(x, coordinates.clone(), delta.value.clone(), &basis);
    let backward = move |grad: Tensor<B, 2>| {
        let grad_coordinates = B::packed_linear(grad.clone(), &basis);
        if let Some(accumulator) = &delta.grad {
            accumulator.add(B::mul_sum_rows(grad_coordinates.clone(), coordinates));
        }
        [B::svf_residual(grad, grad_coordinates, delta.value, &basis)]
    };
    (output, backward)
}

/// The term `((dropout_mask ⊙ x) Aᵀ ⊙ scaling) Bᵀ` that LoRA adds to a linear layer.
#[derive(Clone)]
pub struct LoraWeights<B: TransformerOps> {
    /// `Aᵀ`, `[in_features, rank]`.
    pub a_transposed: Param<B>,
    /// `Bᵀ`, `[rank, out_features]`.
    pub b_transposed: Param<B>,
    /// `[1, rank]`, or one such row for each row of `x`.
    pub scaling: Tensor<B, 2>,
    /// Returns the mask in row-major order. It is made again in the backward pass, not saved.
    pub dropout_mask: Option<Arc<dyn Fn() -> Vec<f32> + Send + Sync>>,
}

impl<B: TransformerOps> LoraWeights<B> {
    fn mask_for(&self, x: &Tensor<B, 2>) -> Option<Tensor<B, 2>> {
        let [_, in_features] = x.dims();
        self.dropout_mask.as_ref().map(|mask| from_host(mask(), in_features, &x.device()))
    }
}

fn apply_dropout<B: TransformerOps>(x: Tensor<B, 2>, mask: Option<Tensor<B, 2>>) -> Tensor<B, 2> {
    match mask {
        Some(mask) => mask * B::cast(x, DType::F32),
        None => x,
    }
}

/// Computes `x Wᵀ` for a frozen `W` plus LoRA's term, and returns it with its backward rule.
pub fn lora_with_backward<B: TransformerOps>(
    x: Tensor<B, 2>,
    weight: &Param<B, B::Weight>,
    lora: LoraWeights<B>,
) -> (Tensor<B, 2>, impl BackwardFn<B, 1> + use<B>) {
    let dropped = apply_dropout(x.clone(), lora.mask_for(&x));
    let low_rank = B::addmm(None, dropped, lora.a_transposed.value.clone()) * lora.scaling.clone(); // [num_tokens, rank]
    let output = B::addmm(Some(weight.linear(x.clone())), low_rank.clone(), lora.b_transposed.value.clone());

    let packed = weight.value.clone();
    let backward = move |grad: Tensor<B, 2>| {
        let mask = lora.mask_for(&x);
        let LoraWeights { a_transposed, b_transposed, scaling, .. } = lora;
        let grad_low_rank = B::addmm(None, grad.clone(), b_transposed.value.transpose()) * scaling;
        if let Some(accumulator) = b_transposed.grad {
            accumulator.add_with(|sum| B::addmm_transposed(sum, low_rank, grad.clone()));
        }
        if let Some(accumulator) = a_transposed.grad {
            let grad_a = B::addmm_transposed(None, grad_low_rank.clone(), apply_dropout(x, mask.clone()));
            accumulator.add(grad_a.transpose());
        }
        let through_weight = B::linear_backward_input(grad, &packed);
        let a = a_transposed.value.transpose();
        let grad_x = match mask {
            None => B::addmm(Some(through_weight), grad_low_rank, a),
            Some(mask) => B::addmm(None, grad_low_rank, a) * mask + through_weight,
        };
        [grad_x]
    };
    (output, backward)
}

/// Subtracts from each row its mean. The map is symmetric, so it is its own backward rule.
pub fn subtract_mean<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>) -> Tensor<T, 2> {
    T::custom_op([x], |[x]| (B::subtract_mean(x), |grad| [B::subtract_mean(grad)]))
}

pub fn activation<B: TransformerOps, T: MaybeAutodiff<B>>(x: Tensor<T, 2>, activation: Activation) -> Tensor<T, 2> {
    T::custom_op([x], |[x]| {
        let output = B::activation(x.clone(), activation);
        (output, move |grad| [B::activation_backward(x, activation, grad)])
    })
}

/// Applies RMSNorm to each group of columns that is as wide as `weight`: to the whole row, or to each head. The
/// result is in `dtype`.
pub fn rms_norm<B: TransformerOps, T: MaybeAutodiff<B>>(
    x: Tensor<T, 2>,
    weight: &Param<B>,
    eps: f32,
    dtype: DType,
) -> Tensor<T, 2> {
    let Param { value: weight, grad: accumulator, .. } = weight.clone();
    let shape @ [num_tokens, num_columns] = x.dims();
    let [_, group_size] = weight.dims();
    let grouped_shape = [num_tokens * num_columns / group_size, group_size];
    T::custom_op([x], |[x]| {
        let x = x.reshape(grouped_shape);
        let output = B::rms_norm(x.clone(), weight.clone(), eps, dtype).reshape(shape);
        let backward = move |grad: Tensor<B, 2>| {
            let grad = grad.reshape(grouped_shape);
            if let Some(accumulator) = accumulator {
                let normalized = B::rms_norm(x.clone(), weight.ones_like(), eps, DType::F32);
                accumulator.add(B::mul_sum_rows(normalized, grad.clone()));
            }
            [B::rms_norm_backward(x, weight, eps, grad).reshape(shape)]
        };
        (output, backward)
    })
}

/// Computes `silu(gate) ⊙ up`.
pub fn swiglu<B: TransformerOps, T: MaybeAutodiff<B>>(gate: Tensor<T, 2>, up: Tensor<T, 2>) -> Tensor<T, 2> {
    T::custom_op([gate, up], |[gate, up]| {
        let output = B::swiglu(gate.clone(), up.clone());
        let backward = move |grad| {
            let SwigluGrads { grad_gate, grad_up } = B::swiglu_backward(gate, up, grad);
            [grad_gate, grad_up]
        };
        (output, backward)
    })
}

/// Computes `activation(gate) ⊙ up`, the gated linear unit. Its inputs must be f32 unless the activation is SiLU.
pub fn glu<B: TransformerOps, T: MaybeAutodiff<B>>(
    gate: Tensor<T, 2>,
    up: Tensor<T, 2>,
    kind: Activation,
) -> Tensor<T, 2> {
    if kind == Activation::Silu { swiglu::<B, T>(gate, up) } else { activation::<B, T>(gate, kind) * up }
}

/// Splits the columns of an f32 tensor into parts of these `sizes`, like `torch.split`.
pub fn split_columns<B: TransformerOps, T: MaybeAutodiff<B>, const N: usize>(
    x: Tensor<T, 2>,
    sizes: [usize; N],
) -> [Tensor<T, 2>; N] {
    let mut start = 0;
    sizes.map(|size| {
        let part = contiguous(x.clone().narrow(1, start, size));
        start += size;
        part
    })
}

/// Applies the rotary position embedding. Its backward rule rotates the other way.
pub fn rope<B: TransformerOps, T: MaybeAutodiff<B>>(
    x: Tensor<T, 2>,
    head_dim: usize,
    cos: &Tensor<B, 2>,
    sin: &Tensor<B, 2>,
) -> Tensor<T, 2> {
    let cos = cos.clone();
    let sin = sin.clone();
    T::custom_op([x], |[x]| {
        let output = B::rope(x, head_dim, cos.clone(), sin.clone());
        (output, move |grad| [B::rope(grad, head_dim, cos, sin.neg())])
    })
}

/// Computes causal attention within a batch that holds its whole context, and so needs no KV cache.
pub fn attention<B: TransformerOps, T: MaybeAutodiff<B>>(
    qkv: Qkv<Tensor<T, 2>>,
    plan: &Arc<B::AttentionPlan>,
    sliding_window: Option<usize>,
) -> Tensor<T, 2> {
    let plan = Arc::clone(plan);
    T::custom_op([qkv.q, qkv.k, qkv.v], |[q, k, v]| {
        let qkv = Qkv { q, k, v };
        let output = B::paged_attention(qkv.clone(), &plan, sliding_window, &mut B::LayerKvCache::default());
        let backward = move |grad| {
            let grads = B::paged_attention_backward(qkv, &plan, sliding_window, grad);
            [grads.q, grads.k, grads.v]
        };
        (output, backward)
    })
}
