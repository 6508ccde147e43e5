//! A model's config as one of llama.cpp's architectures.
//!
//! llama.cpp has fixed code for each, which ignores the keys that it has no use for. So whatever that code lacks is
//! refused here, since the file would load and give other answers.

use crate::backend::Activation;
use crate::model::{LayerType, ModelConfig, MoeConfig, RopeScaling};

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
    pub reads_rope_freqs: bool,
    /// Whether `q_proj`, `k_proj` and `v_proj` have biases, or `None` if it takes any linear layer with or without.
    qkv_bias: Option<bool>,
    /// Whether it scales the chosen experts' weights to a sum of 1, or `None` if a key says so.
    norm_topk_prob: Option<bool>,
    /// Whether it has Llama's MLP even where the checkpoint has one matrix for the gate and the up projection.
    pub splits_fused_mlp: bool,
    /// If it has a sliding window: all layers have it but the last of every so many.
    pub sliding_period: Option<usize>,
}

const LLAMA: Architecture = Architecture {
    name: "llama",
    interleaves_rope: true,
    needs_lm_head: false,
    reads_rope_freqs: true,
    qkv_bias: None,
    norm_topk_prob: Some(true),
    splits_fused_mlp: false,
    sliding_period: None,
};
const QWEN3: Architecture =
    Architecture { name: "qwen3", interleaves_rope: false, reads_rope_freqs: false, qkv_bias: Some(false), ..LLAMA };
const QWEN2: Architecture = Architecture { name: "qwen2", qkv_bias: Some(true), ..QWEN3 };

