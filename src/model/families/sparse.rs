//! The families with mixtures of experts. Each is one of Llama's kin with other MLPs.

use serde_json::json;

use super::fields::Fields;
use super::llama::{self, Family, LLAMA, MISTRAL, QWEN2, QWEN3};
use crate::model::architecture::{Latent, ModelConfig, Multipliers};
use crate::model::sparse::{ExpertNames, MoeConfig, RouterConfig};
use crate::util::error::Result;

type Reader = fn(&mut Fields) -> Result<ModelConfig>;

pub const FAMILIES: [(&str, Reader); 6] = [
    ("granitemoe", granite),
    ("olmoe", olmoe),
    ("qwen2_moe", qwen2),
    ("qwen3_moe", qwen3),
    ("mixtral", mixtral),
    ("deepseek_v2", deepseek),
];
/// In all layers together. The largest published models have a tenth of this.
const MOST_EXPERTS: usize = 1 << 18;

const USUAL: ExpertNames = ExpertNames {
    router: "mlp.gate",
    experts: "mlp.experts",
    parts: ["gate_proj", "up_proj", "down_proj"],
    shared: "mlp.shared_experts",
    shared_gate: None,
    fused: None,
};

/// Experts as wide as the MLP in every layer, whose weights add up to 1. `defaults` are their count and how many are chosen.
fn everywhere(
    config: &mut Fields,
    model: &ModelConfig,
    names: &'static ExpertNames,
    defaults: [usize; 2],
) -> Result<MoeConfig> {
    let spellings = ["num_local_experts", "num_experts", "n_routed_experts"];
    let name = spellings.into_iter().find(|name| config.contains(name)).unwrap_or(spellings[0]);
    let experts = config.size(name)?.unwrap_or(defaults[0]);
    config.ensure(
        name,
        experts * model.num_layers() <= MOST_EXPERTS,
        &format!("at most {MOST_EXPERTS} in all layers together"),
    )?;
    let chosen = config.size("num_experts_per_tok")?.unwrap_or(defaults[1]);
    config.ensure("num_experts_per_tok", chosen <= experts, "at most the number of experts")?;
    config.ensure("mlp_bias", !model.biases.mlp, "false")?;
    let router = RouterConfig { num_experts: experts, top_k: chosen, renormalises: true, scale: 1.0, groups: [1, 1] };
    Ok(MoeConfig {
        layers: (0..model.num_layers()).collect(),
        names,
        intermediate_size: model.intermediate_size,
        shared_intermediate_size: None,
        router,
    })
}

fn granite(config: &mut Fields) -> Result<ModelConfig> {
    const NAMES: ExpertNames = ExpertNames {
        router: "block_sparse_moe.router.layer",
        experts: "block_sparse_moe.experts",
        fused: Some(["block_sparse_moe.input_linear", "block_sparse_moe.output_linear"]),
        ..USUAL
    };
    let model = llama::read(config, &Family { class: "GraniteMoeForCausalLM", ..LLAMA })?;
    let mut factor = |name| config.positive(name).map(|factor| factor.unwrap_or(1.0) as f32);
    let multipliers = Multipliers {
        embedding: factor("embedding_multiplier")?,
        scores: factor("attention_multiplier")? / model.heads.softmax_scale(),
        residual: factor("residual_multiplier")?,
        logits: factor("logits_scaling")?.recip(),
    };
    Ok(ModelConfig { moe: Some(everywhere(config, &model, &NAMES, [8, 2])?), multipliers, ..model })
}

fn mixtral(config: &mut Fields) -> Result<ModelConfig> {
    const NAMES: ExpertNames = ExpertNames {
        router: "block_sparse_moe.gate",
        experts: "block_sparse_moe.experts",
        parts: ["w1", "w3", "w2"],
        ..USUAL
    };
    if !config.contains("sliding_window") {
        config.set("sliding_window", ());
    }
    let family = Family { class: "MixtralForCausalLM", default_theta: 1e6, default_epsilon: 1e-5, ..MISTRAL };
    let model = llama::read(config, &family)?;
    Ok(ModelConfig { moe: Some(everywhere(config, &model, &NAMES, [8, 2])?), ..model })
}

fn olmoe(config: &mut Fields) -> Result<ModelConfig> {
    let family = Family { class: "OlmoeForCausalLM", default_positions: 4096, default_epsilon: 1e-5, ..LLAMA };
    let model = llama::read(config, &family)?;
    let mut sparse = everywhere(config, &model, &USUAL, [64, 8])?;
    sparse.router.renormalises = config.flag("norm_topk_prob")?;
    Ok(ModelConfig {
        moe: Some(sparse),
        qk_norm: Some([model.heads.num_heads, model.heads.num_kv_heads].map(|count| count * model.heads.head_dim)),
        clip_qkv: config.positive("clip_qkv")?.map(|clip| clip as f32),
        ..model
    })
}

