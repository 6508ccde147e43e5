//! The keys of a GGUF file that give a model's sizes and options.

use super::architecture::{Architecture, full_attention_interval};
use super::file::{Metadata, MetadataValue};
use crate::model::{LayerType, ModelConfig, MoeConfig, RopeScaling};

impl Architecture {
    pub fn add_metadata(&self, config: &ModelConfig, metadata: &mut Metadata) {
        let mut keys = ArchitectureKeys { prefix: self.name, metadata };
        keys.add("vocab_size", config.vocab_size);
        keys.add("context_length", self.context_length(config));
        keys.add("embedding_length", config.hidden_size);
        keys.add("block_count", config.num_layers());
        keys.add("feed_forward_length", config.intermediate_size);
        keys.add("attention.head_count", config.heads.num_heads);
        if self.name == "lfm2" {
            // A layer without key-value heads is a convolution.
            let num_kv_heads = |layer: &LayerType| {
                if layer.is_attention() { config.heads.num_kv_heads as i32 } else { 0 }
            };
            keys.add("attention.head_count_kv", config.layer_types.iter().map(num_kv_heads).collect::<Vec<_>>());
        } else {
            keys.add("attention.head_count_kv", config.heads.num_kv_heads);
        }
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
        if let Some(cap) = config.attn_logit_softcapping {
            keys.add("attn_logit_softcapping", cap);
        }
        if let Some(cap) = config.final_logit_softcapping {
            keys.add("final_logit_softcapping", cap);
        }
        self.add_layer_keys(config, &mut keys);
        self.add_rope_keys(config, &mut keys);
        if let Some(moe) = &config.moe {
            self.add_moe_keys(config, moe, &mut keys);
        }
    }

    fn add_layer_keys(&self, config: &ModelConfig, keys: &mut ArchitectureKeys) {
        if self.sliding_period.is_some() {
            keys.add("attention.sliding_window", config.sliding_window().unwrap_or(config.max_position_embeddings));
        }
        match config.layer_types.iter().find(|layer| !layer.is_attention()) {
            Some(&LayerType::ShortConv { kernel_size, .. }) => keys.add("shortconv.l_cache", kernel_size),
            Some(LayerType::GatedDeltaNet(net)) => {
                keys.add("ssm.conv_kernel", net.kernel_size);
                keys.add("ssm.state_size", net.heads.key_dim);
                keys.add("ssm.group_count", net.num_key_heads);
                keys.add("ssm.time_step_rank", net.heads.num_heads);
                keys.add("ssm.inner_size", net.value_size());
                keys.add("full_attention_interval", full_attention_interval(config));
            }
            _ => {}
        }
    }

    fn add_rope_keys(&self, config: &ModelConfig, keys: &mut ArchitectureKeys) {
        let Some(rope) = &config.rope else { return };
        keys.add("rope.freq_base", rope.theta as f32);
        keys.add("rope.dimension_count", rope.rotary_dim());
        if let Some(sliding_rope) = &config.sliding_rope {
            keys.add("rope.freq_base_swa", sliding_rope.theta as f32);
        }
        if let Some(long) = &rope.long {
            keys.add("rope.scaling.original_context_length", long.threshold);
            keys.add("rope.scaling.attn_factor", rope.attention_factor);
        }
        if self.name == "qwen35" {
            // Multimodal RoPE deals a head's pairs out to three positions in turn. In text the three are equal.
            let num_pairs = rope.rotary_dim() as i32 / 2;
            keys.add("rope.dimension_sections", vec![(num_pairs + 2) / 3, (num_pairs + 1) / 3, num_pairs / 3, 0]);
        }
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
