//! GPT-2 and GPT-NeoX. Absent fields have the defaults that `transformers` gives them.

use serde_json::json;

use super::common::{base_config, read_activation, read_num_layers};
use super::hf_config::HfConfigReader;
use super::rope::{RopeDefaults, read_rope};
use crate::backend::{Activation, HeadConfig};
use crate::model::config::{Biases, ModelConfig};
use crate::model::weight_names::{GPT_NEOX, GPT2};
use crate::util::error::Result;

pub fn read_gpt2(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.allow_only("architectures", &[json!(["GPT2LMHeadModel"]), json!(["GPT2Model"])])?;
    reader.allow_only("scale_attn_weights", &[json!(true)])?;
    reader.allow_only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    reader.allow_only("n_special", &[json!(0)])?;
    reader.allow_only("predict_special_tokens", &[json!(true), json!(false)])?;

    // `transformers` takes the other families' names for these fields too.
    let field_or_alias = |field, alias| if reader.contains(alias) && !reader.contains(field) { alias } else { field };
    let hidden_size_field = field_or_alias("n_embd", "hidden_size");
    let num_heads_field = field_or_alias("n_head", "num_attention_heads");
    let num_layers_field = field_or_alias("n_layer", "num_hidden_layers");
    let max_positions_field = field_or_alias("n_positions", "max_position_embeddings");

    let hidden_size = reader.size(hidden_size_field)?.unwrap_or(768);
    let max_position_embeddings = reader.size(max_positions_field)?.unwrap_or(1024);
    let heads = read_heads(reader, num_heads_field, 12, hidden_size)?;
    let num_layers = read_num_layers(reader, num_layers_field, Some(12))?;
    Ok(ModelConfig {
        vocab_size: reader.size("vocab_size")?.unwrap_or(50_257),
        intermediate_size: reader.size("n_inner")?.unwrap_or(4 * hidden_size),
        activation: read_activation(reader, "activation_function", Activation::GeluTanh)?,
        norm_eps: reader.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
        tie_word_embeddings: reader.take("tie_word_embeddings")?.unwrap_or(true),
        max_position_embeddings,
        ..base_config(&GPT2, hidden_size, heads, num_layers)
    })
}

pub fn read_gpt_neox(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.allow_only("architectures", &[json!(["GPTNeoXForCausalLM"])])?;
    let hidden_size = reader.required("hidden_size", HfConfigReader::size)?;
    let heads = read_heads(reader, "num_attention_heads", 64, hidden_size)?;
    let num_layers = read_num_layers(reader, "num_hidden_layers", None)?;
    let rope_defaults = RopeDefaults {
        partial_rotary_factor: Some(reader.positive("rotary_pct")?.unwrap_or(0.25)),
        theta: reader.positive("rotary_emb_base")?.unwrap_or(1e4),
        max_position_embeddings: 2048,
    };
    let (rope, max_position_embeddings) = read_rope(reader, heads.head_dim, rope_defaults)?;
    let attention_bias = reader.take("attention_bias")?.unwrap_or(true);
    Ok(ModelConfig {
        vocab_size: reader.size("vocab_size")?.unwrap_or(50_432),
        intermediate_size: reader.size("intermediate_size")?.unwrap_or(24_576),
        rope: Some(rope),
        activation: read_activation(reader, "hidden_act", Activation::Gelu)?,
        parallel_residual: reader.take("use_parallel_residual")?.unwrap_or(true),
        norm_eps: reader.positive("layer_norm_eps")?.unwrap_or(1e-5) as f32,
        biases: Biases { qkv: attention_bias, o_proj: attention_bias, mlp: true },
        tie_word_embeddings: reader.flag("tie_word_embeddings")?,
        max_position_embeddings,
        ..base_config(&GPT_NEOX, hidden_size, heads, num_layers)
    })
}

fn read_heads(reader: &mut HfConfigReader, field: &str, default: usize, hidden_size: usize) -> Result<HeadConfig> {
    let num_heads = reader.size(field)?.unwrap_or(default);
    reader.ensure(field, hidden_size.is_multiple_of(num_heads), "a divisor of the hidden size")?;
    Ok(HeadConfig { num_heads, num_kv_heads: num_heads, head_dim: hidden_size / num_heads })
}
