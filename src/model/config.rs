//! Everything about a model that is not a weight. `families` reads it from a `config.json`.

use burn::tensor::DType;

use super::cache_spec::CacheSpec;
use super::multimodal::Multimodal;
use super::rope::Rope;
use super::router::RouterConfig;
use super::weight_names::{MlpNames, MoeNames, WeightNames};
use crate::backend::{Activation, DeltaRuleHeads, HeadConfig};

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
    /// One entry for each layer.
    pub layer_types: Vec<LayerType>,
    /// The rotary position embedding, if the model has one.
    pub rope: Option<Rope>,
    /// That of the layers with a sliding window, if it is another.
    pub sliding_rope: Option<Rope>,
    /// The activation of a dense MLP. Experts always use SiLU.
    pub activation: Activation,
    /// Whether the MLP reads the layer's input, as in GPT-NeoX, and not the residual stream after attention.
    pub parallel_residual: bool,
    /// The standard deviation of randomly initialised weights.
    pub initializer_range: f32,
    pub norm_eps: f32,
    pub biases: Biases,
    pub qk_norm: Option<QkNorm>,
    /// Queries, keys and values are clamped to within this distance of 0.
    pub clip_qkv: Option<f32>,
    /// Whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's output.
    pub attn_output_gate: bool,
    /// Attention scores `x` become `cap tanh(x / cap)`.
    pub attn_logit_softcapping: Option<f32>,
    /// The same cap for the logits.
    pub final_logit_softcapping: Option<f32>,
    pub mla: Option<MlaConfig>,
    pub moe: Option<MoeConfig>,
    pub multipliers: Multipliers,
    pub tie_word_embeddings: bool,
    /// The longest sequence in tokens, with any lengthening by RoPE scaling.
    pub max_position_embeddings: usize,
    /// The end tokens that the config files name. Opening a model adds the tokenizer's, and the one with which its
    /// chat template closes a reply.
    pub eos_token_ids: Vec<u32>,
    /// Set if this is the text tower of a multimodal checkpoint.
    pub multimodal: Option<&'static Multimodal>,
}

/// How a layer passes information from one token to later ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LayerType {
    Attention {
        /// How many positions a query sees, or `None` if it sees all up to its own. A model has only one such size.
        sliding_window: Option<usize>,
        /// Whether the layer applies the model's RoPE, if the model has one.
        has_rope: bool,
    },
    /// LFM2's gated convolution.
    ShortConv { kernel_size: usize, has_bias: bool },
    /// Qwen3.5's linear attention.
    GatedDeltaNet(GatedDeltaNetConfig),
}

impl LayerType {
    pub const FULL_ATTENTION: Self = Self::attention(None);

    pub const fn attention(sliding_window: Option<usize>) -> Self {
        Self::Attention { sliding_window, has_rope: true }
    }

    pub fn is_attention(self) -> bool {
        matches!(self, Self::Attention { .. })
    }

    pub fn sliding_window(self) -> Option<usize> {
        if let Self::Attention { sliding_window, .. } = self { sliding_window } else { None }
    }
}

/// The sizes of a gated delta net.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GatedDeltaNetConfig {
    /// The heads of the values. Consecutive ones may share their query and key.
    pub heads: DeltaRuleHeads,
    pub num_key_heads: usize,
    pub kernel_size: usize,
}

impl GatedDeltaNetConfig {
    /// Returns the width of all keys together, and of all queries.
    pub fn key_size(&self) -> usize {
        self.num_key_heads * self.heads.key_dim
    }

    pub fn value_size(&self) -> usize {
        self.heads.num_heads * self.heads.value_dim
    }

    /// Returns the channels of the convolution, which runs over queries, keys and values.
    pub fn conv_size(&self) -> usize {
        2 * self.key_size() + self.value_size()
    }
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
        self.layer_types.len()
    }

    /// Returns the window of the layers that have one.
    pub fn sliding_window(&self) -> Option<usize> {
        self.layer_types.iter().find_map(|layer_type| layer_type.sliding_window())
    }

    /// Returns the kernel size of the recurrent layers' convolutions, or `None` if all layers are attention.
    pub fn conv_kernel_size(&self) -> Option<usize> {
        self.layer_types.iter().find_map(|layer_type| match *layer_type {
            LayerType::Attention { .. } => None,
            LayerType::ShortConv { kernel_size, .. } => Some(kernel_size),
            LayerType::GatedDeltaNet(net) => Some(net.kernel_size),
        })
    }

    pub fn cache_spec(&self) -> CacheSpec {
        CacheSpec {
            sliding_window: self.sliding_window(),
            has_recurrent_state: self.conv_kernel_size().is_some(),
            long_rope_threshold: self.rope.as_ref().and_then(|rope| Some(rope.long.as_ref()?.threshold)),
        }
    }

    /// Returns the width of all that a layer projects its input to before its MLP, in the layer where that is widest.
    pub fn max_projection_size(&self) -> usize {
        let HeadConfig { num_heads, num_kv_heads, head_dim } = self.heads;
        let num_gates = if self.attn_output_gate { num_heads } else { 0 };
        let size_in_layer = |layer_type: &LayerType| match layer_type {
            LayerType::Attention { .. } => (num_heads + num_gates + 2 * num_kv_heads) * head_dim,
            LayerType::ShortConv { .. } => 3 * self.hidden_size,
            LayerType::GatedDeltaNet(net) => net.conv_size() + net.value_size(),
        };
        self.layer_types.iter().map(size_in_layer).max().unwrap_or(0)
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
        let mut size = self.max_projection_size().max(self.hidden_size);
        if self.moe.as_ref().is_none_or(|moe| moe.layers.len() < self.num_layers()) {
            let is_fused = matches!(self.weight_names.mlp, MlpNames::FusedGated { .. });
            size = size.max(if is_fused { 2 * self.intermediate_size } else { self.intermediate_size });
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
        let attention_layers = self.layer_types.iter().filter(|layer| layer.is_attention());
        2.0 * attention_layers.count() as f64 * self.key_bytes(dtype)
    }

    /// Returns the bytes of one sequence's state in all recurrent layers together.
    pub fn recurrent_state_bytes(&self) -> f64 {
        let values_in_layer = |layer_type: &LayerType| match *layer_type {
            LayerType::Attention { .. } => 0.0,
            LayerType::ShortConv { kernel_size, .. } => ((kernel_size - 1) * self.hidden_size) as f64,
            LayerType::GatedDeltaNet(net) => ((net.kernel_size - 1) * net.conv_size() + net.heads.state_size()) as f64,
        };
        self.layer_types.iter().map(values_in_layer).sum::<f64>() * size_of::<f32>() as f64
    }

    /// Returns the bytes of one token's logits.
    pub fn logit_bytes_per_token(&self) -> f64 {
        (self.vocab_size * size_of::<f32>()) as f64
    }
}
