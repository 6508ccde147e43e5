//! [`TransformerOps`] in plain Burn tensor operations.

use burn::tensor::activation::{log_softmax, relu, sigmoid};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, FloatDType, IndexingUpdateOp, Tensor};

use super::attention::{AttentionPlan, LayerKvCache};
use super::marker::GenericBackend;
use super::mixed_precision::{matmul_mixed, to_f32, upload_weight};
use crate::backend::{
    Activation, AttentionLayout, GELU_TANH_CUBIC, GELU_TANH_LINEAR, HeadConfig, HostMatrix, NORMAL_PDF_AT_ZERO, Qkv,
    RoutedRow, SwigluGrads, TokenLogProbs, TransformerOps, WeightDtype, from_host, index_tensor, to_host,
};

impl<B: GenericBackend> TransformerOps for B {
    type Weight = Tensor<B, 2>;
    /// The cache is `None` until its first write, which tells its width and device.
    type LayerKvCache = Option<LayerKvCache<B>>;
    type AttentionPlan = AttentionPlan<B>;

    fn bytes_per_weight(_dtype: WeightDtype) -> usize {
        if B::IS_ON_HOST { size_of::<f32>() } else { 0 }
    }

    fn pack_weight(matrix: HostMatrix, dtype: WeightDtype, device: &B::Device) -> Tensor<B, 2> {
        upload_weight(matrix, dtype, device)
    }

    fn pack_master_weight(master: Tensor<B, 2>, dtype: WeightDtype) -> Tensor<B, 2> {
        let device = master.device();
        match dtype {
            WeightDtype::F32 => master,
            WeightDtype::Bf16 if B::supports_dtype(&device, DType::BF16) => master.cast(FloatDType::BF16),
            // The device cannot round to this format, so the host does.
            WeightDtype::Bf16 | WeightDtype::Int8 => {
                let [_, in_features] = master.dims();
                Self::pack_weight(HostMatrix::from_f32(to_host(master), in_features), dtype, &device)
            }
        }
    }

    fn packed_embedding(weight: &Tensor<B, 2>, ids: &[u32]) -> Tensor<B, 2> {
        to_f32(weight.clone().select(0, index_tensor(ids, &weight.device())))
    }

    fn packed_linear(x: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
        matmul_mixed(x, weight.clone().transpose())
    }

    fn linear_backward_input(grad_output: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
        matmul_mixed(grad_output, weight.clone())
    }

    fn svf_residual(
        x: Tensor<B, 2>,
        coordinates: Tensor<B, 2>,
        delta: Tensor<B, 2>,
        basis: &Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        x + matmul_mixed(coordinates * delta, basis.clone())
    }

    fn addmm(addend: Option<Tensor<B, 2>>, a: Tensor<B, 2>, b: Tensor<B, 2>) -> Tensor<B, 2> {
        let product = a.matmul(b);
        match addend {
            Some(addend) => addend + product,
            None => product,
        }
    }

    fn addmm_transposed(addend: Option<Tensor<B, 2>>, a: Tensor<B, 2>, b: Tensor<B, 2>) -> Tensor<B, 2> {
        Self::addmm(addend, a.transpose(), b)
    }

    fn mul_sum_rows(a: Tensor<B, 2>, b: Tensor<B, 2>) -> Tensor<B, 2> {
        (a * b).sum_dim(0)
    }

    fn moe_combine(expert_outputs: &[Tensor<B, 2>], routes: &[RoutedRow], top_k: usize) -> Tensor<B, 2> {
        let weights = routes.iter().map(|route| route.weight).collect();
        let weights = from_host::<B>(weights, top_k, &expert_outputs[0].device()); // [tokens, top_k]
        (gather_routed_rows(expert_outputs, routes, top_k) * weights.unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1)
    }

    fn moe_combine_backward(
        expert_outputs: &[Tensor<B, 2>],
        routes: &[RoutedRow],
        grad_output: Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        let [num_tokens, _] = grad_output.dims();
        let routed = gather_routed_rows(expert_outputs, routes, routes.len() / num_tokens);
        (routed * grad_output.unsqueeze_dim(1)).sum_dim(2).squeeze_dim(2)
    }

    fn add_bias(x: Tensor<B, 2>, bias: Tensor<B, 2>) -> Tensor<B, 2> {
        x + bias
    }

    fn subtract_mean(x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.clone() - x.mean_dim(1)
    }

    fn rms_norm(x: Tensor<B, 2>, weight: Tensor<B, 2>, eps: f32) -> Tensor<B, 2> {
        x.clone() / root_mean_square(x, eps) * weight
    }

    fn rms_norm_backward(x: Tensor<B, 2>, weight: Tensor<B, 2>, eps: f32, grad_output: Tensor<B, 2>) -> Tensor<B, 2> {
        let rms = root_mean_square(x.clone(), eps);
        let normalized = x / rms.clone();
        let grad_normalized = grad_output * weight;
        (grad_normalized.clone() - normalized.clone() * (normalized * grad_normalized).mean_dim(1)) / rms
    }

    fn activation(x: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
        match activation {
            Activation::Relu => relu(x),
            Activation::Gelu | Activation::GeluTanh => activation_gate(x.clone(), activation) * x,
        }
    }

