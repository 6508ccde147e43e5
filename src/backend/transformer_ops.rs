//! The extension of Burn's `Backend` with the kernels that take a decoder's time.

use burn::tensor::activation::{log_softmax, relu, sigmoid};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, IndexingUpdateOp, Tensor};

use super::sampling::{SampleRequest, Sampled, sample_on_host};
use super::{
    AttentionLayout, DeviceInfo, HeadConfig, HostMatrix, ParameterOps, RecurrentOps, WeightDtype, concat, from_host,
    index_tensor,
};

/// An elementwise activation function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Relu,
    /// `x sigmoid(x)`.
    Silu,
    /// `x Φ(x)`, where `Φ` is the normal distribution's CDF.
    Gelu,
    /// GPT-2's `gelu_new`, which approximates `Φ` by `sigmoid(a x + b x³)`.
    GeluTanh,
}

/// The `a` of [`Activation::GeluTanh`].
pub const GELU_TANH_LINEAR: f32 = 1.595_769;
/// The `b` of [`Activation::GeluTanh`].
pub const GELU_TANH_CUBIC: f32 = GELU_TANH_LINEAR * 0.044_715;
pub const NORMAL_PDF_AT_ZERO: f32 = 0.398_942_3;
/// Beyond this, `tanh` is 1 in f32, and some GPUs overflow on the way there.
pub const TANH_SATURATION: f32 = 15.0;

/// Queries, keys and values, or something that there is one of for each.
#[derive(Debug, Clone, Copy)]
pub struct Qkv<T> {
    /// `[num_tokens, num_heads * head_dim]`.
    pub q: T,
    /// `[num_tokens, num_kv_heads * head_dim]`.
    pub k: T,
    /// `[num_tokens, num_kv_heads * head_dim]`.
    pub v: T,
}

impl<T> Qkv<T> {
    pub fn map<U>(self, mut function: impl FnMut(T) -> U) -> Qkv<U> {
        Qkv { q: function(self.q), k: function(self.k), v: function(self.v) }
    }
}

/// The cosines and sines of the angles by which RoPE turns the rows of a batch. Each is `[num_tokens, rotary_dim / 2]`.
pub struct CosSin<B: Backend> {
    pub cos: Tensor<B, 2>,
    pub sin: Tensor<B, 2>,
}

/// A row of one of several tensors, with its weight in a sum.
#[derive(Debug, Clone, Copy)]
pub struct RoutedRow {
    pub tensor_index: u32,
    pub row: u32,
    pub weight: f32,
}

/// Consecutive rows of an input, and the weight that they are multiplied with.
pub struct RowGroup<W> {
    pub weight: W,
    pub num_rows: usize,
}

/// The result of [`TransformerOps::swiglu_backward`].
pub struct SwigluGrads<B: Backend> {
    pub grad_gate: Tensor<B, 2>,
    pub grad_up: Tensor<B, 2>,
}

/// The result of [`TransformerOps::token_log_probs`].
pub struct TokenLogProbs<B: Backend> {
    /// `[num_tokens, 1]`: the log-probability of each row's target.
    pub log_prob: Tensor<B, 2>,
    /// `[num_tokens, 1]`: 1 where the target is the first of the largest logits, and 0 elsewhere.
    pub is_argmax: Tensor<B, 2>,
    /// `[num_tokens, vocab_size]`: the gradient of `log_prob` with respect to the logits.
    pub grad_logits: Tensor<B, 2>,
}

/// The kernels of a decoder, forward and backward. None of them records gradients.
///
/// Activations are tensors of shape `[num_tokens, features]`, and a vector is a tensor of one row. The default bodies
/// are in plain Burn tensor operations. They define what a kernel computes, and each faster one is tested against them.
///
/// # Dtypes
///
/// Gradients, trained parameters, logits and the residual stream are f32. The activations within a block may be in the
/// [`activation_dtype`](Self::activation_dtype), and a forward kernel's output has the dtype of its first input unless
/// it says otherwise. Not every device has bf16 for Burn's own operations, so [`cast`](Self::cast) an activation to f32
/// before giving it to one of those. The same holds for `activation`, `subtract_mean` and `moe_combine`.
pub trait TransformerOps: DeviceInfo + ParameterOps + RecurrentOps {
    /// A `[out_features, in_features]` matrix in the form that the kernels read. Clones share their values.
    type Weight: Clone + Send + Sync + 'static;
    /// One layer's keys and values, in pages.
    type LayerKvCache: Default + Send;
    /// An [`AttentionLayout`] in the form that the attention kernels read.
    type AttentionPlan: Send + Sync + 'static;

