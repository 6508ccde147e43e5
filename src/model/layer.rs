//! One layer of the decoder: attention or a recurrent block, and then an MLP. Each has its norms and a residual connection.

use burn::tensor::{DType, Tensor};

use super::attention::Attention;
use super::context::ForwardContext;
use super::gated_delta_net::GatedDeltaNet;
use super::kv_cache::{LayerCache, RecurrentCache};
use super::linear::{Linear, RowAdapters};
use super::mlp::DenseMlp;
use super::moe::SparseMoe;
use super::norm::Norm;
use super::short_conv::ShortConv;
use crate::backend::{Activation, MaybeAutodiff, Qkv, TransformerOps, ops};

pub(super) struct DecoderLayer<B: TransformerOps> {
    /// The layer's index in the whole model, even if this rank holds only some layers.
    pub index: usize,
    pub mixer: TokenMixer<B>,
    pub mixer_norms: BlockNorms<B>,
    pub mlp: Mlp<B>,
    pub mlp_norms: BlockNorms<B>,
}

/// The block of a layer that passes information between tokens.
pub(super) enum TokenMixer<B: TransformerOps> {
    Attention(Attention<B>),
    ShortConv(ShortConv<B>),
    GatedDeltaNet(GatedDeltaNet<B>),
}

/// The norms of a block's input and of its output. Llama has only the first, OLMo 2 only the second, and Gemma both.
pub(super) struct BlockNorms<B: TransformerOps> {
    pub before: Option<Norm<B>>,
    pub after: Option<Norm<B>>,
}

/// The feed-forward block of a layer.
#[expect(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(super) enum Mlp<B: TransformerOps> {
    Dense(DenseMlp<B>),
    Sparse(SparseMoe<B>),
}

impl<B: TransformerOps> DecoderLayer<B> {
    /// Runs the layer on a batch that holds its whole context, with no KV cache. This is the path of training.
    pub fn forward<T: MaybeAutodiff<B>>(&self, hidden: Tensor<T, 2>, ctx: &ForwardContext<B>) -> Tensor<T, 2> {
        self.forward_with(hidden, ctx, |attention, qkv| attention.attend(qkv, ctx), None)
    }

    /// Runs the layer on a batch that continues those in `cache`, and adds the batch to it. Without a cache, the batch
    /// must hold its whole context.
    pub fn forward_cached(
        &self,
        hidden: Tensor<B, 2>,
        ctx: &ForwardContext<B>,
        cache: Option<&mut LayerCache<B>>,
    ) -> Tensor<B, 2> {
        let mut for_this_batch = B::LayerKvCache::default();
        let (kv_cache, recurrent) = match cache {
            Some(cache) => (&mut cache.keys_and_values, Some(&mut cache.recurrent)),
            None => (&mut for_this_batch, None),
        };
        self.forward_with::<B>(hidden, ctx, |attention, qkv| attention.attend_cached(qkv, ctx, kv_cache), recurrent)
    }

    /// Maps `[rows, hidden_size]` to the same shape. The last layer returns only `[output_rows, hidden_size]`.
    fn forward_with<T: MaybeAutodiff<B>>(
        &self,
        mut hidden: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        attention_fn: impl FnOnce(&Attention<B>, Qkv<Tensor<T, 2>>) -> Tensor<T, 2>,
        recurrent_cache: Option<&mut RecurrentCache<B>>,
    ) -> Tensor<T, 2> {
        let config = ctx.config;
        let mut adapters = &ctx.adapters;

        let normed = self.mixer_norms.input(hidden.clone(), self.mixer.input_dtype(ctx), ctx);
        let mut mixed = match &self.mixer {
            TokenMixer::Attention(attention) => attention.forward(normed, ctx, |qkv| attention_fn(attention, qkv)),
            TokenMixer::ShortConv(conv) => conv.forward(normed, ctx, recurrent_cache),
            TokenMixer::GatedDeltaNet(net) => net.forward(normed, ctx, recurrent_cache),
        };

        // After the last mixer no row needs another, so only the output rows go on. The exception is the
        // load-balancing loss, for which the router must see every row.
        let is_last = self.index + 1 == config.num_layers();
        if is_last && ctx.aux_loss.is_none() {
            hidden = ctx.select_output_rows(hidden);
            mixed = ctx.select_output_rows(mixed);
            adapters = &ctx.output_adapters;
        }

        let mixer_output = self.mixer.output_projection().forward(mixed, adapters); // [rows, hidden_size]
        let residual = self.mixer_norms.add_output(mixer_output, hidden.clone(), ctx);

        let mlp_input = if config.parallel_residual { hidden } else { residual.clone() };
        let normed = self.mlp_norms.input(mlp_input, self.mlp.input_dtype(ctx), ctx);
        let mlp_output = self.mlp.forward(normed, ctx, adapters); // [rows, hidden_size]
        let output = self.mlp_norms.add_output(mlp_output, residual, ctx);

        if is_last && ctx.aux_loss.is_some() { ctx.select_output_rows(output) } else { output }
    }
}

impl<B: TransformerOps> BlockNorms<B> {
    /// Returns the block's input, in `dtype` if there is a norm and else in f32.
    fn input<T: MaybeAutodiff<B>>(&self, hidden: Tensor<T, 2>, dtype: DType, ctx: &ForwardContext<B>) -> Tensor<T, 2> {
        match &self.before {
            Some(norm) => norm.forward(hidden, dtype, ctx.adapters.active),
            None => hidden,
        }
    }

    /// Adds the block's `output` to the residual stream.
    fn add_output<T: MaybeAutodiff<B>>(
        &self,
        mut output: Tensor<T, 2>,
        residual: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
    ) -> Tensor<T, 2> {
        if let Some(norm) = &self.after {
            output = norm.forward(output, DType::F32, ctx.adapters.active);
        }
        ops::add_residual::<B, T>(ops::scale::<B, T>(output, ctx.config.multipliers.residual), residual)
    }
}

impl<B: TransformerOps> TokenMixer<B> {
    fn input_dtype(&self, ctx: &ForwardContext<B>) -> DType {
        match self {
            Self::Attention(attention) => attention.input_dtype(ctx),
            Self::ShortConv(_) | Self::GatedDeltaNet(_) => DType::F32,
        }
    }

    /// The layer applies this itself, after it has dropped any rows that are no longer needed.
    fn output_projection(&self) -> &Linear<B> {
        match self {
            Self::Attention(attention) => &attention.o_proj,
            Self::ShortConv(conv) => &conv.out_proj,
            Self::GatedDeltaNet(net) => &net.out_proj,
        }
    }
}

impl<B: TransformerOps> Mlp<B> {
    /// Returns the dtype that the block works in. A router needs f32, and so do Burn's own operations.
    fn input_dtype(&self, ctx: &ForwardContext<B>) -> DType {
        match self {
            Self::Dense(DenseMlp::Gated(mlp)) if mlp.activation == Activation::Silu => ctx.activation_dtype,
            Self::Dense(_) | Self::Sparse(_) => DType::F32,
        }
    }

    fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        adapters: &RowAdapters<B>,
    ) -> Tensor<T, 2> {
        match self {
            Self::Dense(mlp) => mlp.forward(x, adapters),
            Self::Sparse(moe) => moe.forward(x, ctx, adapters),
        }
    }
}
