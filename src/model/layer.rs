//! One layer of the decoder: attention and then an MLP, each behind a norm and within a residual connection.

use burn::tensor::{DType, Tensor};

use super::attention::Attention;
use super::context::ForwardContext;
use super::linear::RowAdapters;
use super::mlp::{GatedMlp, PlainMlp};
use super::moe::SparseMoe;
use super::norm::Norm;
use crate::backend::{MaybeAutodiff, Qkv, TransformerOps, ops};

pub(super) struct DecoderLayer<B: TransformerOps> {
    /// The layer's index in the whole model, even if this rank holds only some layers.
    pub index: usize,
    pub input_layernorm: Norm<B>,
    pub self_attn: Attention<B>,
    pub post_attention_layernorm: Norm<B>,
    pub mlp: Mlp<B>,
}

/// The feed-forward block of a layer.
#[expect(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(super) enum Mlp<B: TransformerOps> {
    Gated(GatedMlp<B>),
    Plain(PlainMlp<B>),
    Sparse(SparseMoe<B>),
}

impl<B: TransformerOps> DecoderLayer<B> {
    /// Runs the layer on a batch that holds its whole context, with no KV cache. This is the path of training.
    pub fn forward<T: MaybeAutodiff<B>>(&self, hidden: Tensor<T, 2>, ctx: &ForwardContext<B>) -> Tensor<T, 2> {
        self.forward_with(hidden, ctx, |qkv| self.self_attn.attend(qkv, ctx))
    }

    /// Runs the layer on a batch that continues those in `kv_cache`, and adds the batch's keys and values to it.
    pub fn forward_cached(
        &self,
        hidden: Tensor<B, 2>,
        ctx: &ForwardContext<B>,
        kv_cache: &mut B::LayerKvCache,
    ) -> Tensor<B, 2> {
        self.forward_with::<B>(hidden, ctx, |qkv| self.self_attn.attend_cached(qkv, ctx, kv_cache))
    }

    /// Maps `[rows, hidden_size]` to the same shape. The last layer returns only `[output_rows, hidden_size]`.
    fn forward_with<T: MaybeAutodiff<B>>(
        &self,
        mut hidden: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        attention_fn: impl FnOnce(Qkv<Tensor<T, 2>>) -> Tensor<T, 2>,
    ) -> Tensor<T, 2> {
        let config = ctx.config;
        let mut adapters = &ctx.adapters;
        let add_residual = |block_output, residual| {
            ops::add_residual::<B, T>(ops::scale::<B, T>(block_output, config.multipliers.residual), residual)
        };

        let normed = self.input_layernorm.forward(hidden.clone(), self.self_attn.input_dtype(ctx), adapters.active);
        let mut attn_output = self.self_attn.forward(normed, ctx, attention_fn); // [rows, num_heads * v_head_dim]

        // After the last attention no row needs another, so only the output rows go on. The exception is the
        // load-balancing loss, for which the router must see every row.
        let is_last = self.index + 1 == config.num_layers();
        if is_last && ctx.aux_loss.is_none() {
            hidden = ctx.select_output_rows(hidden);
            attn_output = ctx.select_output_rows(attn_output);
            adapters = &ctx.output_adapters;
        }

        let attn_output = self.self_attn.o_proj.forward(attn_output, adapters); // [rows, hidden_size]
        let residual = add_residual(attn_output, hidden.clone());

        let mlp_input = if config.parallel_residual { hidden } else { residual.clone() };
        let normed = self.post_attention_layernorm.forward(mlp_input, self.mlp.input_dtype(ctx), adapters.active);
        let mlp_output = self.mlp.forward(normed, ctx, adapters); // [rows, hidden_size]
        let output = add_residual(mlp_output, residual);

        if is_last && ctx.aux_loss.is_some() { ctx.select_output_rows(output) } else { output }
    }
}

impl<B: TransformerOps> Mlp<B> {
    /// Returns the dtype that the block works in. A router needs f32, and so do Burn's operations in a plain MLP.
    fn input_dtype(&self, ctx: &ForwardContext<B>) -> DType {
        match self {
            Self::Gated(_) => ctx.activation_dtype,
            Self::Plain(_) | Self::Sparse(_) => DType::F32,
        }
    }

    fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        adapters: &RowAdapters<B>,
    ) -> Tensor<T, 2> {
        match self {
            Self::Gated(mlp) => mlp.forward(x, adapters),
            Self::Plain(mlp) => mlp.forward(x, adapters),
            Self::Sparse(moe) => moe.forward(x, ctx, adapters),
        }
    }
}
