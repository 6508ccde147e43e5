//! Which of a model's parameters make each tensor of a GGUF file, and how their rows are rearranged on the way.

use indexmap::IndexMap;

use super::architecture::Architecture;
use super::file::TensorInfo;
use super::tensor_type::Quantization;
use crate::adapter::ParamSpec;
use crate::model::weight_names::{FusedQkvLayout, K_NORM, MLA, MlpNames, Q_NORM, QkvNames};
use crate::model::{MLA_NORM_EPS, ModelConfig};

pub struct GgufTensor {
    pub info: TensorInfo,
    /// The parameters that lie end to end in it. Only a layer's routed experts are more than one.
    pub parts: Vec<TensorPart>,
}

#[derive(Clone)]
pub struct TensorPart {
    pub param: ParamSpec,
    /// Where each row of the file comes from. It is empty if the rows stay as they are. A vector's rows are its values.
    rows: Vec<SourceRow>,
}

#[derive(Clone, Copy)]
struct SourceRow {
    index: usize,
    scale: f32,
}

impl TensorPart {
    /// Rearranges the parameter's values as the file holds them.
    pub fn to_file_order(&self, values: Vec<f32>) -> Vec<f32> {
        if self.rows.is_empty() {
            return values;
        }
        let row_len = values.len() / self.rows.len();
        let mut arranged = Vec::with_capacity(values.len());
        for &SourceRow { index, scale } in &self.rows {
            arranged.extend(values[index * row_len..][..row_len].iter().map(|value| value * scale));
        }
        arranged
    }

    /// Undoes [`Self::to_file_order`].
    pub fn to_model_order(&self, arranged: Vec<f32>) -> Vec<f32> {
        if self.rows.is_empty() {
            return arranged;
        }
        let row_len = arranged.len() / self.rows.len();
        let mut values = vec![0.0; arranged.len()];
        for (&SourceRow { index, scale }, row) in self.rows.iter().zip(arranged.chunks(row_len)) {
            for (value, arranged) in values[index * row_len..].iter_mut().zip(row) {
                *value = arranged / scale;
            }
        }
        values
    }
}

/// Returns the tensors that hold all parameters of a model.
pub fn tensors(config: &ModelConfig, architecture: &Architecture, quantization: Quantization) -> Vec<GgufTensor> {
    let names = module_names(config);
    let mut tensors: IndexMap<String, GgufTensor> = IndexMap::new();
    let mut add = |module: &str, kind: &str, param: ParamSpec| {
        let name = format!("{module}.{kind}");
        let role = module.rsplit('.').next().unwrap_or(module);
        let tensor = tensors.entry(name.clone()).or_insert_with(|| {
            let mut shape = param.shape.clone();
            let tensor_type = tensor_type(role, &shape, quantization);
            if let Some(moe) = config.moe.as_ref().filter(|_| role.ends_with("_exps")) {
                shape.insert(0, moe.router.num_experts);
            }
            GgufTensor { info: TensorInfo { name, shape, tensor_type }, parts: Vec::new() }
        });
        tensor.parts.push(TensorPart { rows: source_rows(role, param.shape[0], config, architecture), param });
    };
    for param in config.param_specs() {
        let (module, kind) = param.name.rsplit_once('.').expect("a name ends in `.weight` or `.bias`");
        let gguf_module = &names[module];
        add(gguf_module, kind, param.clone());
        if gguf_module == "token_embd" && config.tie_word_embeddings && architecture.needs_lm_head {
            add("output", kind, param.clone());
        }
    }
    tensors.into_values().collect()
}

/// Vectors, routers and learned positions are small and sensitive, and stay in f32.
fn tensor_type(role: &str, shape: &[usize], quantization: Quantization) -> Quantization {
    match (shape, role) {
        ([_], _) | (_, "ffn_gate_inp" | "ffn_gate_inp_shexp" | "position_embd") => Quantization::F32,
        (_, "token_embd" | "output") if quantization == Quantization::Q4_0 => Quantization::Q8_0.for_rows_of(shape[1]),
        _ => quantization.for_rows_of(shape[1]),
    }
}

