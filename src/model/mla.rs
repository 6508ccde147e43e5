//! DeepSeek's multi-head latent attention (MLA), expanded to ordinary queries, keys and values.
//!
//! The expansion lets the ordinary kernels and KV cache serve, with two adjustments:
//!
//! - DeepSeek's RoPE pairs neighbouring components, while the kernel pairs the first half of a head's rotary part
//!   with its second half. So each head of queries and keys is put in the order even rotary components, odd rotary
//!   components, and the rest. That changes no attention score.
//! - Values are padded to `head_dim` with repeated columns, whose outputs are dropped after the attention.

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use super::config::MlaConfig;
use super::linear::{Linear, RowAdapters};
use super::norm::Norm;
use crate::backend::{HeadConfig, MaybeAutodiff, Qkv, TransformerOps, index_tensor};

/// The epsilon of `q_a_layernorm` and `kv_a_layernorm`, whatever the config says of the other norms.
pub const MLA_NORM_EPS: f32 = 1e-6;

/// The modules that lead from hidden states to queries, keys and values.
pub(super) struct MlaProjections<B: TransformerOps> {
    pub config: MlaConfig,
    pub query: MlaQuery<B>,
    pub kv_a_proj_with_mqa: Linear<B>,
    pub kv_a_layernorm: Norm<B>,
    pub kv_b_proj: Linear<B>,
}

/// The projection to queries, which is of low rank if the config has a `q_lora_rank`.
#[expect(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(super) enum MlaQuery<B: TransformerOps> {
    Direct { q_proj: Linear<B> },
    LowRank { q_a_proj: Linear<B>, q_a_layernorm: Norm<B>, q_b_proj: Linear<B> },
}

impl<B: TransformerOps> MlaProjections<B> {
    /// Projects `x`, which is `[rows, hidden_size]`.
    pub fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        adapters: &RowAdapters<B>,
        heads: HeadConfig,
    ) -> Qkv<Tensor<T, 2>> {
        let MlaConfig { kv_lora_rank, qk_nope_head_dim: nope_dim, qk_rope_head_dim: rope_dim, v_head_dim, .. } =
            self.config;

        let compressed = self.kv_a_proj_with_mqa.forward(x.clone(), adapters); // [rows, kv_lora_rank + rope_dim]
        let q = self.query.forward(x, adapters); // [rows, num_heads * (nope_dim + rope_dim)]
        let k_rope = compressed.clone().narrow(1, kv_lora_rank, rope_dim); // [rows, rope_dim], for all heads
        let latent = self.kv_a_layernorm.forward(compressed.narrow(1, 0, kv_lora_rank), DType::F32, adapters.active);
        let k_nope_and_v = self.kv_b_proj.forward(latent, adapters); // [rows, num_heads * (nope_dim + v_head_dim)]
        let kv = Tensor::cat(vec![k_rope, k_nope_and_v], 1);

        let mut q_columns = Vec::new();
        let mut k_columns = Vec::new();
        let mut v_columns = Vec::new();
        for head in 0..heads.num_heads {
            let q_nope_start = head * (nope_dim + rope_dim);
            let q_rope_start = q_nope_start + nope_dim;
            q_columns.extend(evens_then_odds(q_rope_start..q_rope_start + rope_dim));
            q_columns.extend(q_nope_start..q_rope_start);

            let k_nope_start = rope_dim + head * (nope_dim + v_head_dim);
            let v_start = k_nope_start + nope_dim;
            k_columns.extend(evens_then_odds(0..rope_dim));
            k_columns.extend(k_nope_start..v_start);
            v_columns.extend((v_start..v_start + v_head_dim).cycle().take(nope_dim + rope_dim));
        }
        Qkv {
            q: select_columns(q, q_columns),
            k: select_columns(kv.clone(), k_columns),
            v: select_columns(kv, v_columns),
        }
    }

    /// Maps the attention's output from `[rows, num_heads * head_dim]` to `[rows, num_heads * v_head_dim]`.
    pub fn drop_value_padding<T: Backend>(&self, attn_output: Tensor<T, 2>, heads: HeadConfig) -> Tensor<T, 2> {
        let head_starts = (0..heads.num_heads).map(|head| head * heads.head_dim);
        select_columns(attn_output, head_starts.flat_map(|start| start..start + self.config.v_head_dim))
    }
}

impl<B: TransformerOps> MlaQuery<B> {
    fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        match self {
            Self::Direct { q_proj } => q_proj.forward(x, adapters),
            Self::LowRank { q_a_proj, q_a_layernorm, q_b_proj } => {
                let latent = q_a_proj.forward(x, adapters); // [rows, q_lora_rank]
                q_b_proj.forward(q_a_layernorm.forward(latent, DType::F32, adapters.active), adapters)
            }
        }
    }
}

/// Returns the first, third, fifth and so on of `columns`, and then the others.
fn evens_then_odds(columns: Range<usize>) -> impl Iterator<Item = usize> {
    columns.clone().step_by(2).chain(columns.skip(1).step_by(2))
}

fn select_columns<T: Backend>(x: Tensor<T, 2>, columns: impl IntoIterator<Item = usize>) -> Tensor<T, 2> {
    let columns: Vec<u32> = columns.into_iter().map(|column| column as u32).collect();
    let columns = index_tensor(&columns, &x.device());
    x.select(1, columns)
}