    fn activation_backward(x: Tensor<B, 2>, activation: Activation, grad_output: Tensor<B, 2>) -> Tensor<B, 2> {
        let gate = activation_gate(x.clone(), activation);
        let x_squared = || x.clone() * x.clone();
        let gate_derivative = match activation {
            Activation::Relu => return gate * grad_output,
            Activation::Gelu => (x_squared() * -0.5).exp() * NORMAL_PDF_AT_ZERO,
            Activation::GeluTanh => {
                gate.clone() * (gate.clone().neg() + 1.0) * (x_squared() * (3.0 * GELU_TANH_CUBIC) + GELU_TANH_LINEAR)
            }
        };
        (gate + x * gate_derivative) * grad_output
    }

    fn swiglu(gate: Tensor<B, 2>, up: Tensor<B, 2>) -> Tensor<B, 2> {
        sigmoid(gate.clone()) * gate * up
    }

    fn swiglu_backward(gate: Tensor<B, 2>, up: Tensor<B, 2>, grad_output: Tensor<B, 2>) -> SwigluGrads<B> {
        let sigmoid_gate = sigmoid(gate.clone());
        let silu = gate * sigmoid_gate.clone();
        let silu_derivative = sigmoid_gate.clone() + silu.clone() * (sigmoid_gate.neg() + 1.0);
        let grad_gate = grad_output.clone() * up * silu_derivative;
        let grad_up = grad_output * silu;
        SwigluGrads { grad_gate, grad_up }
    }

    fn rope(x: Tensor<B, 2>, head_dim: usize, cos: Tensor<B, 2>, sin: Tensor<B, 2>) -> Tensor<B, 2> {
        let [num_tokens, width] = x.dims();
        let [_, half] = cos.dims();
        let rotary_dim = 2 * half;
        let cos = cos.reshape([num_tokens, 1, half]);
        let sin = sin.reshape([num_tokens, 1, half]);
        let x = x.reshape([num_tokens, width / head_dim, head_dim]);
        let first = x.clone().narrow(2, 0, half);
        let second = x.clone().narrow(2, half, half);
        let mut parts = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
        if head_dim > rotary_dim {
            parts.push(x.narrow(2, rotary_dim, head_dim - rotary_dim));
        }
        Tensor::cat(parts, 2).reshape([num_tokens, width])
    }

    fn log_softmax_rows(logits: Tensor<B, 2>) -> Tensor<B, 2> {
        log_softmax(logits, 1)
    }

    fn token_log_probs(logits: Tensor<B, 2>, targets: &[u32]) -> TokenLogProbs<B> {
        let targets = index_tensor(targets, &logits.device()).unsqueeze_dim(1); // [tokens, 1]
        let log_probs = log_softmax(logits, 1); // [tokens, vocab_size]
        let log_prob = log_probs.clone().gather(1, targets.clone());
        let is_argmax = log_probs.clone().argmax(1).equal(targets.clone()).float();
        // one_hot(targets) - softmax(logits)
        let grad_logits = log_probs.exp().neg().scatter(1, targets, log_prob.ones_like(), IndexingUpdateOp::Add);
        TokenLogProbs { log_prob, is_argmax, grad_logits }
    }

    fn exp(x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.exp()
    }

    fn attention_plan(layout: &AttentionLayout, heads: HeadConfig, device: &B::Device) -> Self::AttentionPlan {
        AttentionPlan::new(layout, heads, device)
    }

    fn paged_attention(
        qkv: Qkv<Tensor<B, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        cache: &mut Self::LayerKvCache,
    ) -> Tensor<B, 2> {
        plan.attention(qkv, sliding_window, cache)
    }

    fn paged_attention_backward(
        qkv: Qkv<Tensor<B, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        grad_output: Tensor<B, 2>,
    ) -> Qkv<Tensor<B, 2>> {
        plan.attention_backward(qkv, sliding_window, grad_output)
    }
}

/// Returns the root mean square of each row, `[rows, 1]`.
fn root_mean_square<B: Backend>(x: Tensor<B, 2>, eps: f32) -> Tensor<B, 2> {
    ((x.clone() * x).mean_dim(1) + eps).sqrt()
}

/// Returns `gate(x)`, where the activation is `x * gate(x)`.
fn activation_gate<B: Backend>(x: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
    match activation {
        Activation::Relu => x.greater_elem(0.0).float(),
        Activation::Gelu => ((x * std::f32::consts::FRAC_1_SQRT_2).erf() + 1.0) * 0.5,
        Activation::GeluTanh => sigmoid((x.clone() * x.clone() * GELU_TANH_CUBIC + GELU_TANH_LINEAR) * x),
    }
}

/// Returns the rows of `tensors` that `routes` name, without their weights, as `[tokens, top_k, width]`.
fn gather_routed_rows<B: Backend>(tensors: &[Tensor<B, 2>], routes: &[RoutedRow], top_k: usize) -> Tensor<B, 3> {
    // Where each tensor starts once they are concatenated.
    let mut first_rows = Vec::with_capacity(tensors.len());
    let mut total_rows = 0;
    for tensor in tensors {
        first_rows.push(total_rows);
        total_rows += tensor.dims()[0] as u32;
    }
    let rows: Vec<u32> = routes.iter().map(|route| first_rows[route.tensor_index as usize] + route.row).collect();
    let [_, width] = tensors[0].dims();
    let gathered = Tensor::cat(tensors.to_vec(), 0).select(0, index_tensor(&rows, &tensors[0].device()));
    gathered.reshape([routes.len() / top_k, top_k, width])
}
