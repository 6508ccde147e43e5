//! Causal self-attention, with grouped queries, RoPE and sliding windows.

use std::sync::Arc;

use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Tensor};

use super::context::ForwardContext;
use super::linear::Linear;
use super::mla::MlaProjections;
use super::norm::Norm;
use super::sharding::HeadShard;
use super::weight_names::FusedQkvLayout;
use crate::backend::{CosSin, HeadConfig, MaybeAutodiff, Qkv, TransformerOps, all_gather_columns, ops};

/// The attention block of a decoder layer.
pub(super) struct Attention<B: TransformerOps> {
    pub qkv: QkvProjections<B>,
    pub o_proj: Linear<B>,
    /// How many positions a query sees, or `None` if it sees all up to its own.
    pub sliding_window: Option<usize>,
    pub has_rope: bool,
}

/// The ways in which the families get from hidden states to queries, keys and values.
#[expect(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(super) enum QkvProjections<B: TransformerOps> {
    /// Llama and its kin have a matrix for each, and some of them normalise queries and keys.
    Separate {
        q_proj: Linear<B>,
        k_proj: Linear<B>,
        v_proj: Linear<B>,
        q_norm: Option<Norm<B>>,
        k_norm: Option<Norm<B>>,
    },
    /// GPT-2, GPT-NeoX and Phi-3 have one matrix for all three.
    Fused { qkv_proj: Linear<B>, layout: FusedQkvLayout },
    /// DeepSeek has multi-head latent attention.
    Latent(MlaProjections<B>),
}

impl<B: TransformerOps> Attention<B> {
    /// Returns the dtype that the projections work in. Those whose outputs Burn's operations rearrange need f32.
    pub fn input_dtype(&self, ctx: &ForwardContext<B>) -> DType {
        match self.qkv {
            QkvProjections::Separate { .. } if !ctx.config.attn_output_gate => ctx.activation_dtype,
            QkvProjections::Separate { .. } | QkvProjections::Fused { .. } | QkvProjections::Latent(_) => DType::F32,
        }
    }

    /// Maps `[rows, hidden_size]` to the input of `o_proj`, which is `[rows, num_heads * v_head_dim]`.
    ///
    /// `attention_fn` is [`Self::attend`] or [`Self::attend_cached`].
    pub fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        attention_fn: impl FnOnce(Qkv<Tensor<T, 2>>) -> Tensor<T, 2>,
    ) -> Tensor<T, 2> {
        let config = ctx.config;
        let Projected { mut qkv, output_gate } = self.qkv.forward(x, ctx);
        if let Some(clip) = config.clip_qkv {
            qkv = qkv.map(|x| ops::to_f32::<B, T>(x).clamp(-clip, clip));
        }
        qkv.q = ops::scale::<B, T>(qkv.q, config.multipliers.attention);

        let mut attn_output = attention_fn(qkv); // [rows, num_heads * head_dim]
        if let Some(gate) = output_gate {
            attn_output = ops::to_f32::<B, T>(attn_output) * sigmoid(gate);
        }
        match &self.qkv {
            QkvProjections::Latent(mla) => mla.drop_value_padding(ops::to_f32::<B, T>(attn_output), config.heads),
            QkvProjections::Separate { .. } | QkvProjections::Fused { .. } => attn_output,
        }
    }

    /// Applies RoPE, and computes `softmax(q kᵀ / √head_dim) v` within a batch that holds its whole context. It is
    /// differentiable, and needs a model whose heads are not divided among ranks.
    pub fn attend<T: MaybeAutodiff<B>>(&self, mut qkv: Qkv<Tensor<T, 2>>, ctx: &ForwardContext<B>) -> Tensor<T, 2> {
        if let Some(CosSin { cos, sin }) = self.cos_sin(ctx) {
            qkv.q = ops::rope::<B, T>(qkv.q, ctx.config.heads.head_dim, cos, sin);
            qkv.k = ops::rope::<B, T>(qkv.k, ctx.config.heads.head_dim, cos, sin);
        }
        ops::attention::<B, T>(qkv, self.plan(ctx), self.sliding_window)
    }

    /// Applies RoPE, writes the batch's keys and values to `kv_cache`, and attends to them and to those of earlier
    /// batches.
    ///
    /// Under tensor parallelism each rank attends with its own heads and caches only those.
    pub fn attend_cached(
        &self,
        qkv: Qkv<Tensor<B, 2>>,
        ctx: &ForwardContext<B>,
        kv_cache: &mut B::LayerKvCache,
    ) -> Tensor<B, 2> {
        let plan = self.plan(ctx);
        let head_dim = ctx.config.heads.head_dim;
        let mut attend = |qkv| match self.cos_sin(ctx) {
            Some(cos_sin) => B::rope_and_paged_attention(qkv, head_dim, cos_sin, plan, self.sliding_window, kv_cache),
            None => B::paged_attention(qkv, plan, self.sliding_window, kv_cache),
        };
        let Some(shard) = HeadShard::new(ctx.config.heads, ctx.tensor_parallel) else {
            return attend(qkv);
        };
        let qkv = qkv.map(ops::to_f32::<B, B>);
        let q_columns = shard.query_columns();
        let kv_columns = shard.kv_columns();
        let q = qkv.q.narrow(1, q_columns.start, q_columns.len());
        let k = qkv.k.narrow(1, kv_columns.start, kv_columns.len());
        let v = qkv.v.narrow(1, kv_columns.start, kv_columns.len());
        all_gather_columns(attend(Qkv { q, k, v }), ctx.tensor_parallel)
    }

    fn cos_sin<'c>(&self, ctx: &'c ForwardContext<B>) -> Option<&'c CosSin<B>> {
        let sliding = ctx.sliding_cos_sin.as_ref().filter(|_| self.sliding_window.is_some());
        sliding.or(ctx.cos_sin.as_ref()).filter(|_| self.has_rope)
    }

    fn plan<'c>(&self, ctx: &'c ForwardContext<B>) -> &'c Arc<B::AttentionPlan> {
        ctx.sliding_attention_plan.as_ref().filter(|_| self.sliding_window.is_some()).unwrap_or(&ctx.attention_plan)
    }
}