    /// Returns the bytes that one element of a weight occupies.
    fn bytes_per_weight(dtype: WeightDtype) -> f64 {
        match dtype {
            WeightDtype::F32 => 4.0,
            WeightDtype::Bf16 => 2.0,
            WeightDtype::Int8 => 1.0,
            // Each group of 32 has two more bytes.
            WeightDtype::Int4 => 4.5 / 8.0,
        }
    }

    /// Returns the dtype of the activations and the KV cache in a model with such weights.
    fn activation_dtype(_weight_dtype: WeightDtype) -> DType {
        DType::F32
    }

    /// Converts an activation to f32 or to an [`activation_dtype`](Self::activation_dtype).
    fn cast(x: Tensor<Self, 2>, _dtype: DType) -> Tensor<Self, 2> {
        x
    }

    /// Makes a weight from a matrix on the host, rounding its values to `dtype`.
    fn pack_weight(matrix: HostMatrix, dtype: WeightDtype, device: &Self::Device) -> Self::Weight;

    /// Makes a weight from an f32 master copy on the device, rounding its values to `dtype`.
    fn pack_master_weight(master: Tensor<Self, 2>, dtype: WeightDtype) -> Self::Weight;

    /// Returns the same weights, which have one shape, stored as [`Self::grouped_linear`] reads them best.
    fn stack_weights(weights: Vec<Self::Weight>, _device: &Self::Device) -> Vec<Self::Weight> {
        weights
    }

    /// Looks up rows of a weight, and returns them in f32.
    fn packed_embedding(weight: &Self::Weight, rows: &[u32]) -> Tensor<Self, 2>;

