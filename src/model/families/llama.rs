//! Llama, and the families that share its design.

use serde::Deserialize;
use serde_json::json;

use super::fields::Fields;
use super::{common, read_layers, rope};
use crate::backend::HeadConfig;
use crate::model::architecture::{Biases, ModelConfig};
use crate::model::design;
use crate::util::error::Result;

/// What sets a family apart, with the values that `transformers` gives to absent fields.
pub struct Family {
    pub name: &'static str,
    pub class: &'static str,
    /// Whether q, k and v have biases whatever the config says.
    pub qkv_bias: bool,
    pub qk_norm: bool,
    pub windows: Windows,
    pub default_key_heads: Option<usize>,
    pub default_head_width: Option<usize>,
    pub default_positions: usize,
    pub default_theta: f64,
    pub default_epsilon: f64,
}

pub enum Windows {
    Never,
    EveryLayer,
    /// By `layer_types`, or else from `max_window_layers` on, and only with `use_sliding_window`.
    ChosenLayers,
}

pub const LLAMA: Family = Family {
    name: "llama",
    class: "LlamaForCausalLM",
    qkv_bias: false,
    qk_norm: false,
    windows: Windows::Never,
    default_key_heads: None,
    default_head_width: None,
    default_positions: 2048,
    default_theta: 1e4,
    default_epsilon: 1e-6,
};
pub const MISTRAL: Family = Family {
    name: "mistral",
    class: "MistralForCausalLM",
    windows: Windows::EveryLayer,
    default_key_heads: Some(8),
    default_positions: 131_072,
    ..LLAMA
};
pub const QWEN2: Family = Family {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    qkv_bias: true,
    windows: Windows::ChosenLayers,
    default_key_heads: Some(32),
    default_positions: 32_768,
    ..LLAMA
};
pub const QWEN3: Family = Family {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    qkv_bias: false,
    qk_norm: true,
    default_head_width: Some(128),
    ..QWEN2
};
pub const FAMILIES: [Family; 4] = [LLAMA, MISTRAL, QWEN2, QWEN3];

pub fn read(config: &mut Fields, family: &Family) -> Result<ModelConfig> {
    config.only("architectures", &[json!([family.class]), json!(["LLaMAForCausalLM"])])?;
    config.only("hidden_act", &[json!("silu"), json!("swish")])?;
    let hidden = config.required("hidden_size", Fields::size)?;
    let layers = read_layers(config, "num_hidden_layers", None)?;
    let heads = read_heads(config, family, hidden)?;
    let positions = config.size("max_position_embeddings")?.unwrap_or(family.default_positions);
    let (rope, context) = rope::read(config, heads.head_dim, positions, family.default_theta, None)?;
    let attention_bias = config.flag("attention_bias")?;
    Ok(ModelConfig {
        vocab_size: config.required("vocab_size", Fields::size)?,
        intermediate_size: config.required("intermediate_size", Fields::size)?,
        sliding_windows: read_windows(config, family, layers)?,
        rope: Some(rope),
        norm_eps: config.positive("rms_norm_eps")?.unwrap_or(family.default_epsilon) as f32,
        biases: Biases {
            qkv: attention_bias || family.qkv_bias,
            attention_output: attention_bias && !family.qkv_bias,
            mlp: config.flag("mlp_bias")?,
        },
        qk_norm: family.qk_norm.then_some([heads.head_dim; 2]),
        tie_word_embeddings: config.flag("tie_word_embeddings")?,
        ..common(&design::LLAMA, hidden, heads, layers, context)
    })
}

fn read_heads(config: &mut Fields, family: &Family, hidden: usize) -> Result<HeadConfig> {
    let queries = config.required("num_attention_heads", Fields::size)?;
    // An absent field has the family's default, but a null one means no grouping.
    let default_keys = family.default_key_heads.filter(|_| !config.contains("num_key_value_heads"));
    let keys = config.size("num_key_value_heads")?.or(default_keys).unwrap_or(queries);
    config.ensure("num_key_value_heads", queries.is_multiple_of(keys), "a divisor of `num_attention_heads`")?;
    let width = config.size("head_dim")?.or(family.default_head_width).unwrap_or(hidden / queries);
    config.ensure("head_dim", width > 0 && width.is_multiple_of(2), "even and above 0")?;
    Ok(HeadConfig { num_heads: queries, num_kv_heads: keys, head_dim: width })
}

fn read_windows(config: &mut Fields, family: &Family, layers: usize) -> Result<Vec<Option<usize>>> {
    #[derive(Clone, Copy, PartialEq, Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum LayerType {
        FullAttention,
        SlidingAttention,
    }

    let read_window = |config: &mut Fields| {
        if config.contains("sliding_window") { config.size("sliding_window") } else { Ok(Some(4096)) }
    };
    match family.windows {
        Windows::Never => Ok(vec![None; layers]),
        Windows::EveryLayer => Ok(vec![read_window(config)?; layers]),
        Windows::ChosenLayers => {
            let (window, enabled) = (read_window(config)?, config.flag("use_sliding_window")?);
            let window = window.filter(|_| enabled);
            let first = config.take::<usize>("max_window_layers")?.unwrap_or(28);
            let Some(types) = config.take::<Vec<LayerType>>("layer_types")? else {
                return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
            };
            config.ensure("layer_types", types.len() == layers, "as long as `num_hidden_layers`")?;
            let has_window = window.is_some() || !types.contains(&LayerType::SlidingAttention);
            config.ensure("layer_types", has_window, "all `full_attention` when there is no sliding window")?;
            Ok(types.into_iter().map(|kind| window.filter(|_| kind == LayerType::SlidingAttention)).collect())
        }
    }
}