impl Architecture {
    /// Returns the architecture of a model, or else what the model has that llama.cpp lacks.
    pub fn of(config: &ModelConfig) -> Result<Self, String> {
        let architecture = match config.model_type.as_str() {
            "llama" | "mistral" | "mixtral" => LLAMA,
            "granite" | "granitemoe" | "granitemoehybrid" => {
                let name = if config.moe.is_some() { "granitemoe" } else { "granite" };
                Self { name, splits_fused_mlp: true, ..LLAMA }
            }
            "smollm3" => Self { name: "smollm3", interleaves_rope: true, ..QWEN3 },
            "olmo2" => Self { name: "olmo2", needs_lm_head: true, ..QWEN3 },
            "olmo3" => Self { name: "olmo2", needs_lm_head: true, sliding_period: Some(4), ..QWEN3 },
            "phi3" => Self { name: "phi3", ..QWEN3 },
            "gemma2" => Self { name: "gemma2", sliding_period: Some(2), ..QWEN3 },
            "gemma3_text" => Self { name: "gemma3", sliding_period: Some(6), ..QWEN3 },
            "lfm2" => Self { name: "lfm2", ..QWEN3 },
            "qwen3_5_text" => Self { name: "qwen35", ..QWEN3 },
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
        if self.context_length(config) < config.max_position_embeddings.min(MIN_CONTEXT_LENGTH) {
            return Some(self.context_limit(config));
        }
        if let Some(feature) = self.missing_layer_feature(config) {
            return Some(feature);
        }
        if self.name == "gemma2" && !config.tie_word_embeddings {
            return Some("an LM head that is not the embedding");
        }
        if self.name == "gemma2" && config.attn_logit_softcapping.and(config.final_logit_softcapping).is_none() {
            return Some("logits without a softcap");
        }
        if self.name.starts_with("granite") && config.rope.is_none() {
            return Some("attention without RoPE");
        }
        if config.clip_qkv.is_some() {
            return Some("`clip_qkv`");
        }
        if config.activation == Activation::Relu
            || (self.name.starts_with("gemma") && config.activation != Activation::GeluTanh)
        {
            return Some("this activation");
        }
        if self.name == "olmoe" && config.heads.num_kv_groups() > 1 {
            return Some("grouped-query attention");
        }
        if self.name != "phi3" && config.cache_spec().long_rope_threshold.is_some() {
            return Some("LongRoPE");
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

    /// llama.cpp has a fixed order of layers for each architecture but LFM2.
    fn missing_layer_feature(&self, config: &ModelConfig) -> Option<&'static str> {
        for (count, layer_type) in (1_usize..).zip(&config.layer_types) {
            let slides = self.sliding_period.map(|period| !count.is_multiple_of(period));
            match *layer_type {
                LayerType::Attention { has_rope, .. }
                    if self.name == "smollm3" && has_rope == count.is_multiple_of(4) =>
                {
                    return Some("this choice of `no_rope_layers`");
                }
                LayerType::Attention { sliding_window, .. }
                    if slides.is_some_and(|slides| slides != sliding_window.is_some())
                        && (config.sliding_window().is_some() || config.sliding_rope.is_some()) =>
                {
                    return Some("this order of `layer_types`");
                }
                LayerType::ShortConv { has_bias: true, .. } => return Some("`conv_bias`"),
                LayerType::GatedDeltaNet(net) if net.heads.key_dim != net.heads.value_dim => {
                    return Some("keys and values of different widths in linear attention");
                }
                _ => {}
            }
            if self.name == "qwen35"
                && layer_type.is_attention() != count.is_multiple_of(full_attention_interval(config))
            {
                return Some("this order of `layer_types`");
            }
        }
        None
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

    /// Returns the longest sequence on which llama.cpp computes what the model does.
    ///
    /// Most of its architectures attend to all positions, which comes to the same within a sliding window. It also
    /// chooses between LongRoPE's frequencies by the size of its cache and not by a sequence's length, so the file has
    /// only those of short sequences.
    pub fn context_length(&self, config: &ModelConfig) -> usize {
        let ignored_window = config.sliding_window().filter(|_| self.sliding_period.is_none());
        let limits = [ignored_window, config.cache_spec().long_rope_threshold];
        limits.into_iter().flatten().fold(config.max_position_embeddings, usize::min)
    }

    /// Names what makes [`Self::context_length`] shorter than the model's own.
    pub fn context_limit(&self, config: &ModelConfig) -> &'static str {
        let is_window = config.sliding_window() == Some(self.context_length(config));
        if is_window { "`sliding_window`" } else { "LongRoPE's change of frequencies with a sequence's length" }
    }

    /// Returns what llama.cpp is to divide each of RoPE's frequencies by, and the names of the tensors that it reads this
    /// from. There are none unless the scaling goes into a tensor.
    pub fn rope_divisors(&self, config: &ModelConfig) -> (Vec<f32>, &'static [&'static str]) {
        let Some(rope) = &config.rope else { return (Vec::new(), &[]) };
        let names: &[&str] = match rope.scaling {
            RopeScaling::Llama3 { .. } | RopeScaling::Yarn { .. } if self.reads_rope_freqs => &["rope_freqs.weight"],
            _ if rope.long.is_some() => &["rope_factors_long.weight", "rope_factors_short.weight"],
            _ => &[],
        };
        (rope.frequency_divisors(), names)
    }

    /// Returns what the queries must be multiplied by. For Gemma, llama.cpp infers the scale of the attention scores from
    /// the number of layers.
    pub fn query_scale(&self, config: &ModelConfig) -> f32 {
        let assumed_width = match (self.name, config.num_layers()) {
            ("gemma2", 46) | ("gemma3", 62) => config.hidden_size / config.heads.num_heads,
            ("gemma2" | "gemma3", _) => config.heads.head_dim,
            _ => return 1.0,
        };
        config.multipliers.attention * (assumed_width as f32 / config.heads.head_dim as f32).sqrt()
    }
}

/// Returns the number of layers up to the first with attention.
pub fn full_attention_interval(config: &ModelConfig) -> usize {
    config.layer_types.iter().take_while(|layer| !layer.is_attention()).count() + 1
}
