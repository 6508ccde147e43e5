//! Phi-3 and Phi-4: Llama with fused projections, and often with LongRoPE on a part of each head.

use serde_json::{Value, json};

use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant, SlidingLayers};
use crate::model::config::ModelConfig;
use crate::model::weight_names::{self, FusedQkvLayout, MlpNames, QkvNames, WeightNames};
use crate::util::error::Result;

const NAMES: WeightNames = WeightNames {
    qkv: QkvNames::Fused { qkv_proj: "self_attn.qkv_proj", layout: FusedQkvLayout::Concatenated },
    mlp: MlpNames::FusedGated { gate_up_proj: "mlp.gate_up_proj", down_proj: "mlp.down_proj" },
    ..weight_names::LLAMA
};

const PHI3: LlamaVariant = LlamaVariant {
    class: "Phi3ForCausalLM",
    names: &NAMES,
    sliding_layers: SlidingLayers::All,
    default_max_positions: 4096,
    default_norm_eps: 1e-5,
    default_partial_rotary_factor: Some(1.0),
    ..LLAMA
};

pub fn read(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    for flag in ["attention_bias", "mlp_bias", "lm_head_bias"] {
        reader.allow_only(flag, &[json!(false)])?;
    }
    reader.allow_only("full_attn_mod", &[json!(1)])?;
    reader.allow_only("interpolate_factor", &[json!(1)])?;
    reader.set_default("sliding_window", Value::Null);
    reader.set_default("original_max_position_embeddings", 4096);
    llama::read(reader, &PHI3)
}
