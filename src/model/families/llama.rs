//! Llama, and the dense families that share its architecture: Mistral, Qwen2 and Qwen3.

use serde_json::json;

use super::common::{base_config, read_layer_types, read_num_layers};
use super::hf_config::HfConfigReader;
use super::rope::{RopeDefaults, read_rope};
use crate::backend::HeadConfig;
use crate::model::config::{Biases, LayerType, ModelConfig, QkNorm};
use crate::model::weight_names::{self, WeightNames};
use crate::util::error::Result;

const DEFAULT_SLIDING_WINDOW: usize = 4096;

/// What sets a family apart from Llama, with the values that `transformers` gives to absent fields.
pub struct LlamaVariant {
    /// The Python class that `architectures` names.
    pub class: &'static str,
    pub names: &'static WeightNames,
    /// Whether `q_proj`, `k_proj` and `v_proj` have biases and `o_proj` has none, whatever the config says.
    pub qkv_bias: bool,
    pub qk_norm: Option<QkNorm>,
    pub sliding_layers: SlidingLayers,
    pub default_num_kv_heads: Option<usize>,
    pub default_head_dim: Option<usize>,
    pub default_max_positions: usize,
    pub default_rope_theta: f64,
    pub default_norm_eps: f64,
    /// The share of each head that RoPE rotates, or `None` if the family always rotates whole heads.
    pub default_partial_rotary_factor: Option<f64>,
}

/// Which layers of a family use the config's `sliding_window`.
pub enum SlidingLayers {
    None,
    All,
    /// Those that `layer_types` marks, or else those from `max_window_layers` on, and only with `use_sliding_window`.
    Configured,
    /// Those that `layer_types` marks, or else all but the last of every so many.
    AllButEvery(usize),
}

pub const LLAMA: LlamaVariant = LlamaVariant {
    class: "LlamaForCausalLM",
    names: &weight_names::LLAMA,
    qkv_bias: false,
    qk_norm: None,
    sliding_layers: SlidingLayers::None,
    default_num_kv_heads: None,
    default_head_dim: None,
    default_max_positions: 2048,
    default_rope_theta: 1e4,
    default_norm_eps: 1e-6,
    default_partial_rotary_factor: None,
};

pub const MISTRAL: LlamaVariant = LlamaVariant {
    class: "MistralForCausalLM",
    sliding_layers: SlidingLayers::All,
    default_num_kv_heads: Some(8),
    default_max_positions: 131_072,
    ..LLAMA
};

pub const QWEN2: LlamaVariant = LlamaVariant {
    class: "Qwen2ForCausalLM",
    qkv_bias: true,
    sliding_layers: SlidingLayers::Configured,
    default_num_kv_heads: Some(32),
    default_max_positions: 32_768,
    ..LLAMA
};

pub const QWEN3: LlamaVariant = LlamaVariant {
    class: "Qwen3ForCausalLM",
    qkv_bias: false,
    qk_norm: Some(QkNorm::PerHead),
    default_head_dim: Some(128),
    ..QWEN2
};

pub fn read(reader: &mut HfConfigReader, variant: &LlamaVariant) -> Result<ModelConfig> {
    reader.allow_only("architectures", &[json!([variant.class]), json!(["LLaMAForCausalLM"])])?;
    reader.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
    let hidden_size = reader.required("hidden_size", HfConfigReader::size)?;
    let num_layers = read_num_layers(reader, "num_hidden_layers", None)?;
    let heads = read_heads(reader, variant, hidden_size)?;
    let rope_defaults = RopeDefaults {
        theta: variant.default_rope_theta,
        max_position_embeddings: variant.default_max_positions,
        partial_rotary_factor: variant.default_partial_rotary_factor,
    };
    let (rope, max_position_embeddings) = read_rope(reader, heads.head_dim, rope_defaults)?;
    let attention_bias = reader.flag("attention_bias")?;
    Ok(ModelConfig {
        vocab_size: reader.required("vocab_size", HfConfigReader::size)?,
        intermediate_size: reader.required("intermediate_size", HfConfigReader::size)?,
        layer_types: match variant.sliding_layers {
            SlidingLayers::None => vec![LayerType::FULL_ATTENTION; num_layers],
            SlidingLayers::All => vec![LayerType::attention(read_sliding_window(reader)?); num_layers],
            SlidingLayers::Configured => read_configured_windows(reader, num_layers)?,
            SlidingLayers::AllButEvery(period) => {
                let window = read_sliding_window(reader)?;
                read_attention_types(reader, num_layers, window, |layer| !(layer + 1).is_multiple_of(period))?
            }
        },
        rope: Some(rope),
        norm_eps: reader.positive("rms_norm_eps")?.unwrap_or(variant.default_norm_eps) as f32,
        biases: Biases {
            qkv: attention_bias || variant.qkv_bias,
            o_proj: attention_bias && !variant.qkv_bias,
            mlp: reader.flag("mlp_bias")?,
        },
        qk_norm: variant.qk_norm,
        tie_word_embeddings: reader.flag("tie_word_embeddings")?,
        max_position_embeddings,
        ..base_config(variant.names, hidden_size, heads, num_layers)
    })
}

fn read_heads(reader: &mut HfConfigReader, variant: &LlamaVariant, hidden_size: usize) -> Result<HeadConfig> {
    let num_heads = reader.required("num_attention_heads", HfConfigReader::size)?;
    // An absent field has the family's default, but a null one means that queries are not grouped.
    let num_kv_heads = reader.nullable_size("num_key_value_heads", variant.default_num_kv_heads)?.unwrap_or(num_heads);
    reader.ensure(
        "num_key_value_heads",
        num_heads.is_multiple_of(num_kv_heads),
        "a divisor of `num_attention_heads`",
    )?;
    let head_dim = reader.size("head_dim")?.or(variant.default_head_dim).unwrap_or(hidden_size / num_heads);
    reader.ensure("head_dim", head_dim > 0 && head_dim.is_multiple_of(2), "even and above 0")?;
    Ok(HeadConfig { num_heads, num_kv_heads, head_dim })
}

fn read_sliding_window(reader: &mut HfConfigReader) -> Result<Option<usize>> {
    reader.nullable_size("sliding_window", Some(DEFAULT_SLIDING_WINDOW))
}

/// Reads the type of each layer under [`SlidingLayers::Configured`].
fn read_configured_windows(reader: &mut HfConfigReader, num_layers: usize) -> Result<Vec<LayerType>> {
    let mut window = read_sliding_window(reader)?;
    if !reader.flag("use_sliding_window")? {
        window = None;
    }
    let max_window_layers = reader.take::<usize>("max_window_layers")?.unwrap_or(28);
    read_attention_types(reader, num_layers, window, |layer| layer >= max_window_layers)
}

/// Reads which layers have the sliding `window`. Without `layer_types`, those do for which `slides_by_default` holds.
pub fn read_attention_types(
    reader: &mut HfConfigReader,
    num_layers: usize,
    window: Option<usize>,
    slides_by_default: impl Fn(usize) -> bool,
) -> Result<Vec<LayerType>> {
    let mut known = vec![("full_attention", LayerType::FULL_ATTENTION)];
    if window.is_some() {
        known.push(("sliding_attention", LayerType::attention(window)));
    }
    let default = |layer| LayerType::attention(window.filter(|_| slides_by_default(layer)));
    read_layer_types(reader, num_layers, &known, default)
}