fn qwen2(config: &mut Fields) -> Result<ModelConfig> {
    const NAMES: ExpertNames =
        ExpertNames { shared: "mlp.shared_expert", shared_gate: Some("mlp.shared_expert_gate"), ..USUAL };
    let qkv_bias = config.take("qkv_bias")?.unwrap_or(true);
    let family = Family { class: "Qwen2MoeForCausalLM", qkv_bias, default_key_heads: Some(16), ..QWEN2 };
    let shared_width = config.size("shared_expert_intermediate_size")?.or(Some(5632));
    qwen(config, &family, &NAMES, [60, 4], shared_width)
}

fn qwen3(config: &mut Fields) -> Result<ModelConfig> {
    config.only("qkv_bias", &[json!(false)])?;
    config.only("use_qk_norm", &[json!(true)])?;
    config.only("shared_expert_intermediate_size", &[json!(0)])?;
    let family = Family { class: "Qwen3MoeForCausalLM", default_key_heads: Some(4), default_head_width: None, ..QWEN3 };
    qwen(config, &family, &USUAL, [128, 8], None)
}

fn qwen(
    config: &mut Fields,
    family: &Family,
    names: &'static ExpertNames,
    defaults: [usize; 2],
    shared_width: Option<usize>,
) -> Result<ModelConfig> {
    // No published model has a window, and versions of `transformers` disagree on where it would apply.
    config.only("use_sliding_window", &[json!(false)])?;
    config.set("sliding_window", ());
    let model = llama::read(config, family)?;
    let mut sparse = everywhere(config, &model, names, defaults)?;
    let dense: Vec<usize> = config.take("mlp_only_layers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step")?.unwrap_or(1);
    sparse.layers.retain(|layer| !dense.contains(layer) && (layer + 1).is_multiple_of(step));
    sparse.router.renormalises = config.flag("norm_topk_prob")?;
    let width = config.required("moe_intermediate_size", Fields::size)?;
    Ok(ModelConfig {
        moe: Some(MoeConfig { intermediate_size: width, shared_intermediate_size: shared_width, ..sparse })
            .filter(|sparse| !sparse.layers.is_empty()),
        ..model
    })
}

/// As DeepSeek's own code has it. Versions of `transformers` leave out the sharpening, or `norm_topk_prob`.
fn deepseek(config: &mut Fields) -> Result<ModelConfig> {
    config.only("scoring_func", &[json!("softmax")])?;
    config.only("moe_layer_freq", &[json!(1)])?;
    let query_rank = if config.contains("q_lora_rank") { config.size("q_lora_rank")? } else { Some(1536) };
    let mut size = |name, default| config.size(name).map(|size| size.unwrap_or(default));
    let latent = Latent {
        rank: size("kv_lora_rank", 512)?,
        query_rank,
        plain: size("qk_nope_head_dim", 128)?,
        rotary: size("qk_rope_head_dim", 64)?,
        value: size("v_head_dim", 128)?,
    };
    config.ensure("qk_rope_head_dim", latent.rotary.is_multiple_of(2), "even")?;
    config.ensure("v_head_dim", latent.value <= latent.plain + latent.rotary, "at most the width of a key")?;
    config.only("qk_head_dim", &[json!(latent.plain + latent.rotary)])?;
    config.set("head_dim", latent.rotary);
    let mut model = llama::read(config, &Family { class: "DeepseekV2ForCausalLM", ..LLAMA })?;
    config.ensure("num_key_value_heads", model.heads.num_kv_groups() == 1, "`num_attention_heads`")?;
    model.heads.head_dim += latent.plain;
    model.multipliers.scores = model.rope.as_ref().map_or(1.0, |rope| rope.sharpening);

    let mut sparse = everywhere(config, &model, &USUAL, [64, 6])?;
    let first = config.take::<usize>("first_k_dense_replace")?.unwrap_or(0);
    sparse.layers.retain(|&layer| layer >= first);
    sparse.intermediate_size = config.required("moe_intermediate_size", Fields::size)?;
    let shared = if config.contains("n_shared_experts") { config.take::<u8>("n_shared_experts")? } else { Some(2) };
    sparse.shared_intermediate_size =
        shared.filter(|&count| count > 0).map(|count| usize::from(count) * sparse.intermediate_size);
    let router = &mut sparse.router;
    router.renormalises = config.flag("norm_topk_prob")? && router.top_k > 1;
    router.scale = config.positive("routed_scaling_factor")?.filter(|_| !router.renormalises).unwrap_or(1.0) as f32;
    let [groups, open] = [config.size("n_group")?, config.size("topk_group")?].map(|count| count.unwrap_or(1));
    match config.take::<String>("topk_method")?.as_deref().unwrap_or("greedy") {
        "greedy" => {}
        "group_limited_greedy" => {
            config.ensure("n_group", router.num_experts.is_multiple_of(groups), "a divisor of `n_routed_experts`")?;
            let has_room = open <= groups && open * (router.num_experts / groups) >= router.top_k;
            config.ensure("topk_group", has_room, "at most `n_group`, and enough for `num_experts_per_tok`")?;
            router.groups = [groups, open];
        }
        other => {
            return Err(config.refuse(
                "topk_method",
                format!("{other:?} is not supported"),
                "use a model of DeepSeek-V2's kind",
            ));
        }
    }
    Ok(ModelConfig { mla: Some(latent), moe: Some(sparse).filter(|sparse| !sparse.layers.is_empty()), ..model })
}
