//! Everything about a model that is not a weight. `families` reads it from a `config.json`.

use burn::tensor::DType;

use super::rope::Rope;
use super::router::RouterConfig;
use super::weight_names::{MoeNames, WeightNames};
use crate::backend::{Activation, HeadConfig};

/// The sizes and options of a decoder, under the names that `transformers` gives them where it has one.
#[derive(Debug, Clone)]
pub struct ModelConfig {
    /// The `model_type` of `config.json`, such as `llama`.
    pub model_type: String,
    pub weight_names: &'static WeightNames,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The inner size of a dense MLP.
    pub intermediate_size: usize,
    pub heads: HeadConfig,
    /// One entry for each layer: how many positions its attention sees, or `None` if it sees all.
    pub sliding_windows: Vec<Option<usize>>,
    /// The rotary position embedding, or `None` for a model with learned positions.
    pub rope: Option<Rope>,
    /// The activation of a plain MLP, or `None` for a model with gated MLPs, which always use SiLU.
    pub activation: Option<Activation>,
    /// Whether the MLP reads the layer's input, as in GPT-NeoX, and not the residual stream after attention.
    pub parallel_residual: bool,
    /// The standard deviation of randomly initialised weights.
    pub initializer_range: f32,
    pub norm_eps: f32,
    pub biases: Biases,
    pub qk_norm: Option<QkNorm>,
    /// Queries, keys and values are clamped to within this distance of 0.
    pub clip_qkv: Option<f32>,
    pub mla: Option<MlaConfig>,
    pub moe: Option<MoeConfig>,
    pub multipliers: Multipliers,
    pub tie_word_embeddings: bool,
    /// The longest sequence in tokens, with any lengthening by RoPE scaling.
    pub max_position_embeddings: usize,
    /// The end tokens that the config files name. Opening a model adds the tokenizer's, and the one with which its
    /// chat template closes a reply.
    pub eos_token_ids: Vec<u32>,
}

/// Which linear layers have a bias.
#[derive(Debug, Clone, Copy)]
pub struct Biases {
    pub qkv: bool,
    pub o_proj: bool,
    pub mlp: bool,
}

/// The span over which `q_norm` and `k_norm` normalise queries and keys.
#[derive(Debug, Clone, Copy)]
pub enum QkNorm {
    /// Each head is normalised on its own, as in Qwen3.
    PerHead,
    /// All heads of a token are normalised together, as in OLMoE.
    AcrossHeads,
}

/// The sizes of DeepSeek's multi-head latent attention (MLA), whose keys and values come from one low-rank vector.
///
/// The head dimension of queries and keys is `qk_nope_head_dim + qk_rope_head_dim`.
#[derive(Debug, Clone, Copy)]
pub struct MlaConfig {
    pub kv_lora_rank: usize,
    /// The rank of the queries, if they come from a low-rank vector too.
    pub q_lora_rank: Option<usize>,
    /// The components of a head that RoPE leaves alone.
    pub qk_nope_head_dim: usize,
    /// The components of a head that RoPE rotates. All heads share this part of their keys.
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
}

/// The sizes of a mixture of experts, which are the same in all sparse layers of a model.
#[derive(Debug, Clone)]
pub struct MoeConfig {
    /// The indices of the sparse layers, in ascending order. The other layers have a dense MLP.
    pub layers: Vec<usize>,
    pub names: &'static MoeNames,
    /// The inner size of each routed expert.
    pub intermediate_size: usize,
    /// The inner size of the shared expert, which every token goes through, if there is one.
    pub shared_intermediate_size: Option<usize>,
    pub router: RouterConfig,
}

/// Constant factors within the forward pass, as Granite has them. In most families all are 1.
#[derive(Debug, Clone, Copy)]
pub struct Multipliers {
    pub embedding: f32,
    /// Multiplies the attention scores, on top of the usual `1 / √head_dim`.
    pub attention: f32,
    /// Multiplies what the attention and the MLP add to the residual stream.
    pub residual: f32,
    pub logits: f32,
}

impl ModelConfig {
    pub fn num_layers(&self) -> usize {
        self.sliding_windows.len()
    }

    /// Returns the mixture of experts of a sparse layer, or `None` for a layer with a dense MLP.
    pub fn moe_at(&self, layer: usize) -> Option<&MoeConfig> {
        self.moe.as_ref().filter(|moe| moe.layers.binary_search(&layer).is_ok())
    }

    /// Adds an end token, unless it is known already or lies outside the vocabulary.
    pub fn add_eos_token(&mut self, token: u32) {
        if (token as usize) < self.vocab_size && !self.eos_token_ids.contains(&token) {
            self.eos_token_ids.push(token);
        }
    }

    /// Returns the largest inner size of the MLPs that one token goes through in a layer, for estimates of memory.
    ///
    /// In a sparse layer, that is the sum over the token's experts, with an allowance for the copy of the token that
    /// each of them gets.
    pub fn active_intermediate_size(&self) -> usize {
        let size_in_layer = |layer| match self.moe_at(layer) {
            Some(moe) => {
                let routed = moe.router.top_k * (moe.intermediate_size + self.hidden_size / 2);
                routed + moe.shared_intermediate_size.unwrap_or(0)
            }
            None => self.intermediate_size,
        };
        (0..self.num_layers()).map(size_in_layer).max().unwrap_or(0)
    }

    /// Returns the width of the widest activation within a layer. The copies that a token's experts get count as one.
    pub fn max_activation_size(&self) -> usize {
        let qkv_size = (self.heads.num_heads + 2 * self.heads.num_kv_heads) * self.heads.head_dim;
        let mut size = qkv_size.max(self.hidden_size);
        if self.moe.as_ref().is_none_or(|moe| moe.layers.len() < self.num_layers()) {
            size = size.max(self.intermediate_size);
        }
        if let Some(moe) = &self.moe {
            let routed = moe.router.top_k * moe.intermediate_size.max(self.hidden_size);
            size = size.max(routed).max(moe.shared_intermediate_size.unwrap_or(0));
        }
        size
    }

    /// Returns the bytes that one token's key, or its value, takes in one layer of a KV cache of `dtype`.
    pub fn key_bytes(&self, dtype: DType) -> f64 {
        (self.heads.num_kv_heads * self.heads.head_dim * dtype.size()) as f64
    }

    /// Returns the bytes that the keys and values of one token take in a KV cache of `dtype`, in all layers together.
    pub fn kv_cache_bytes_per_token(&self, dtype: DType) -> f64 {
        2.0 * self.num_layers() as f64 * self.key_bytes(dtype)
    }

    /// Returns the bytes of one token's logits.
    pub fn logit_bytes_per_token(&self) -> f64 {
        (self.vocab_size * size_of::<f32>()) as f64
    }
}