/// What the projections of attention give.
struct Projected<T> {
    qkv: Qkv<T>,
    /// `[rows, num_heads * head_dim]`, in a model whose attention has a gate.
    output_gate: Option<T>,
}

impl<B: TransformerOps> QkvProjections<B> {
    /// Projects `x`, which is `[rows, hidden_size]`.
    fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, ctx: &ForwardContext<B>) -> Projected<Tensor<T, 2>> {
        let adapters = &ctx.adapters;
        let heads = ctx.config.heads;
        let mut output_gate = None;
        let qkv = match self {
            Self::Separate { q_proj, k_proj, v_proj, q_norm, k_norm } => {
                let mut q = q_proj.forward(x.clone(), adapters);
                if ctx.config.attn_output_gate {
                    let [queries, gate] = split_each_head::<B, T, 2>(q, heads);
                    q = queries;
                    output_gate = Some(gate);
                }
                if let Some(q_norm) = q_norm {
                    q = q_norm.forward(q, ctx.activation_dtype, adapters.active);
                }
                let mut k = k_proj.forward(x.clone(), adapters);
                if let Some(k_norm) = k_norm {
                    k = k_norm.forward(k, ctx.activation_dtype, adapters.active);
                }
                let v = v_proj.forward(x, adapters);
                Qkv { q, k, v }
            }
            Self::Fused { qkv_proj, layout } => {
                let qkv = qkv_proj.forward(x, adapters);
                let q_size = heads.num_heads * heads.head_dim;
                let kv_size = heads.num_kv_heads * heads.head_dim;
                let [q, k, v] = match layout {
                    FusedQkvLayout::Concatenated => ops::split_columns::<B, T, 3>(qkv, [q_size, kv_size, kv_size]),
                    FusedQkvLayout::InterleavedHeads => split_each_head::<B, T, 3>(qkv, heads),
                };
                Qkv { q, k, v }
            }
            Self::Latent(mla) => mla.forward(x, adapters, heads),
        };
        Projected { qkv, output_gate }
    }
}

/// Splits `[rows, num_heads * N * head_dim]`, in which each head has `N` vectors, into `[rows, num_heads * head_dim]` each.
fn split_each_head<B: TransformerOps, T: MaybeAutodiff<B>, const N: usize>(
    x: Tensor<T, 2>,
    heads: HeadConfig,
) -> [Tensor<T, 2>; N] {
    let HeadConfig { num_heads, head_dim, .. } = heads;
    let [rows, _] = x.dims();
    let parts = ops::split_columns::<B, T, N>(x.reshape([rows * num_heads, N * head_dim]), [head_dim; N]);
    parts.map(|part| part.reshape([rows, num_heads * head_dim]))
}
