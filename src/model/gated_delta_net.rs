//! Qwen3.5's linear attention: a gated delta net, which keeps a matrix for each head in place of keys and values.

use burn::tensor::activation::{log_sigmoid, sigmoid};
use burn::tensor::{DType, Tensor};

use super::config::GatedDeltaNetConfig;
use super::context::ForwardContext;
use super::kv_cache::RecurrentCache;
use super::linear::{Linear, RowAdapters};
use super::named_param::NamedVector;
use super::norm::Norm;
use crate::backend::{Activation, DeltaRuleInputs, MaybeAutodiff, Param, TransformerOps, ops};

/// What is added to the squared length of a query or a key before it is normalised.
const L2_NORM_EPS: f32 = 1e-6;

pub(super) struct GatedDeltaNet<B: TransformerOps> {
    pub config: GatedDeltaNetConfig,
    pub in_proj_qkv: Linear<B>,
    /// Gives the gate of the output.
    pub in_proj_z: Linear<B>,
    /// Gives the logit of each head's `beta`.
    pub in_proj_b: Linear<B>,
    /// Gives each head's step, which with `dt_bias` and `a_log` makes its decay.
    pub in_proj_a: Linear<B>,
    pub dt_bias: NamedVector<B>,
    pub a_log: NamedVector<B>,
    pub conv_weight: NamedVector<B>,
    pub norm: Norm<B>,
    pub out_proj: Linear<B>,
}

impl<B: TransformerOps> GatedDeltaNet<B> {
    /// Maps `[rows, hidden_size]` to the input of `out_proj`, which is `[rows, num_heads * value_dim]`.
    pub fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        mut cache: Option<&mut RecurrentCache<B>>,
    ) -> Tensor<T, 2> {
        let config = self.config;
        let adapters = &ctx.adapters;
        let plan = ctx.recurrent_plan();

        let qkv = self.in_proj_qkv.forward(x.clone(), adapters); // [rows, conv_size]
        let conv_weight = self.conv_weight.resolve(adapters.active);
        let conv_states = cache.as_mut().map(|cache| &mut cache.conv_states);
        let qkv = ops::causal_conv::<B, T>(qkv, &conv_weight, &plan.conv, conv_states);
        let qkv = ops::activation::<B, T>(qkv, Activation::Silu);
        let [q, k, v] = ops::split_columns::<B, T, 3>(qkv, [config.key_size(), config.key_size(), config.value_size()]);

        let inputs = DeltaRuleInputs {
            q: self.normalize_and_repeat(q, (config.heads.key_dim as f32).sqrt().recip()),
            k: self.normalize_and_repeat(k, 1.0),
            v,
            log_decay: self.log_decay(x.clone(), adapters),
            beta: sigmoid(self.in_proj_b.forward(x.clone(), adapters)),
        };
        let delta_states = cache.map(|cache| &mut cache.delta_states);
        let output = ops::gated_delta_rule::<B, T>(inputs, config.heads, &plan.runs, delta_states);
        let normed = self.norm.forward(output, DType::F32, adapters.active);
        ops::swiglu::<B, T>(self.in_proj_z.forward(x, adapters), normed)
    }

    /// Returns `-exp(A_log) * softplus(a + dt_bias)`, `[rows, num_heads]`.
    fn log_decay<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        let step = ops::add_bias::<B, T>(self.in_proj_a.forward(x, adapters), &self.dt_bias.resolve(adapters.active));
        // This is minus the softplus, and cannot overflow.
        log_sigmoid(step.neg()) * T::parameter(&self.a_log.resolve(adapters.active)).exp()
    }

    /// Scales each head of queries or keys to this `length`, and repeats it for the value heads that share it.
    fn normalize_and_repeat<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, length: f32) -> Tensor<T, 2> {
        let GatedDeltaNetConfig { heads, num_key_heads, .. } = self.config;
        let key_dim = heads.key_dim;
        // RMSNorm gives a length of √key_dim.
        let weight = Tensor::full([1, key_dim], length / (key_dim as f32).sqrt(), &self.a_log.base.device());
        let normed = ops::rms_norm::<B, T>(x, &Param::frozen(weight), L2_NORM_EPS / key_dim as f32, DType::F32);
        if num_key_heads == heads.num_heads {
            return normed;
        }
        let [rows, _] = normed.dims();
        let copies = vec![normed.reshape([rows * num_key_heads, key_dim]); heads.num_heads / num_key_heads];
        Tensor::cat(copies, 1).reshape([rows, heads.num_heads * key_dim])
    }
}