    /// Computes `x Wᵀ`.
    fn packed_linear(x: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2>;

    /// Computes `grad W`, the gradient of [`Self::packed_linear`] with respect to its input.
    fn linear_backward_input(grad: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2>;

    /// Returns whether an expert's product of `num_rows` is faster as a part of [`Self::grouped_linear`] than alone.
    fn should_group(_weight: &Self::Weight, _num_rows: usize) -> bool {
        false
    }

    /// Computes `x Wᵀ` for each group's rows of `x` with its own `W`: a grouped GEMM. The weights come from one call of
    /// [`Self::stack_weights`], and [`Self::should_group`] has accepted each.
    fn grouped_linear(x: Tensor<Self, 2>, groups: &[RowGroup<Self::Weight>]) -> Tensor<Self, 2> {
        map_row_groups(x, groups, Self::packed_linear)
    }

    /// Computes the gradient of [`Self::grouped_linear`] with respect to its input.
    fn grouped_linear_backward_input(grad: Tensor<Self, 2>, groups: &[RowGroup<Self::Weight>]) -> Tensor<Self, 2> {
        map_row_groups(grad, groups, Self::linear_backward_input)
    }

    /// Computes `x + (delta ⊙ coordinates) basis`, where `delta` has a single row or one for each row of `x`.
    fn svf_residual(
        x: Tensor<Self, 2>,
        coordinates: Tensor<Self, 2>,
        delta: Tensor<Self, 2>,
        basis: &Self::Weight,
    ) -> Tensor<Self, 2>;

    /// Computes `addend + a b`, for a `b` that is too small or too short-lived to be worth packing. The result has the
    /// dtype of `addend`, and is f32 without one.
    fn addmm(addend: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let product = a.matmul(b);
        match addend {
            Some(addend) => addend + product,
            None => product,
        }
    }

    /// Computes `addend + aᵀ b`, where only `b` may be other than f32. This sum over tokens is how a matrix gets its gradient.
    fn addmm_transposed(addend: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        Self::addmm(addend, a.transpose(), b)
    }

    /// Computes the single row `(a ⊙ b).sum(dim=0)`, for an `a` in f32.
    fn mul_sum_rows(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        (a * b).sum_dim(0)
    }

    /// Computes one output row from every `top_k` entries of `routes`, as their weighted sum.
    fn moe_combine(expert_outputs: &[Tensor<Self, 2>], routes: &[RoutedRow], top_k: usize) -> Tensor<Self, 2> {
        let weights = routes.iter().map(|route| route.weight).collect();
        let weights = from_host::<Self>(weights, top_k, &expert_outputs[0].device()); // [tokens, top_k]
        (gather_routed_rows(expert_outputs, routes, top_k) * weights.unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1)
    }

    /// Computes the gradient of [`Self::moe_combine`] with respect to the weights, as `[num_tokens, top_k]`.
    fn moe_combine_backward(
        expert_outputs: &[Tensor<Self, 2>],
        routes: &[RoutedRow],
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let [num_tokens, _] = grad_output.dims();
        let routed = gather_routed_rows(expert_outputs, routes, routes.len() / num_tokens);
        (routed * grad_output.unsqueeze_dim(1)).sum_dim(2).squeeze_dim(2)
    }

    /// Adds the single row `bias` to each row of `x`.
    fn add_bias(x: Tensor<Self, 2>, bias: Tensor<Self, 2>) -> Tensor<Self, 2> {
        x + bias
    }

    /// Adds the output of a block to the residual stream. The result is f32.
    fn add_residual(x: Tensor<Self, 2>, residual: Tensor<Self, 2>) -> Tensor<Self, 2> {
        x + residual
    }

    /// Subtracts from each row its mean. LayerNorm is this followed by [`Self::rms_norm`].
    fn subtract_mean(x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        x.clone() - x.mean_dim(1)
    }

    /// Applies RMSNorm to each row, and returns the result in `dtype`. This is where activations leave f32.
    fn rms_norm(x: Tensor<Self, 2>, weight: Tensor<Self, 2>, eps: f32, _dtype: DType) -> Tensor<Self, 2> {
        x.clone() / root_mean_square(x, eps) * weight
    }

    /// Computes the gradient of [`Self::rms_norm`] with respect to `x`.
    fn rms_norm_backward(
        x: Tensor<Self, 2>,
        weight: Tensor<Self, 2>,
        eps: f32,
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let rms = root_mean_square(x.clone(), eps);
        let normalized = x / rms.clone();
        let grad_normalized = grad_output * weight;
        (grad_normalized.clone() - normalized.clone() * (normalized * grad_normalized).mean_dim(1)) / rms
    }

    fn activation(x: Tensor<Self, 2>, activation: Activation) -> Tensor<Self, 2> {
        match activation {
            Activation::Relu => relu(x),
            Activation::Silu | Activation::Gelu | Activation::GeluTanh => activation_gate(x.clone(), activation) * x,
        }
    }

    fn activation_backward(
        x: Tensor<Self, 2>,
        activation: Activation,
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let gate = activation_gate(x.clone(), activation);
        let x_squared = || x.clone() * x.clone();
        let gate_derivative = match activation {
            Activation::Relu => return gate * grad_output,
            Activation::Silu => gate.clone() * (gate.clone().neg() + 1.0),
            Activation::Gelu => (x_squared() * -0.5).exp() * NORMAL_PDF_AT_ZERO,
            Activation::GeluTanh => {
                gate.clone() * (gate.clone().neg() + 1.0) * (x_squared() * (3.0 * GELU_TANH_CUBIC) + GELU_TANH_LINEAR)
            }
        };
        (gate + x * gate_derivative) * grad_output
    }

    /// Computes `silu(gate) ⊙ up`.
    fn swiglu(gate: Tensor<Self, 2>, up: Tensor<Self, 2>) -> Tensor<Self, 2> {
        sigmoid(gate.clone()) * gate * up
    }

    fn swiglu_backward(gate: Tensor<Self, 2>, up: Tensor<Self, 2>, grad_output: Tensor<Self, 2>) -> SwigluGrads<Self> {
        let sigmoid_gate = sigmoid(gate.clone());
        let silu = gate * sigmoid_gate.clone();
        let silu_derivative = sigmoid_gate.clone() + silu.clone() * (sigmoid_gate.neg() + 1.0);
        let grad_gate = grad_output.clone() * up * silu_derivative;
        let grad_up = grad_output * silu;
        SwigluGrads { grad_gate, grad_up }
    }

    /// Applies the half-split rotary embedding to the first `rotary_dim` columns of each head. `cos` and `sin` are
    /// `[num_tokens, rotary_dim / 2]`.
    fn rope(x: Tensor<Self, 2>, head_dim: usize, cos: Tensor<Self, 2>, sin: Tensor<Self, 2>) -> Tensor<Self, 2> {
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

    /// Computes the log-softmax of each row.
    fn log_softmax_rows(logits: Tensor<Self, 2>) -> Tensor<Self, 2> {
        log_softmax(logits, 1)
    }

    /// Computes the log-probability of each row's target column, together with its gradient.
    fn token_log_probs(logits: Tensor<Self, 2>, targets: &[u32]) -> TokenLogProbs<Self> {
        let targets = index_tensor(targets, &logits.device()).unsqueeze_dim(1); // [tokens, 1]
        let log_probs = log_softmax(logits, 1); // [tokens, vocab_size]
        let log_prob = log_probs.clone().gather(1, targets.clone());
        let is_argmax = log_probs.clone().argmax(1).equal(targets.clone()).float();
        // one_hot(targets) - softmax(logits)
        let grad_logits = log_probs.exp().neg().scatter(1, targets, log_prob.ones_like(), IndexingUpdateOp::Add);
        TokenLogProbs { log_prob, is_argmax, grad_logits }
    }

    fn exp(x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        x.exp()
    }

    /// Computes `cap tanh(x / cap)`, which bounds logits softly.
    fn softcap(x: Tensor<Self, 2>, cap: f32) -> Tensor<Self, 2> {
        (x / cap).clamp(-TANH_SATURATION, TANH_SATURATION).tanh() * cap
    }

    /// Picks a column of `logits` for each request. A request gets `None` if its logits are not finite.
    fn sample(logits: Tensor<Self, 2>, requests: &[SampleRequest]) -> Vec<Option<Sampled>> {
        sample_on_host(logits, requests)
    }

    /// Prepares a batch's layout once, for all layers. `dtype` is that of the KV cache and of the attention's output.
    /// With a `softcap`, the scaled scores go through [`Self::softcap`].
    fn attention_plan(
        layout: &AttentionLayout,
        heads: HeadConfig,
        softcap: Option<f32>,
        dtype: DType,
        device: &Self::Device,
    ) -> Self::AttentionPlan;

    /// Writes keys and values to the KV cache, and then computes causal attention over the last `sliding_window`
    /// positions that each query can see.
    fn paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        kv_cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2>;

    /// Applies [`Self::rope`] to the queries and the keys, and then runs [`Self::paged_attention`].
    fn rope_and_paged_attention(
        Qkv { q, k, v }: Qkv<Tensor<Self, 2>>,
        head_dim: usize,
        CosSin { cos, sin }: &CosSin<Self>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        kv_cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2> {
        let q = Self::rope(q, head_dim, cos.clone(), sin.clone());
        let k = Self::rope(k, head_dim, cos.clone(), sin.clone());
        Self::paged_attention(Qkv { q, k, v }, plan, sliding_window, kv_cache)
    }

    /// Computes the gradients of [`Self::paged_attention`] from an empty cache. The scores are recomputed, not saved.
    fn paged_attention_backward(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        grad: Tensor<Self, 2>,
    ) -> Qkv<Tensor<Self, 2>>;
}

/// Applies `product` to each group's rows of `x` and its weight, and joins the results.
fn map_row_groups<B: Backend, W>(
    x: Tensor<B, 2>,
    groups: &[RowGroup<W>],
    product: impl Fn(Tensor<B, 2>, &W) -> Tensor<B, 2>,
) -> Tensor<B, 2> {
    let mut outputs = Vec::with_capacity(groups.len());
    let mut first_row = 0;
    for RowGroup { weight, num_rows } in groups {
        outputs.push(product(x.clone().narrow(0, first_row, *num_rows), weight));
        first_row += num_rows;
    }
    Tensor::cat(outputs, 0)
}

/// Returns the root mean square of each row, `[rows, 1]`.
fn root_mean_square<B: Backend>(x: Tensor<B, 2>, eps: f32) -> Tensor<B, 2> {
    ((x.clone() * x).mean_dim(1) + eps).sqrt()
}

/// Returns `gate(x)`, where the activation is `x * gate(x)`.
fn activation_gate<B: Backend>(x: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
    match activation {
        Activation::Relu => x.greater_elem(0.0).float(),
        Activation::Silu => sigmoid(x),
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
    let gathered = concat(tensors.to_vec(), 0).select(0, index_tensor(&rows, &tensors[0].device()));
    gathered.reshape([routes.len() / top_k, top_k, width])
}
