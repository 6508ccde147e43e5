//! The families that are one of Llama's kin with mixtures of experts for MLPs: Mixtral, OLMoE and Qwen MoE.

use serde_json::{Value, json};

use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant, MISTRAL, QWEN2, QWEN3};
use crate::model::config::{ModelConfig, MoeConfig, QkNorm};
use crate::model::router::RouterConfig;
use crate::model::weight_names::{GatedMlpNames, MlpNames, MoeNames};
use crate::util::error::Result;

/// This bounds the experts of all layers together. The largest published models have a tenth of it.
const MAX_EXPERTS: usize = 1 << 18;

const PROJECTIONS: GatedMlpNames = GatedMlpNames { gate_proj: "gate_proj", up_proj: "up_proj", down_proj: "down_proj" };

/// The names that most families give to the modules of a sparse layer.
pub const COMMON_NAMES: MoeNames = MoeNames {
    router: "mlp.gate",
    experts: "mlp.experts",
    projections: PROJECTIONS,
    shared_expert: "mlp.shared_experts",
    shared_projections: MlpNames::Gated(PROJECTIONS),
    shared_expert_gate: None,
    stacked: None,
};

/// A family's names for the modules of a sparse layer, and the values that `transformers` gives to absent fields.
pub struct MoeVariant {
    pub names: &'static MoeNames,
    pub default_num_experts: usize,
    pub default_top_k: usize,
}

/// Reads the fields that all sparse families have. `dense` is the config as it would be without experts.
///
/// In the result every layer is sparse, each expert is as large as the dense MLP, and a token's weights add up to 1.
/// Each family then changes what it does otherwise.
pub fn read_moe(reader: &mut HfConfigReader, dense: &ModelConfig, variant: &MoeVariant) -> Result<MoeConfig> {
    let num_experts_field = ["num_local_experts", "num_experts", "n_routed_experts"]
        .into_iter()
        .find(|field| reader.contains(field))
        .unwrap_or("num_local_experts");
    let num_experts = reader.size(num_experts_field)?.unwrap_or(variant.default_num_experts);
    let limit = format!("at most {MAX_EXPERTS} in all layers together");
    reader.ensure(num_experts_field, num_experts * dense.num_layers() <= MAX_EXPERTS, &limit)?;

    let top_k = reader.size("num_experts_per_tok")?.unwrap_or(variant.default_top_k);
    reader.ensure("num_experts_per_tok", top_k <= num_experts, "at most the number of experts")?;
    reader.ensure("mlp_bias", !dense.biases.mlp, "false")?;
    Ok(MoeConfig {
        layers: (0..dense.num_layers()).collect(),
        names: variant.names,
        intermediate_size: dense.intermediate_size,
        shared_intermediate_size: None,
        router: RouterConfig {
            num_experts,
            top_k,
            norm_topk_prob: true,
            routed_scaling_factor: 1.0,
            n_group: 1,
            topk_group: 1,
        },
    })
}

/// Adds `moe` to a config. A model in which no layer is sparse stays dense.
pub fn with_moe(dense: ModelConfig, moe: MoeConfig) -> ModelConfig {
    if moe.layers.is_empty() { dense } else { ModelConfig { moe: Some(moe), ..dense } }
}

pub fn read_mixtral(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    const NAMES: MoeNames = MoeNames {
        router: "block_sparse_moe.gate",
        experts: "block_sparse_moe.experts",
        projections: GatedMlpNames { gate_proj: "w1", up_proj: "w3", down_proj: "w2" },
        ..COMMON_NAMES
    };
    // Unlike Mistral, Mixtral has no window by default.
    if !reader.contains("sliding_window") {
        reader.set("sliding_window", Value::Null);
    }
    let variant =
        LlamaVariant { class: "MixtralForCausalLM", default_rope_theta: 1e6, default_norm_eps: 1e-5, ..MISTRAL };
    let config = llama::read(reader, &variant)?;
    let moe = read_moe(reader, &config, &MoeVariant { names: &NAMES, default_num_experts: 8, default_top_k: 2 })?;
    Ok(with_moe(config, moe))
}

pub fn read_olmoe(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    let variant = LlamaVariant {
        class: "OlmoeForCausalLM",
        qk_norm: Some(QkNorm::AcrossHeads),
        default_max_positions: 4096,
        default_norm_eps: 1e-5,
        ..LLAMA
    };
    let mut config = llama::read(reader, &variant)?;
    let moe_variant = MoeVariant { names: &COMMON_NAMES, default_num_experts: 64, default_top_k: 8 };
    let mut moe = read_moe(reader, &config, &moe_variant)?;
    moe.router.norm_topk_prob = reader.flag("norm_topk_prob")?;
    config.clip_qkv = reader.positive("clip_qkv")?.map(|clip| clip as f32);
    Ok(with_moe(config, moe))
}

pub fn read_qwen2_moe(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    const NAMES: MoeNames = MoeNames {
        shared_expert: "mlp.shared_expert",
        shared_expert_gate: Some("mlp.shared_expert_gate"),
        ..COMMON_NAMES
    };
    let qkv_bias = reader.take("qkv_bias")?.unwrap_or(true);
    let variant = LlamaVariant { class: "Qwen2MoeForCausalLM", qkv_bias, default_num_kv_heads: Some(16), ..QWEN2 };
    let moe_variant = MoeVariant { names: &NAMES, default_num_experts: 60, default_top_k: 4 };
    let shared_intermediate_size = reader.size("shared_expert_intermediate_size")?.unwrap_or(5632);
    read_qwen_moe(reader, &variant, &moe_variant, Some(shared_intermediate_size))
}

pub fn read_qwen3_moe(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.allow_only("qkv_bias", &[json!(false)])?;
    reader.allow_only("use_qk_norm", &[json!(true)])?;
    reader.allow_only("shared_expert_intermediate_size", &[json!(0)])?;
    let variant =
        LlamaVariant { class: "Qwen3MoeForCausalLM", default_num_kv_heads: Some(4), default_head_dim: None, ..QWEN3 };
    let moe_variant = MoeVariant { names: &COMMON_NAMES, default_num_experts: 128, default_top_k: 8 };
    read_qwen_moe(reader, &variant, &moe_variant, None)
}

/// Reads the fields that Qwen2-MoE and Qwen3-MoE share.
fn read_qwen_moe(
    reader: &mut HfConfigReader,
    variant: &LlamaVariant,
    moe_variant: &MoeVariant,
    shared_intermediate_size: Option<usize>,
) -> Result<ModelConfig> {
    // No published model has a window, and versions of `transformers` disagree on where it would apply.
    reader.allow_only("use_sliding_window", &[json!(false)])?;
    reader.set("sliding_window", Value::Null);
    let config = llama::read(reader, variant)?;

    let mut moe = read_moe(reader, &config, moe_variant)?;
    let mlp_only_layers: Vec<usize> = reader.take("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = reader.size("decoder_sparse_step")?.unwrap_or(1);
    moe.layers.retain(|layer| !mlp_only_layers.contains(layer) && (layer + 1).is_multiple_of(sparse_step));
    moe.router.norm_topk_prob = reader.flag("norm_topk_prob")?;
    moe.intermediate_size = reader.required("moe_intermediate_size", HfConfigReader::size)?;
    moe.shared_intermediate_size = shared_intermediate_size;
    Ok(with_moe(config, moe))
}