/// Returns llama.cpp's name for each module, by its name in the checkpoint.
fn module_names(config: &ModelConfig) -> IndexMap<String, String> {
    let names = config.weight_names;
    let mut modules = IndexMap::from([
        (names.with_prefix(names.embed_tokens), "token_embd".to_owned()),
        (names.with_prefix(names.final_norm), "output_norm".to_owned()),
        (names.lm_head.to_owned(), "output".to_owned()),
    ]);
    modules.extend(names.embed_positions.map(|name| (names.with_prefix(name), "position_embd".to_owned())));

    let mut in_layer = vec![
        (names.input_layernorm, "attn_norm"),
        (names.o_proj, "attn_output"),
        (names.post_attention_layernorm, "ffn_norm"),
        (Q_NORM, "attn_q_norm"),
        (K_NORM, "attn_k_norm"),
        (MLA.q_a_proj, "attn_q_a"),
        (MLA.q_a_layernorm, "attn_q_a_norm"),
        (MLA.q_b_proj, "attn_q_b"),
        (MLA.kv_a_proj_with_mqa, "attn_kv_a_mqa"),
        (MLA.kv_a_layernorm, "attn_kv_a_norm"),
        (MLA.kv_b_proj, "attn_kv_b"),
    ];
    match names.qkv {
        QkvNames::Separate { q_proj, k_proj, v_proj } => {
            in_layer.extend([(q_proj, "attn_q"), (k_proj, "attn_k"), (v_proj, "attn_v")]);
        }
        QkvNames::Fused { qkv_proj, .. } => in_layer.push((qkv_proj, "attn_qkv")),
    }
    match names.mlp {
        MlpNames::Gated(mlp) => {
            in_layer.extend([(mlp.gate_proj, "ffn_gate"), (mlp.up_proj, "ffn_up"), (mlp.down_proj, "ffn_down")]);
        }
        MlpNames::Plain { up_proj, down_proj } => in_layer.extend([(up_proj, "ffn_up"), (down_proj, "ffn_down")]),
    }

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
        let mlp = moe.names.projections;
        for (projection, role) in [(mlp.gate_proj, "ffn_gate"), (mlp.up_proj, "ffn_up"), (mlp.down_proj, "ffn_down")] {
            add(&format!("{}.{projection}", moe.names.shared_expert), &format!("{role}_shexp"));
            for id in 0..moe.router.num_experts {
                add(&format!("{}.{projection}", moe.names.expert(id)), &format!("{role}_exps"));
            }
        }
    }
    modules
}

/// Returns [`TensorPart::rows`] for a weight or bias of `num_rows`.
fn source_rows(role: &str, num_rows: usize, config: &ModelConfig, architecture: &Architecture) -> Vec<SourceRow> {
    let head_dim = config.heads.head_dim;
    let reordered = |source_of: &dyn Fn(usize) -> usize| {
        (0..num_rows).map(|row| SourceRow { index: source_of(row), scale: 1.0 }).collect()
    };
    let scaled = |scale: f32, is_scaled: &dyn Fn(usize) -> bool| {
        (0..num_rows).map(|index| SourceRow { index, scale: if is_scaled(index) { scale } else { 1.0 } }).collect()
    };
    // llama.cpp has one epsilon for all norms. An input that is scaled by this is normalised as under its own epsilon.
    let latent_scale = (config.norm_eps / MLA_NORM_EPS).sqrt();
    match (role, config.weight_names.qkv, config.mla) {
        // A head's first half goes to its even rows, and its second half to the odd ones.
        ("attn_q" | "attn_k", ..) if architecture.interleaves_rope => reordered(&|row| {
            let component = row % head_dim;
            row - component + component % 2 * head_dim / 2 + component / 2
        }),
        // All queries come first, then all keys, and then all values.
        ("attn_qkv", QkvNames::Fused { layout: FusedQkvLayout::InterleavedHeads, .. }, _) => reordered(&|row| {
            let projection = row / config.hidden_size;
            let head = row % config.hidden_size / head_dim;
            (3 * head + projection) * head_dim + row % head_dim
        }),
        ("attn_q_a", _, Some(_)) => scaled(latent_scale, &|_| true),
        ("attn_kv_a_mqa", _, Some(mla)) => scaled(latent_scale, &|row| row < mla.kv_lora_rank),
        // For DeepSeek, llama.cpp never scales cosine and sine, so the rotary queries take the factor of both sides.
        ("attn_q" | "attn_q_b", _, Some(mla)) => {
            let attention_factor = config.rope.as_ref().map_or(1.0, |rope| rope.attention_factor);
            scaled(attention_factor.powi(2), &|row| row % head_dim >= mla.qk_nope_head_dim)
        }
        _ => Vec::new(),
    }
}
