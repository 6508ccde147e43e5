//! A model's config as one of llama.cpp's architectures.
//!
//! llama.cpp has fixed code for each, which ignores the keys that it has no use for. So whatever that code lacks is
//! refused here, since the file would load and give other answers.

use super::file::{Metadata, MetadataValue};
use crate::backend::Activation;
use crate::model::{ModelConfig, MoeConfig, QkNorm, RopeScaling};

/// A model with a shorter sliding window is of no use within that window.
const MIN_CONTEXT_LENGTH: usize = 1024;

/// What llama.cpp's code for a family does.
#[derive(Clone, Copy)]
pub struct Architecture {
    pub name: &'static str,
    /// Whether its RoPE pairs neighbouring components of a head, and not the head's two halves.
    pub interleaves_rope: bool,
    /// Whether it needs an LM head even if that is the embedding.
    pub needs_lm_head: bool,
    /// Whether it divides RoPE's frequencies by a tensor `rope_freqs`.
    reads_rope_freqs: bool,
    /// Whether `q_proj`, `k_proj` and `v_proj` have biases, or `None` if it takes any linear layer with or without.
    qkv_bias: Option<bool>,
    /// Whether it scales the chosen experts' weights to a sum of 1, or `None` if a key says so.
    norm_topk_prob: Option<bool>,
}

const LLAMA: Architecture = Architecture {
    name: "llama",
    interleaves_rope: true,
    needs_lm_head: false,
    reads_rope_freqs: true,
    qkv_bias: None,
    norm_topk_prob: Some(true),
};
const QWEN3: Architecture =
    Architecture { name: "qwen3", interleaves_rope: false, reads_rope_freqs: false, qkv_bias: Some(false), ..LLAMA };
const QWEN2: Architecture = Architecture { name: "qwen2", qkv_bias: Some(true), ..QWEN3 };

impl Architecture {
    /// Returns the architecture of a model, or else what the model has that llama.cpp lacks.
    pub fn of(config: &ModelConfig) -> Result<Self, String> {
        let architecture = match config.model_type.as_str() {
            "llama" | "mistral" | "mixtral" => LLAMA,
            "granitemoe" => Self { name: "granitemoe", ..LLAMA },
            "qwen2" => QWEN2,
            "qwen3" => QWEN3,
            "qwen2_moe" => Self { name: "qwen2moe", needs_lm_head: true, norm_topk_prob: Some(false), ..QWEN2 },
            "qwen3_moe" => Self { name: "qwen3moe", ..QWEN3 },
            "olmoe" => Self { name: "olmoe", needs_lm_head: true, norm_topk_prob: Some(false), ..QWEN3 },
            "deepseek_v2" => Self { name: "deepseek2", needs_lm_head: true, norm_topk_prob: None, ..QWEN3 },
            "gpt2" => Self { name: "gpt2", ..QWEN2 },
            "gpt_neox" => Self { name: "gptneox", needs_lm_head: true, ..QWEN2 },
            other => return Err(format!("the family {other}")),
        };
        match architecture.missing_feature(config) {
            Some(feature) => Err(format!("{feature} for the architecture {}", architecture.name)),
            None => Ok(architecture),
        }
    }

