//! Maps each family's `config.json` onto the one decoder. A field is honoured or refused by name.

mod fields;
mod gpt;
mod llama;
mod rope;
mod sparse;

use std::path::Path;

use fields::Fields;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::architecture::{Biases, ModelConfig, Multipliers};
use super::design::WeightNames;
use crate::backend::HeadConfig;
use crate::util::error::Result;
use crate::util::files::{REDOWNLOAD_HELP, read_json};

const MOST_LAYERS: usize = 4096;

/// Fields that cannot change what a frozen model computes.
fn is_inert(name: &str) -> bool {
    const PROVENANCE: &str = "is_llama_config name_or_path tokenizer_class transformers.js_config auto_map dtype torch_dtype \
        id2label label2id num_labels problem_type task_specific_params finetuning_task prefix";
    const PRETRAINING: &str = "attention_dropout pretraining_tp gradient_checkpointing attn_pdrop embd_pdrop resid_pdrop \
        hidden_dropout classifier_dropout attention_probs_dropout_prob hidden_dropout_prob n_ctx \
        router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux ep_size";
    const PYTHON_RUNTIME: &str = "use_cache return_dict torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward \
        output_attentions output_hidden_states output_scores output_past attn_implementation use_flash_attention_2 is_decoder \
        reorder_and_upcast_attn output_router_logits log_expert_weights expert_log_dir";
    const DECODING_DEFAULTS: &str = "max_length min_length max_sequence_length do_sample temperature top_k top_p typical_p \
        early_stopping num_beams num_beam_groups diversity_penalty repetition_penalty length_penalty no_repeat_ngram_size \
        encoder_no_repeat_ngram_size num_return_sequences return_dict_in_generate remove_invalid_values";
    [PROVENANCE, PRETRAINING, PYTHON_RUNTIME, DECODING_DEFAULTS]
        .iter()
        .flat_map(|list| list.split(' '))
        .any(|inert| inert == name)
        || name.starts_with('_')
        || name.starts_with("unsloth_")
        || name.starts_with("summary_")
        || name.ends_with("_version")
        || name.ends_with("_token_id")
}

impl ModelConfig {
    /// Reads `config.json`, and the end tokens of `generation_config.json`.
    pub fn read(config: &Path, generation_config: Option<&Path>) -> Result<Self> {
        let object = |path| read_json::<Map<String, Value>>(path, REDOWNLOAD_HELP).map(|map| Fields::new(path, map));
        let mut architecture = Self::from_fields(object(config)?)?;
        if let Some(path) = generation_config {
            for token in end_tokens(&mut object(path)?)? {
                architecture.add_eos_token(token);
            }
        }
        Ok(architecture)
    }

    pub fn add_eos_token(&mut self, token: u32) {
        if (token as usize) < self.vocab_size && !self.eos_token_ids.contains(&token) {
            self.eos_token_ids.push(token);
        }
    }

    fn from_fields(mut config: Fields) -> Result<Self> {
        let name: String = config.required("model_type", Fields::take)?;
        let is_quantised = config.take::<Value>("quantization_config")?.is_some();
        let mut architecture = match (&name[..], llama::FAMILIES.iter().find(|family| family.name == name)) {
            (_, Some(family)) => llama::read(&mut config, family)?,
            _ if let Some((_, read)) = sparse::FAMILIES.iter().find(|(own, _)| *own == name) => read(&mut config)?,
            ("gpt2", _) => gpt::read_gpt2(&mut config)?,
            ("gpt_neox", _) => gpt::read_neox(&mut config)?,
            _ => {
                let families = llama::FAMILIES.map(|family| family.name).join(", ");
                let sparse = sparse::FAMILIES.map(|(name, _)| name).join(", ");
                let remedy = format!("use a model of one of the families {families}, gpt2, gpt_neox, {sparse}");
                return Err(config.refuse(
                    "model_type",
                    format!("the architecture {name:?} is not supported"),
                    &remedy,
                ));
            }
        };
        config.only("pruned_heads", &[json!({})])?;
        for switch in ["use_mrope", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"] {
            config.only(switch, &[json!(false)])?;
        }
        if is_quantised {
            let remedy = "use the model's original weights, in f32, f16 or bf16";
            return Err(config.refuse("quantization_config", "quantised checkpoints are not supported", remedy));
        }

        architecture.model_type = name;
        if let Some(deviation) = config.take::<f32>("initializer_range")? {
            architecture.initializer_range = deviation;
        }
        end_tokens(&mut config)?.into_iter().for_each(|token| architecture.add_eos_token(token));
        config.finish(is_inert)?;
        Ok(architecture)
    }
}

/// What the families start from: an ordinary block with biases, and as yet no vocabulary.
fn common(
    design: &'static WeightNames,
    hidden: usize,
    heads: HeadConfig,
    layers: usize,
    context: usize,
) -> ModelConfig {
    ModelConfig {
        model_type: String::new(),
        weight_names: design,
        vocab_size: 0,
        hidden_size: hidden,
        intermediate_size: 4 * hidden,
        heads,
        sliding_windows: vec![None; layers],
        rope: None,
        activation: None,
        parallel_residual: false,
        initializer_range: 0.02,
        norm_eps: 1e-5,
        biases: Biases { qkv: true, attention_output: true, mlp: true },
        qk_norm: None,
        clip_qkv: None,
        mla: None,
        moe: None,
        multipliers: Multipliers { embedding: 1.0, scores: 1.0, residual: 1.0, logits: 1.0 },
        tie_word_embeddings: false,
        max_position_embeddings: context,
        eos_token_ids: Vec::new(),
    }
}

fn read_layers(config: &mut Fields, name: &str, default: Option<usize>) -> Result<usize> {
    let layers = config.required(name, |config, name| Ok(config.size(name)?.or(default)))?;
    config.ensure(name, layers <= MOST_LAYERS, &format!("at most {MOST_LAYERS}")).map(|()| layers)
}

fn end_tokens(config: &mut Fields) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum Tokens {
        One(u32),
        Several(Vec<u32>),
    }

    Ok(match config.take("eos_token_id")? {
        None => Vec::new(),
        Some(Tokens::One(token)) => vec![token],
        Some(Tokens::Several(tokens)) => tokens,
    })
}
