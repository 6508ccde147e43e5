//! DeepSeek-V2, with latent attention, shared experts and group-limited routing.
//!
//! It is read as DeepSeek's own code has it. Versions of `transformers` leave out YaRN's factor on the softmax scale,
//! or `norm_topk_prob`.

use serde_json::json;

use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant};
use super::moe::{COMMON_NAMES, MoeVariant, read_moe, with_moe};
use crate::model::config::{MlaConfig, ModelConfig};
use crate::model::router::RouterConfig;
use crate::util::error::Result;

pub fn read_deepseek_v2(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.allow_only("scoring_func", &[json!("softmax")])?;
    reader.allow_only("moe_layer_freq", &[json!(1)])?;
    let mla = read_mla(reader)?;

    // Llama's reader builds RoPE for a whole head, so it is shown only the rotary part of one.
    reader.set("head_dim", mla.qk_rope_head_dim);
    let mut config = llama::read(reader, &LlamaVariant { class: "DeepseekV2ForCausalLM", ..LLAMA })?;
    reader.ensure("num_key_value_heads", config.heads.num_kv_groups() == 1, "`num_attention_heads`")?;
    config.heads.head_dim += mla.qk_nope_head_dim;
    config.mla = Some(mla);
    if let Some(rope) = &config.rope {
        config.multipliers.attention = rope.softmax_scale_factor;
    }

    let moe_variant = MoeVariant { names: &COMMON_NAMES, default_num_experts: 64, default_top_k: 6 };
    let mut moe = read_moe(reader, &config, &moe_variant)?;
    let first_sparse_layer = reader.take::<usize>("first_k_dense_replace")?.unwrap_or(0);
    moe.layers.retain(|&layer| layer >= first_sparse_layer);
    moe.intermediate_size = reader.required("moe_intermediate_size", HfConfigReader::size)?;
    // The shared experts are stored as one larger MLP. A null count means that there are none.
    let num_shared = if reader.contains("n_shared_experts") { reader.take::<u8>("n_shared_experts")? } else { Some(2) };
    if let Some(num_shared @ 1..) = num_shared {
        moe.shared_intermediate_size = Some(usize::from(num_shared) * moe.intermediate_size);
    }
    read_routing(reader, &mut moe.router)?;
    Ok(with_moe(config, moe))
}

fn read_mla(reader: &mut HfConfigReader) -> Result<MlaConfig> {
    let mla = MlaConfig {
        q_lora_rank: reader.nullable_size("q_lora_rank", Some(1536))?,
        kv_lora_rank: reader.size("kv_lora_rank")?.unwrap_or(512),
        qk_nope_head_dim: reader.size("qk_nope_head_dim")?.unwrap_or(128),
        qk_rope_head_dim: reader.size("qk_rope_head_dim")?.unwrap_or(64),
        v_head_dim: reader.size("v_head_dim")?.unwrap_or(128),
    };
    let qk_head_dim = mla.qk_nope_head_dim + mla.qk_rope_head_dim;
    reader.ensure("qk_rope_head_dim", mla.qk_rope_head_dim.is_multiple_of(2), "even")?;
    reader.ensure("v_head_dim", mla.v_head_dim <= qk_head_dim, "at most the width of a key")?;
    reader.allow_only("qk_head_dim", &[json!(qk_head_dim)])?;
    Ok(mla)
}

/// Reads how the experts are chosen and weighted.
fn read_routing(reader: &mut HfConfigReader, router: &mut RouterConfig) -> Result<()> {
    // The weights are either normalised or scaled, never both.
    router.norm_topk_prob = reader.flag("norm_topk_prob")? && router.top_k > 1;
    let routed_scaling_factor = reader.positive("routed_scaling_factor")?.unwrap_or(1.0);
    if !router.norm_topk_prob {
        router.routed_scaling_factor = routed_scaling_factor as f32;
    }

    let n_group = reader.size("n_group")?.unwrap_or(1);
    let topk_group = reader.size("topk_group")?.unwrap_or(1);
    match reader.take::<String>("topk_method")?.as_deref().unwrap_or("greedy") {
        "greedy" => Ok(()),
        "group_limited_greedy" => {
            reader.ensure("n_group", router.num_experts.is_multiple_of(n_group), "a divisor of `n_routed_experts`")?;
            let has_enough = topk_group <= n_group && topk_group * (router.num_experts / n_group) >= router.top_k;
            reader.ensure("topk_group", has_enough, "at most `n_group`, and enough for `num_experts_per_tok`")?;
            router.n_group = n_group;
            router.topk_group = topk_group;
            Ok(())
        }
        other => {
            Err(reader.error("topk_method", format!("{other:?} is not supported"), "use a model of DeepSeek-V2's kind"))
        }
    }
}
