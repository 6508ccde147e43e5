//! The extension of Burn's `Backend` with the kernels that take a decoder's time.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::{AttentionLayout, DeviceInfo, HeadConfig, HostMatrix, ParameterOps, WeightDtype};

/// An elementwise activation function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Relu,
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

/// A row of one of several tensors, with its weight in a sum.
#[derive(Debug, Clone, Copy)]
pub struct RoutedRow {
    pub tensor_index: u32,
    pub row: u32,
    pub weight: f32,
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
/// Activations are f32 tensors of shape `[num_tokens, features]`, and a vector is a tensor of one row.
pub trait TransformerOps: DeviceInfo + ParameterOps {
    /// A `[out_features, in_features]` matrix in the form that the kernels read. Clones share their values.
    type Weight: Clone + Send + Sync + 'static;
    /// One layer's keys and values, in pages.
    type LayerKvCache: Default + Send;
    /// An [`AttentionLayout`] in the form that the attention kernels read.
    type AttentionPlan: Send + Sync + 'static;

    /// Returns the bytes of the host's memory that one element of a weight occupies.
    fn bytes_per_weight(dtype: WeightDtype) -> usize;

    /// Makes a weight from a matrix on the host, rounding its values to `dtype`.
    fn pack_weight(matrix: HostMatrix, dtype: WeightDtype, device: &Self::Device) -> Self::Weight;

    /// Makes a weight from an f32 master copy on the device, rounding its values to `dtype`.
    fn pack_master_weight(master: Tensor<Self, 2>, dtype: WeightDtype) -> Self::Weight;

    /// Looks up rows of a weight.
    fn packed_embedding(weight: &Self::Weight, rows: &[u32]) -> Tensor<Self, 2>;

    /// Computes `x Wᵀ`.
    fn packed_linear(x: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2>;

    /// Computes `grad W`, the gradient of [`Self::packed_linear`] with respect to its input.
    fn linear_backward_input(grad: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2>;

    /// Computes `x + (delta ⊙ coordinates) basis`, where `delta` has a single row or one for each row of `x`.
    fn svf_residual(
        x: Tensor<Self, 2>,
        coordinates: Tensor<Self, 2>,
        delta: Tensor<Self, 2>,
        basis: &Self::Weight,
    ) -> Tensor<Self, 2>;

    /// Computes `input + a b` in f32, for a `b` that is too small or too short-lived to be worth packing.
    fn addmm(input: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes `input + aᵀ b` in f32. This sum over tokens is how a matrix gets its gradient.
    fn addmm_transposed(input: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes the single row `(a ⊙ b).sum(dim=0)`.
    fn mul_sum_rows(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes one output row from every `top_k` entries of `routed`, as their weighted sum.
    fn moe_combine(tensors: &[Tensor<Self, 2>], routed: &[RoutedRow], top_k: usize) -> Tensor<Self, 2>;

    /// Computes the gradient of [`Self::moe_combine`] with respect to the weights, as `[num_tokens, top_k]`.
    fn moe_combine_backward(
        tensors: &[Tensor<Self, 2>],
        routed: &[RoutedRow],
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2>;

    /// Adds the single row `bias` to each row of `x`.
    fn add_bias(x: Tensor<Self, 2>, bias: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Subtracts from each row its mean. LayerNorm is this followed by [`Self::rms_norm`].
    fn subtract_mean(x: Tensor<Self, 2>) -> Tensor<Self, 2>;

    fn rms_norm(x: Tensor<Self, 2>, weight: Tensor<Self, 2>, eps: f32) -> Tensor<Self, 2>;

    /// Computes the gradient of [`Self::rms_norm`] with respect to `x`.
    fn rms_norm_backward(
        x: Tensor<Self, 2>,
        weight: Tensor<Self, 2>,
        eps: f32,
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2>;

    fn activation(x: Tensor<Self, 2>, activation: Activation) -> Tensor<Self, 2>;

    fn activation_backward(x: Tensor<Self, 2>, activation: Activation, grad: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes `silu(gate) ⊙ up`.
    fn swiglu(gate: Tensor<Self, 2>, up: Tensor<Self, 2>) -> Tensor<Self, 2>;

    fn swiglu_backward(gate: Tensor<Self, 2>, up: Tensor<Self, 2>, grad: Tensor<Self, 2>) -> SwigluGrads<Self>;

    /// Applies the half-split rotary embedding to the first `rotary_dim` columns of each head. `cos` and `sin` are
    /// `[num_tokens, rotary_dim / 2]`.
    fn rope(x: Tensor<Self, 2>, head_dim: usize, cos: Tensor<Self, 2>, sin: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes the log-softmax of each row.
    fn log_softmax_rows(logits: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes the log-probability of each row's target column, together with its gradient.
    fn token_log_probs(logits: Tensor<Self, 2>, targets: &[u32]) -> TokenLogProbs<Self>;

    fn exp(x: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Prepares a batch's layout once, for all layers.
    fn attention_plan(layout: &AttentionLayout, heads: HeadConfig, device: &Self::Device) -> Self::AttentionPlan;

    /// Writes keys and values to the KV cache, and then computes causal attention over the last `sliding_window`
    /// positions that each query can see.
    fn paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        kv_cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2>;

    /// Computes the gradients of [`Self::paged_attention`] from an empty cache. The scores are recomputed, not saved.
    fn paged_attention_backward(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        grad: Tensor<Self, 2>,
    ) -> Qkv<Tensor<Self, 2>>;
}
