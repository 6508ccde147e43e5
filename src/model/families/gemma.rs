//! Gemma 2 and Gemma 3, which have a norm on both sides of each block, GeGLU, and a sliding window in most layers.

use serde_json::json;

use super::common::read_activation;
use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant, SlidingLayers};
use super::rope::read_sliding_rope_theta;
use crate::backend::Activation;
use crate::model::config::{ModelConfig, QkNorm};
use crate::model::rope::{Rope, RopeScaling};
use crate::model::weight_names::{self, LayerNormNames, WeightNames};
use crate::util::error::Result;

const NAMES: WeightNames = WeightNames {
    norms: LayerNormNames {
        before_attention: Some("input_layernorm"),
        after_attention: Some("post_attention_layernorm"),
        before_mlp: Some("pre_feedforward_layernorm"),
        after_mlp: Some("post_feedforward_layernorm"),
    },
    has_zero_centered_norms: true,
    ..weight_names::LLAMA
};

const GEMMA2: LlamaVariant = LlamaVariant {
    class: "Gemma2ForCausalLM",
    names: &NAMES,
    sliding_layers: SlidingLayers::AllButEvery(2),
    default_num_kv_heads: Some(4),
    default_head_dim: Some(256),
    default_max_positions: 8192,
    ..LLAMA
};

pub fn read_gemma2(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.set_default("vocab_size", 256_000);
    reader.set_default("final_logit_softcapping", 30.0);
    reader.set_default("attn_logit_softcapping", 50.0);
    let mut config = read_gemma(reader, &GEMMA2)?;
    config.attn_logit_softcapping = reader.positive("attn_logit_softcapping")?.map(|cap| cap as f32);
    Ok(config)
}

pub fn read_gemma3(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.set_default("vocab_size", 262_208);
    let max_positions = reader.size("max_position_embeddings")?.unwrap_or(131_072);
    let variant = LlamaVariant {
        class: "Gemma3ForCausalLM",
        qk_norm: Some(QkNorm::PerHead),
        sliding_layers: SlidingLayers::AllButEvery(reader.size("sliding_window_pattern")?.unwrap_or(6)),
        default_max_positions: max_positions,
        default_rope_theta: 1e6,
        ..GEMMA2
    };
    let local_base_freq = reader.positive("rope_local_base_freq")?.unwrap_or(1e4);
    let sliding_theta = read_sliding_rope_theta(reader)?.unwrap_or(local_base_freq);
    let mut config = read_gemma(reader, &variant)?;
    config.sliding_rope = Some(Rope::new(sliding_theta, config.heads.head_dim, RopeScaling::None));
    // The stated context already has what the scaling of RoPE adds.
    config.max_position_embeddings = max_positions;
    Ok(config)
}

fn read_gemma(reader: &mut HfConfigReader, variant: &LlamaVariant) -> Result<ModelConfig> {
    // `transformers` reads neither of the last two, which published configs have as copies of other fields.
    reader.ignore("cache_implementation hidden_act sliding_window_size");
    reader.allow_only("use_bidirectional_attention", &[json!(false)])?;
    // The config of a multimodal checkpoint leaves out every field that has its default.
    reader.set_default("hidden_size", 2304);
    reader.set_default("intermediate_size", 9216);
    reader.set_default("num_hidden_layers", 26);
    reader.set_default("num_attention_heads", 8);
    reader.set_default("tie_word_embeddings", true);

    let mut config = llama::read(reader, variant)?;
    config.activation = read_activation(reader, "hidden_activation", Activation::GeluTanh)?;
    config.final_logit_softcapping = reader.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    config.multipliers.embedding = (config.hidden_size as f32).sqrt();
    let query_pre_attn_scalar = reader.positive("query_pre_attn_scalar")?.unwrap_or(256.0);
    config.multipliers.attention = (config.heads.head_dim as f64 / query_pre_attn_scalar).sqrt() as f32;
    Ok(config)
}
