//! Qwen3.5, in which three layers in four are gated delta nets, and the fourth is attention with a gate.

use serde_json::json;

use super::common::{read_kernel_size, read_layer_types};
use super::hf_config::HfConfigReader;
use super::llama::{self, LlamaVariant, QWEN3, SlidingLayers};
use crate::backend::DeltaRuleHeads;
use crate::model::config::{GatedDeltaNetConfig, LayerType, ModelConfig};
use crate::model::weight_names::{self, WeightNames};
use crate::util::error::Result;

/// This bounds each size of a delta net, so that their product cannot overflow.
const MAX_DELTA_NET_SIZE: usize = 4096;

const QWEN3_5: LlamaVariant = LlamaVariant {
    class: "Qwen3_5ForCausalLM",
    names: &WeightNames { has_zero_centered_norms: true, ..weight_names::LLAMA },
    sliding_layers: SlidingLayers::None,
    default_num_kv_heads: Some(4),
    default_head_dim: Some(256),
    default_partial_rotary_factor: Some(0.25),
    ..QWEN3
};

pub fn read(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.ignore("mtp_num_hidden_layers mtp_use_dedicated_embeddings mamba_ssm_dtype");
    reader.allow_only("attn_output_gate", &[json!(true)])?;
    reader.allow_only("mlp_only_layers", &[json!([])])?;
    for field in ["rope_parameters", "rope_scaling"] {
        if let Some(mut section) = reader.nested(field)? {
            // Multimodal RoPE has three positions for each token, but in text they are equal.
            section.ignore("mrope_section mrope_interleaved");
            reader.set_nested(field, section);
        }
    }
    let mut config = llama::read(reader, &QWEN3_5)?;
    config.attn_output_gate = true;

    let delta_net = LayerType::GatedDeltaNet(read_delta_net(reader)?);
    let interval = reader.size("full_attention_interval")?.unwrap_or(4);
    let default =
        |layer: usize| if (layer + 1).is_multiple_of(interval) { LayerType::FULL_ATTENTION } else { delta_net };
    let known = [("full_attention", LayerType::FULL_ATTENTION), ("linear_attention", delta_net)];
    config.layer_types = read_layer_types(reader, config.num_layers(), &known, default)?;
    Ok(config)
}

fn read_delta_net(reader: &mut HfConfigReader) -> Result<GatedDeltaNetConfig> {
    let mut size = |field, default| -> Result<usize> {
        let size = reader.size(field)?.unwrap_or(default);
        reader.ensure(field, size <= MAX_DELTA_NET_SIZE, &format!("at most {MAX_DELTA_NET_SIZE}"))?;
        Ok(size)
    };
    let heads = DeltaRuleHeads {
        num_heads: size("linear_num_value_heads", 32)?,
        key_dim: size("linear_key_head_dim", 128)?,
        value_dim: size("linear_value_head_dim", 128)?,
    };
    let num_key_heads = size("linear_num_key_heads", 16)?;
    let is_divisor = heads.num_heads.is_multiple_of(num_key_heads);
    reader.ensure("linear_num_key_heads", is_divisor, "a divisor of `linear_num_value_heads`")?;
    Ok(GatedDeltaNetConfig {
        heads,
        num_key_heads,
        kernel_size: read_kernel_size(reader, "linear_conv_kernel_dim", 4)?,
    })
}
