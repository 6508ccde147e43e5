//! What llama.cpp calls each module of a model.

use indexmap::IndexMap;

use super::architecture::Architecture;
use crate::model::ModelConfig;
use crate::model::weight_names::{GATED_DELTA_NET, MLA, MlpNames, QkvNames, SHORT_CONV};

/// Returns llama.cpp's name for each module, by its name in the checkpoint.
pub fn module_names(config: &ModelConfig, architecture: &Architecture) -> IndexMap<String, String> {
    let names = config.weight_names;
    let final_norm = if architecture.name == "lfm2" { "token_embd_norm" } else { "output_norm" };
    let mut modules = IndexMap::from([
        (names.with_prefix(names.embed_tokens), "token_embd".to_owned()),
        (names.with_prefix(names.final_norm), final_norm.to_owned()),
        (names.lm_head.to_owned(), "output".to_owned()),
    ]);
    modules.extend(names.embed_positions.map(|name| (names.with_prefix(name), "position_embd".to_owned())));

    let mut in_layer = vec![
        (names.o_proj, "attn_output"),
        (names.q_norm, "attn_q_norm"),
        (names.k_norm, "attn_k_norm"),
        (SHORT_CONV.in_proj, "shortconv.in_proj"),
        (SHORT_CONV.conv, "shortconv.conv"),
        (SHORT_CONV.out_proj, "shortconv.out_proj"),
        (GATED_DELTA_NET.in_proj_qkv, "attn_qkv"),
        (GATED_DELTA_NET.in_proj_z, "attn_gate"),
        (GATED_DELTA_NET.in_proj_b, "ssm_beta"),
        (GATED_DELTA_NET.in_proj_a, "ssm_alpha"),
        (GATED_DELTA_NET.conv1d, "ssm_conv1d"),
        (GATED_DELTA_NET.norm, "ssm_norm"),
        (GATED_DELTA_NET.out_proj, "ssm_out"),
        (GATED_DELTA_NET.a_log, "ssm_a"),
        (GATED_DELTA_NET.dt_bias, "ssm_dt.bias"),
        (MLA.q_a_proj, "attn_q_a"),
        (MLA.q_a_layernorm, "attn_q_a_norm"),
        (MLA.q_b_proj, "attn_q_b"),
        (MLA.kv_a_proj_with_mqa, "attn_kv_a_mqa"),
        (MLA.kv_a_layernorm, "attn_kv_a_norm"),
        (MLA.kv_b_proj, "attn_kv_b"),
    ];
    let norms = [
        (names.norms.before_attention, "attn_norm"),
        (names.norms.after_attention, "post_attention_norm"),
        (names.norms.before_mlp, if architecture.name == "qwen35" { "post_attention_norm" } else { "ffn_norm" }),
        (names.norms.after_mlp, "post_ffw_norm"),
    ];
    in_layer.extend(norms.into_iter().filter_map(|(name, role)| Some((name?, role))));
    match names.qkv {
        QkvNames::Separate { q_proj, k_proj, v_proj } => {
            in_layer.extend([(q_proj, "attn_q"), (k_proj, "attn_k"), (v_proj, "attn_v")]);
        }
        QkvNames::Fused { qkv_proj, .. } => in_layer.push((qkv_proj, "attn_qkv")),
    }
    in_layer.extend(mlp_roles(names.mlp));

    for layer in 0..config.num_layers() {
        let mut add = |module: &str, role: &str| {
            modules.insert(names.in_layer(layer, module), format!("blk.{layer}.{role}"));
        };
        for &(module, role) in &in_layer {
            add(module, role);
        }
        let Some(moe) = config.moe_at(layer) else { continue };
        add(moe.names.router, "ffn_gate_inp");
        if let Some(gate) = moe.names.shared_expert_gate {
            add(gate, "ffn_gate_inp_shexp");
        }
        for (projection, role) in mlp_roles(moe.names.shared_projections) {
            add(&format!("{}.{projection}", moe.names.shared_expert), &format!("{role}_shexp"));
        }
        for (projection, role) in mlp_roles(MlpNames::Gated(moe.names.projections)) {
            for id in 0..moe.router.num_experts {
                add(&format!("{}.{projection}", moe.names.expert(id)), &format!("{role}_exps"));
            }
        }
    }
    modules
}

/// Pairs each projection of an MLP with llama.cpp's name for it.
fn mlp_roles(names: MlpNames) -> Vec<(&'static str, &'static str)> {
    match names {
        MlpNames::Gated(mlp) => vec![(mlp.gate_proj, "ffn_gate"), (mlp.up_proj, "ffn_up"), (mlp.down_proj, "ffn_down")],
        MlpNames::FusedGated { gate_up_proj: up_proj, down_proj } | MlpNames::Plain { up_proj, down_proj } => {
            vec![(up_proj, "ffn_up"), (down_proj, "ffn_down")]
        }
    }
}
