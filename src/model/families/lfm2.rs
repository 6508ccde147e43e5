//! Liquid's LFM2, in which most layers have a short convolution in place of attention.

use serde_json::json;

use super::common::{read_kernel_size, read_layer_types};
use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant};
use crate::model::config::{LayerType, ModelConfig, QkNorm};
use crate::model::weight_names::{self, GatedMlpNames, LayerNormNames, MlpNames, WeightNames};
use crate::util::error::Result;

const NAMES: WeightNames = WeightNames {
    norms: LayerNormNames::pre_norm("operator_norm", "ffn_norm"),
    o_proj: "self_attn.out_proj",
    q_norm: "self_attn.q_layernorm",
    k_norm: "self_attn.k_layernorm",
    mlp: MlpNames::Gated(GatedMlpNames {
        gate_proj: "feed_forward.w1",
        up_proj: "feed_forward.w3",
        down_proj: "feed_forward.w2",
    }),
    final_norm: "embedding_norm",
    ..weight_names::LLAMA
};

const LFM2: LlamaVariant = LlamaVariant {
    class: "Lfm2ForCausalLM",
    names: &NAMES,
    qk_norm: Some(QkNorm::PerHead),
    default_num_kv_heads: Some(8),
    default_max_positions: 128_000,
    default_rope_theta: 1e6,
    default_norm_eps: 1e-5,
    ..LLAMA
};

pub fn read(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    // These repeat other fields, or say how the weights were first drawn.
    reader.ignore(
        "block_dim block_norm_eps conv_dim conv_dim_out num_heads block_mlp_init_scale block_out_init_scale \
         block_use_xavier_init conv_use_xavier_init",
    );
    reader.allow_only("block_use_swiglu", &[json!(true)])?;
    reader.allow_only("use_pos_enc", &[json!(true)])?;
    reader.rename("norm_eps", "rms_norm_eps");
    reader.rename("theta", "rope_theta");
    reader.rename("tie_embedding", "tie_word_embeddings");
    reader.rename("block_ff_dim", "intermediate_size");
    reader.set_default("tie_word_embeddings", true);
    let mut config = llama::read(reader, &LFM2)?;
    config.intermediate_size = read_mlp_size(reader, config.intermediate_size)?;

    let kernel_size = read_kernel_size(reader, "conv_L_cache", 3)?;
    let conv = LayerType::ShortConv { kernel_size, has_bias: reader.flag("conv_bias")? };
    let attention_layers = reader.take::<Vec<usize>>("full_attn_idxs")?;
    let default = |layer| match &attention_layers {
        Some(layers) if !layers.contains(&layer) => conv,
        _ => LayerType::FULL_ATTENTION,
    };
    let known = [("full_attention", LayerType::FULL_ATTENTION), ("conv", conv)];
    config.layer_types = read_layer_types(reader, config.num_layers(), &known, default)?;
    Ok(config)
}

/// Returns the inner size of the MLPs, which is by default about two thirds of the `stated` one.
fn read_mlp_size(reader: &mut HfConfigReader, stated: usize) -> Result<usize> {
    reader.set_default("block_ffn_dim_multiplier", 1.0);
    let multiplier = reader.positive("block_ffn_dim_multiplier")?;
    reader.ensure("block_ffn_dim_multiplier", multiplier.is_none_or(|multiplier| multiplier <= 16.0), "at most 16")?;
    let multiple_of = reader.size("block_multiple_of")?.unwrap_or(256);
    if !reader.take("block_auto_adjust_ff_dim")?.unwrap_or(true) {
        return Ok(stated);
    }
    let mut size = 2 * stated / 3;
    if let Some(multiplier) = multiplier {
        size = ((multiplier * size as f64) as usize).next_multiple_of(multiple_of);
    }
    reader.ensure("intermediate_size", size > 0, "large enough to leave the MLP a unit")?;
    Ok(size)
}
