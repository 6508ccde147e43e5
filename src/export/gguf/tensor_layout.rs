//! Which of a model's parameters make each tensor of a GGUF file, and how they are rearranged on the way.

use indexmap::IndexMap;

use super::architecture::Architecture;
use super::file::TensorInfo;
use super::tensor_names::module_names;
use super::tensor_part::{TensorPart, Transform};
use super::tensor_type::Quantization;
use crate::model::weight_names::{FusedQkvLayout, MlpNames, QkvNames};
use crate::model::{GatedDeltaNetConfig, LayerType, MLA_NORM_EPS, ModelConfig};

pub struct GgufTensor {
    pub info: TensorInfo,
    /// The parameters that lie end to end in it. Only a layer's routed experts are more than one.
    pub parts: Vec<TensorPart>,
}

/// Returns the tensors that hold all parameters of a model.
pub fn tensors(config: &ModelConfig, architecture: &Architecture, quantization: Quantization) -> Vec<GgufTensor> {
    let names = module_names(config, architecture);
    let mut tensors: IndexMap<String, GgufTensor> = IndexMap::new();
    let mut add = |module: &str, suffix: &str, part: TensorPart| {
        let name = format!("{module}{suffix}");
        let role = role_of(module);
        let tensor = tensors.entry(name.clone()).or_insert_with(|| {
            let mut shape = part.shape();
            let tensor_type = tensor_type(role, &part.param.shape, quantization);
            if let Some(moe) = config.moe.as_ref().filter(|_| role.ends_with("_exps")) {
                shape.insert(0, moe.router.num_experts);
            }
            GgufTensor { info: TensorInfo { name, shape, tensor_type }, parts: Vec::new() }
        });
        tensor.parts.push(part);
    };
    let splits_mlp = architecture.splits_fused_mlp && matches!(config.weight_names.mlp, MlpNames::FusedGated { .. });
    for param in config.param_specs() {
        let suffix = [".weight", ".bias"].into_iter().find(|suffix| param.name.ends_with(suffix)).unwrap_or_default();
        let module = &names[&param.name[..param.name.len() - suffix.len()]];
        let role = role_of(module);
        let mut part = TensorPart::new(param);
        match part.param.layer.map(|layer| config.layer_types[layer]) {
            Some(LayerType::Attention { .. }) => arrange_for_attention(&mut part, role, config, architecture),
            Some(LayerType::GatedDeltaNet(net)) => arrange_for_delta_net(&mut part, role, net),
            Some(LayerType::ShortConv { .. }) | None => {}
        }
        if config.weight_names.has_zero_centered_norms && role.ends_with("_norm") && role != "ssm_norm" {
            part.transform = Transform::PlusOne;
        }

        if splits_mlp && matches!(role, "ffn_up" | "ffn_up_shexp") {
            let gate_rows = part.rows.drain(..part.rows.len() / 2).collect();
            add(&module.replace("ffn_up", "ffn_gate"), suffix, TensorPart { rows: gate_rows, ..part.clone() });
        }
        add(module, suffix, part.clone());
        if role == "token_embd" && config.tie_word_embeddings && architecture.needs_lm_head {
            add("output", suffix, part);
        }
    }
    tensors.into_values().collect()
}

/// Returns a module's name within its layer: `attn_q` for `blk.3.attn_q`.
fn role_of(module: &str) -> &str {
    module.splitn(3, '.').last().unwrap_or(module)
}

/// Vectors, convolutions, routers and learned positions are small and sensitive, and stay in f32.
fn tensor_type(role: &str, shape: &[usize], quantization: Quantization) -> Quantization {
    let &[_, row_len] = shape else { return Quantization::F32 };
    match role {
        "ffn_gate_inp" | "ffn_gate_inp_shexp" | "position_embd" => Quantization::F32,
        "token_embd" | "output" if quantization == Quantization::Q4_0 => Quantization::Q8_0.for_rows_of(row_len),
        _ => quantization.for_rows_of(row_len),
    }
}

fn reorder_rows(part: &mut TensorPart, source_of: impl Fn(usize) -> usize) {
    for row in &mut part.rows {
        row.index = source_of(row.index);
    }
}

fn scale_rows(part: &mut TensorPart, scale: f32, is_scaled: impl Fn(usize) -> bool) {
    for row in part.rows.iter_mut().filter(|row| is_scaled(row.index)) {
        row.scale = scale;
    }
}

fn arrange_for_attention(part: &mut TensorPart, role: &str, config: &ModelConfig, architecture: &Architecture) {
    let head_dim = config.heads.head_dim;
    // llama.cpp has one epsilon for all norms. An input that is scaled by this is normalised as under its own epsilon.
    let latent_scale = (config.norm_eps / MLA_NORM_EPS).sqrt();
    let last_of_queries = if config.qk_norm.is_some() { "attn_q_norm" } else { "attn_q" };
    match (role, config.weight_names.qkv, config.mla) {
        // A head's first half goes to its even rows, and its second half to the odd ones.
        ("attn_q" | "attn_k", ..) if architecture.interleaves_rope => reorder_rows(part, |row| {
            let component = row % head_dim;
            row - component + component % 2 * head_dim / 2 + component / 2
        }),
        // All queries come first, then all keys, and then all values.
        ("attn_qkv", QkvNames::Fused { layout: FusedQkvLayout::InterleavedHeads, .. }, _) => {
            reorder_rows(part, |row| {
                let projection = row / config.hidden_size;
                let head = row % config.hidden_size / head_dim;
                (3 * head + projection) * head_dim + row % head_dim
            })
        }
        ("attn_q_a", _, Some(_)) => scale_rows(part, latent_scale, |_| true),
        ("attn_kv_a_mqa", _, Some(mla)) => scale_rows(part, latent_scale, |row| row < mla.kv_lora_rank),
        // For DeepSeek, llama.cpp never scales cosine and sine, so the rotary queries take the factor of both sides.
        ("attn_q" | "attn_q_b", _, Some(mla)) => {
            let attention_factor = config.rope.as_ref().map_or(1.0, |rope| rope.attention_factor);
            scale_rows(part, attention_factor.powi(2), |row| row % head_dim >= mla.qk_nope_head_dim);
        }
        _ if role == last_of_queries => scale_rows(part, architecture.query_scale(config), |_| true),
        _ => {}
    }
}

/// In a checkpoint, the value heads that share a key head lie together. llama.cpp takes the key heads in turn.
fn arrange_for_delta_net(part: &mut TensorPart, role: &str, net: GatedDeltaNetConfig) {
    let source_head =
        |head: usize| head % net.num_key_heads * (net.heads.num_heads / net.num_key_heads) + head / net.num_key_heads;
    let value_dim = net.heads.value_dim;
    let source_value = |index: usize| source_head(index / value_dim) * value_dim + index % value_dim;
    let first_value = 2 * net.key_size();
    match role {
        "attn_qkv" | "ssm_conv1d" => {
            reorder_rows(
                part,
                |row| if row < first_value { row } else { first_value + source_value(row - first_value) },
            );
        }
        "attn_gate" => reorder_rows(part, source_value),
        "ssm_alpha" | "ssm_beta" | "ssm_dt.bias" => reorder_rows(part, source_head),
        "ssm_a" => {
            reorder_rows(part, source_head);
            part.transform = Transform::NegativeExp;
        }
        "ssm_out" => part.columns = (0..net.value_size()).map(source_value).collect(),
        _ => {}
    }
}
