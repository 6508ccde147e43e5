//! IBM's Granite: Llama with four constant multipliers, in a dense, a sparse and a hybrid form.

use serde_json::json;

use super::common::read_layer_types;
use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant};
use super::moe::{COMMON_NAMES, MoeVariant, read_moe, with_moe};
use crate::model::config::{LayerType, ModelConfig, Multipliers};
use crate::model::weight_names::{self, MlpNames, MoeNames, StackedExpertNames, WeightNames};
use crate::util::error::Result;

const MOE_NAMES: MoeNames = MoeNames {
    router: "block_sparse_moe.router.layer",
    experts: "block_sparse_moe.experts",
    stacked: Some(StackedExpertNames {
        gate_up_proj: "block_sparse_moe.input_linear",
        down_proj: "block_sparse_moe.output_linear",
    }),
    shared_expert: "shared_mlp",
    shared_projections: MlpNames::FusedGated { gate_up_proj: "input_linear", down_proj: "output_linear" },
    ..COMMON_NAMES
};
const MOE: MoeVariant = MoeVariant { names: &MOE_NAMES, default_num_experts: 8, default_top_k: 2 };

pub fn read_granite(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    read_dense(reader, &LlamaVariant { class: "GraniteForCausalLM", ..LLAMA })
}

pub fn read_granite_moe(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    let config = read_dense(reader, &LlamaVariant { class: "GraniteMoeForCausalLM", ..LLAMA })?;
    let moe = read_moe(reader, &config, &MOE)?;
    Ok(with_moe(config, moe))
}

/// Reads Granite 4.0, unless it has Mamba layers. Without experts, its shared MLP is the only one.
pub fn read_granite_hybrid(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    const NAMES: WeightNames = WeightNames {
        mlp: MlpNames::FusedGated { gate_up_proj: "shared_mlp.input_linear", down_proj: "shared_mlp.output_linear" },
        ..weight_names::LLAMA
    };
    reader.allow_only("mlp_bias", &[json!(false)])?;
    let mut config =
        read_dense(reader, &LlamaVariant { class: "GraniteMoeHybridForCausalLM", names: &NAMES, ..LLAMA })?;

    reader.rename("layers_block_type", "layer_types");
    reader.set_default("layer_types", vec!["mamba"; config.num_layers()]);
    let known = [("attention", LayerType::FULL_ATTENTION), ("full_attention", LayerType::FULL_ATTENTION)];
    config.layer_types = read_layer_types(reader, config.num_layers(), &known, |_| LayerType::FULL_ATTENTION)?;
    reader.ignore(
        "mamba_chunk_size mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state mamba_expand mamba_n_groups \
         mamba_n_heads mamba_proj_bias time_step_limit time_step_min time_step_max",
    );
    if reader.take::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        config.rope = None;
    }

    let shared_intermediate_size = reader.size("shared_intermediate_size")?.unwrap_or(1024);
    let num_experts = reader.take("num_local_experts")?.unwrap_or(MOE.default_num_experts);
    if num_experts == 0 {
        reader.ignore("num_experts_per_tok");
        return Ok(ModelConfig { intermediate_size: shared_intermediate_size, ..config });
    }
    reader.set("num_local_experts", num_experts);
    let mut moe = read_moe(reader, &config, &MOE)?;
    moe.shared_intermediate_size = Some(shared_intermediate_size);
    Ok(with_moe(config, moe))
}

fn read_dense(reader: &mut HfConfigReader, variant: &LlamaVariant) -> Result<ModelConfig> {
    reader.ignore("init_method");
    reader.allow_only("normalization_function", &[json!("rmsnorm")])?;
    let mut config = llama::read(reader, variant)?;
    let mut multiplier = |field| reader.positive(field).map(|multiplier| multiplier.unwrap_or(1.0) as f32);
    config.multipliers = Multipliers {
        embedding: multiplier("embedding_multiplier")?,
        // Granite's multiplier replaces the usual scale, which the attention kernel always applies.
        attention: multiplier("attention_multiplier")? / config.heads.softmax_scale(),
        residual: multiplier("residual_multiplier")?,
        logits: multiplier("logits_scaling")?.recip(),
    };
    Ok(config)
}