    fn missing_feature(&self, config: &ModelConfig) -> Option<&'static str> {
        // Only the families with LayerNorm have a bias on every linear layer.
        let has_other_biases = (config.biases.o_proj || config.biases.mlp) && !config.weight_names.has_layer_norm;
        if self.qkv_bias.is_some_and(|qkv_bias| qkv_bias != config.biases.qkv || has_other_biases) {
            return Some("this choice of `attention_bias` or `mlp_bias`");
        }
        if config.sliding_windows.iter().any(Option::is_some) && self.context_length(config) < MIN_CONTEXT_LENGTH {
            return Some("`sliding_window`");
        }
        if config.clip_qkv.is_some() {
            return Some("`clip_qkv`");
        }
        if matches!(config.activation, Some(Activation::Relu)) {
            return Some("ReLU");
        }
        if matches!(config.qk_norm, Some(QkNorm::AcrossHeads)) && config.heads.num_kv_groups() > 1 {
            return Some("grouped-query attention");
        }
        match config.rope.as_ref().map(|rope| rope.scaling) {
            Some(RopeScaling::Llama3 { .. }) if !self.reads_rope_freqs => return Some("Llama 3's scaling of RoPE"),
            Some(RopeScaling::Yarn { beta_fast, beta_slow, truncate, .. })
                if !self.reads_rope_freqs && (beta_fast != 32.0 || beta_slow != 1.0 || !truncate) =>
            {
                return Some("YaRN's `beta_fast`, `beta_slow` or `truncate`");
            }
            Some(RopeScaling::Yarn { softmax_scale_factor: 1.0, .. }) if config.mla.is_some() => {
                return Some("YaRN without `mscale_all_dim`");
            }
            _ => {}
        }
        match &config.moe {
            Some(moe) => self.missing_moe_feature(config, moe),
            None if self.name.ends_with("moe") || config.mla.is_some() => Some("models without experts"),
            None => None,
        }
    }

    fn missing_moe_feature(&self, config: &ModelConfig, moe: &MoeConfig) -> Option<&'static str> {
        if self.norm_topk_prob.is_some_and(|norm_topk_prob| norm_topk_prob != moe.router.norm_topk_prob) {
            Some("this choice of `norm_topk_prob`")
        } else if moe.router.topk_group < moe.router.n_group {
            // It has groups too, but ranks them by their two best experts.
            Some("DeepSeek-V2's routing by groups")
        } else if config.mla.is_none() && moe.layers.len() < config.num_layers() {
            Some("dense layers among the sparse ones")
        } else if config.mla.is_some() && moe.shared_intermediate_size.is_none() {
            Some("sparse layers without a shared expert")
        } else {
            None
        }
    }

    /// Returns the longest sequence on which llama.cpp computes what the model does. It attends to all positions, which
    /// comes to the same within a sliding window.
    pub fn context_length(&self, config: &ModelConfig) -> usize {
        config.sliding_windows.iter().flatten().copied().fold(config.max_position_embeddings, usize::min)
    }

    /// Returns what llama.cpp is to divide each of RoPE's frequencies by, if the scaling goes into a tensor.
    pub fn rope_freqs(&self, config: &ModelConfig) -> Option<Vec<f32>> {
        let rope = config.rope.as_ref().filter(|_| self.reads_rope_freqs)?;
        matches!(rope.scaling, RopeScaling::Llama3 { .. } | RopeScaling::Yarn { .. }).then(|| rope.frequency_divisors())
    }

    pub fn add_metadata(&self, config: &ModelConfig, metadata: &mut Metadata) {
        let mut keys = ArchitectureKeys { prefix: self.name, metadata };
        keys.add("vocab_size", config.vocab_size);
        keys.add("context_length", self.context_length(config));
        keys.add("embedding_length", config.hidden_size);
        keys.add("block_count", config.num_layers());
        keys.add("feed_forward_length", config.intermediate_size);
        keys.add("attention.head_count", config.heads.num_heads);
        keys.add("attention.head_count_kv", config.heads.num_kv_heads);
        keys.add("attention.key_length", config.heads.head_dim);
        keys.add("attention.value_length", config.mla.map_or(config.heads.head_dim, |mla| mla.v_head_dim));
        if config.weight_names.has_layer_norm {
            keys.add("attention.layer_norm_epsilon", config.norm_eps);
            keys.add("use_parallel_residual", config.parallel_residual);
        } else {
            keys.add("attention.layer_norm_rms_epsilon", config.norm_eps);
        }
        if let Some(mla) = config.mla {
            keys.add("attention.q_lora_rank", mla.q_lora_rank.unwrap_or(0));
            keys.add("attention.kv_lora_rank", mla.kv_lora_rank);
        }
        if self.name.starts_with("granite") {
            let multipliers = config.multipliers;
            keys.add("embedding_scale", multipliers.embedding);
            keys.add("attention.scale", multipliers.attention * config.heads.softmax_scale());
            keys.add("residual_scale", multipliers.residual);
            keys.add("logit_scale", multipliers.logits.recip());
        }
        self.add_rope_keys(config, &mut keys);
        if let Some(moe) = &config.moe {
            self.add_moe_keys(config, moe, &mut keys);
        }
    }

    fn add_rope_keys(&self, config: &ModelConfig, keys: &mut ArchitectureKeys) {
        let Some(rope) = &config.rope else { return };
        keys.add("rope.freq_base", rope.theta as f32);
        keys.add("rope.dimension_count", rope.rotary_dim());
        match rope.scaling {
            RopeScaling::None | RopeScaling::Llama3 { .. } => {}
            RopeScaling::Linear { factor } => {
                keys.add("rope.scaling.type", "linear");
                keys.add("rope.scaling.factor", factor as f32);
            }
            RopeScaling::Yarn { attention_factor, .. } if self.reads_rope_freqs => {
                keys.add("rope.scaling.attn_factor", attention_factor as f32);
            }
            RopeScaling::Yarn { factor, original_max_positions, attention_factor, softmax_scale_factor, .. } => {
                keys.add("rope.scaling.type", "yarn");
                keys.add("rope.scaling.factor", factor as f32);
                keys.add("rope.scaling.original_context_length", original_max_positions as usize);
                let log_factor = factor.max(1.0).ln();
                if config.mla.is_none() {
                    // llama.cpp multiplies this by YaRN's default.
                    keys.add("rope.scaling.attn_factor", (attention_factor / (1.0 + 0.1 * log_factor)) as f32);
                } else {
                    // This is a tenth of `mscale_all_dim`.
                    let mscale = f64::from(softmax_scale_factor).sqrt();
                    keys.add("rope.scaling.yarn_log_multiplier", ((mscale - 1.0) / log_factor) as f32);
                }
            }
        }
    }

    fn add_moe_keys(&self, config: &ModelConfig, moe: &MoeConfig, keys: &mut ArchitectureKeys) {
        keys.add("expert_count", moe.router.num_experts);
        keys.add("expert_used_count", moe.router.top_k);
        keys.add("expert_feed_forward_length", moe.intermediate_size);
        let shared_size = moe.shared_intermediate_size.unwrap_or(0);
        if config.mla.is_some() {
            keys.add("leading_dense_block_count", moe.layers[0]);
            keys.add("expert_shared_count", shared_size / moe.intermediate_size);
            keys.add("expert_weights_scale", moe.router.routed_scaling_factor);
            keys.add("expert_weights_norm", moe.router.norm_topk_prob);
        } else if shared_size > 0 {
            keys.add("expert_shared_feed_forward_length", shared_size);
        }
    }
}

/// Adds keys under an architecture's name.
struct ArchitectureKeys<'a> {
    prefix: &'static str,
    metadata: &'a mut Metadata,
}

impl ArchitectureKeys<'_> {
    fn add(&mut self, key: &str, value: impl MetadataValue) {
        self.metadata.add(&format!("{}.{key}", self.prefix), value);
    }
}
