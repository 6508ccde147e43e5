//! LFM2's block that stands in for attention: a short causal convolution between two gates.

use burn::tensor::Tensor;

use super::context::ForwardContext;
use super::kv_cache::RecurrentCache;
use super::linear::Linear;
use super::named_param::NamedVector;
use crate::backend::{MaybeAutodiff, TransformerOps, ops};

/// `out_proj(C * conv(B * x))`, where `in_proj` gives `B`, `C` and `x`.
pub(super) struct ShortConv<B: TransformerOps> {
    pub in_proj: Linear<B>,
    pub conv_weight: NamedVector<B>,
    pub conv_bias: Option<NamedVector<B>>,
    pub out_proj: Linear<B>,
}

impl<B: TransformerOps> ShortConv<B> {
    /// Maps `[rows, hidden_size]` to the input of `out_proj`, which has the same shape.
    pub fn forward<T: MaybeAutodiff<B>>(
        &self,
        hidden: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        cache: Option<&mut RecurrentCache<B>>,
    ) -> Tensor<T, 2> {
        let active = ctx.adapters.active;
        let projected = self.in_proj.forward(hidden, &ctx.adapters); // [rows, 3 * hidden_size]
        let [b, c, x] = ops::split_columns::<B, T, 3>(projected, [ctx.config.hidden_size; 3]);

        let weight = self.conv_weight.resolve(active);
        let states = cache.map(|cache| &mut cache.conv_states);
        let mut convolved = ops::causal_conv::<B, T>(b * x, &weight, &ctx.recurrent_plan().conv, states);
        if let Some(bias) = &self.conv_bias {
            convolved = ops::add_bias::<B, T>(convolved, &bias.resolve(active));
        }
        c * convolved
    }
}
