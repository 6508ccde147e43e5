//! The supported values of `model_type`, and the fields that are read alike for all of them.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::hf_config::HfConfigReader;
use super::{deepseek, gemma, gpt, granite, lfm2, llama, moe, olmo, phi3, qwen3_5, smollm3};
use crate::model::config::{LayerType, ModelConfig};
use crate::model::multimodal::{MULTIMODAL, Multimodal};
use crate::util::error::Result;

struct Family {
    model_type: &'static str,
    read: fn(&mut HfConfigReader) -> Result<ModelConfig>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", read: |reader| llama::read(reader, &llama::LLAMA) },
    Family { model_type: "mistral", read: |reader| llama::read(reader, &llama::MISTRAL) },
    Family { model_type: "qwen2", read: |reader| llama::read(reader, &llama::QWEN2) },
    Family { model_type: "qwen3", read: |reader| llama::read(reader, &llama::QWEN3) },
    Family { model_type: "qwen3_5_text", read: qwen3_5::read },
    Family { model_type: "gemma2", read: gemma::read_gemma2 },
    Family { model_type: "gemma3_text", read: gemma::read_gemma3 },
    Family { model_type: "granite", read: granite::read_granite },
    Family { model_type: "granitemoe", read: granite::read_granite_moe },
    Family { model_type: "granitemoehybrid", read: granite::read_granite_hybrid },
    Family { model_type: "lfm2", read: lfm2::read },
    Family { model_type: "olmo2", read: |reader| llama::read(reader, &olmo::OLMO2) },
    Family { model_type: "olmo3", read: olmo::read_olmo3 },
    Family { model_type: "phi3", read: phi3::read },
    Family { model_type: "smollm3", read: smollm3::read },
    Family { model_type: "gpt2", read: gpt::read_gpt2 },
    Family { model_type: "gpt_neox", read: gpt::read_gpt_neox },
    Family { model_type: "olmoe", read: moe::read_olmoe },
    Family { model_type: "qwen2_moe", read: moe::read_qwen2_moe },
    Family { model_type: "qwen3_moe", read: moe::read_qwen3_moe },
    Family { model_type: "mixtral", read: moe::read_mixtral },
    Family { model_type: "deepseek_v2", read: deepseek::read_deepseek_v2 },
];

impl ModelConfig {
    /// Reads `config.json`, and the end tokens of `generation_config.json`.
    pub fn read(config_path: &Path, generation_config_path: Option<&Path>) -> Result<Self> {
        let mut config = read_config(HfConfigReader::open(config_path)?)?;
        if let Some(path) = generation_config_path {
            read_eos_tokens(&mut HfConfigReader::open(path)?, &mut config)?;
        }
        Ok(config)
    }
}

fn read_config(mut reader: HfConfigReader) -> Result<ModelConfig> {
    let model_type: String = reader.required("model_type", HfConfigReader::take)?;
    if let Some(multimodal) = MULTIMODAL.iter().find(|multimodal| multimodal.model_type == model_type) {
        return read_text_tower(reader, multimodal);
    }
    let is_quantised = reader.take::<Value>("quantization_config")?.is_some();
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        let supported = FAMILIES.iter().map(|family| family.model_type).collect::<Vec<_>>().join(", ");
        let problem = format!("the architecture {model_type:?} is not supported");
        return Err(reader.error("model_type", problem, &format!("use a model of one of the families {supported}")));
    };
    let mut config = (family.read)(&mut reader)?;

    reader.allow_only("pruned_heads", &[json!({})])?;
    for flag in ["use_mrope", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"] {
        reader.allow_only(flag, &[json!(false)])?;
    }
    if is_quantised {
        let help = "use the model's original weights, in f32, f16 or bf16";
        return Err(reader.error("quantization_config", "quantised checkpoints are not supported", help));
    }

    for layer_type in &mut config.layer_types {
        // Some configs state a window that no sequence can fill, and the cache is simpler without it.
        if let LayerType::Attention { sliding_window, .. } = layer_type
            && config.sliding_rope.is_none()
        {
            sliding_window.take_if(|window| *window > config.max_position_embeddings);
        }
    }
    config.model_type = model_type;
    if let Some(initializer_range) = reader.take("initializer_range")? {
        config.initializer_range = initializer_range;
    }
    read_eos_tokens(&mut reader, &mut config)?;
    reader.deny_unknown_fields(is_ignored)?;
    Ok(config)
}

/// Reads the text model of a multimodal checkpoint. The fields beside `text_config` are about images, but for a few.
fn read_text_tower(mut reader: HfConfigReader, multimodal: &'static Multimodal) -> Result<ModelConfig> {
    let mut text_reader = reader.required("text_config", HfConfigReader::nested)?;
    text_reader.set_default("model_type", multimodal.text_model_type);
    text_reader.ignore("architectures");
    if let Some(quantization) = reader.take::<Value>("quantization_config")? {
        text_reader.set("quantization_config", quantization);
    }
    let mut config = read_config(text_reader)?;
    config.multimodal = Some(multimodal);
    config.tie_word_embeddings |= reader.take("tie_word_embeddings")?.unwrap_or(multimodal.default_tie_word_embeddings);
    read_eos_tokens(&mut reader, &mut config)?;
    Ok(config)
}

/// Adds the tokens of `eos_token_id` to the end tokens of `config`.
fn read_eos_tokens(reader: &mut HfConfigReader, config: &mut ModelConfig) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum TokenIds {
        One(u32),
        Several(Vec<u32>),
    }

    let tokens = match reader.take("eos_token_id")? {
        None => Vec::new(),
        Some(TokenIds::One(token)) => vec![token],
        Some(TokenIds::Several(tokens)) => tokens,
    };
    for token in tokens {
        config.add_eos_token(token);
    }
    Ok(())
}

/// Returns whether a field of `config.json` is one that cannot change what a frozen model computes.
fn is_ignored(field: &str) -> bool {
    const PROVENANCE: &str = "is_llama_config name_or_path tokenizer_class transformers.js_config auto_map dtype \
        torch_dtype id2label label2id num_labels problem_type task_specific_params finetuning_task prefix";
    const PRETRAINING: &str = "attention_dropout pretraining_tp gradient_checkpointing attn_pdrop embd_pdrop \
        resid_pdrop hidden_dropout classifier_dropout attention_probs_dropout_prob hidden_dropout_prob n_ctx \
        router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux ep_size";
    const PYTHON_RUNTIME: &str = "use_cache return_dict torchscript use_bfloat16 tf_legacy_loss \
        chunk_size_feed_forward output_attentions output_hidden_states output_scores output_past attn_implementation \
        use_flash_attention_2 is_decoder reorder_and_upcast_attn output_router_logits log_expert_weights \
        expert_log_dir";
    const DECODING_DEFAULTS: &str = "max_length min_length max_sequence_length do_sample temperature top_k top_p \
        typical_p early_stopping num_beams num_beam_groups diversity_penalty repetition_penalty length_penalty \
        no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences return_dict_in_generate \
        remove_invalid_values";
    const PREFIXES: [&str; 3] = ["_", "unsloth_", "summary_"];
    const SUFFIXES: [&str; 2] = ["_version", "_token_id"];

    let lists = [PROVENANCE, PRETRAINING, PYTHON_RUNTIME, DECODING_DEFAULTS];
    lists.iter().flat_map(|list| list.split(' ')).any(|ignored| ignored == field)
        || PREFIXES.iter().any(|prefix| field.starts_with(prefix))
        || SUFFIXES.iter().any(|suffix| field.ends_with(suffix))
}
