//! Maps each family's `config.json` onto the one decoder. A field is honoured or refused by name.

mod fields;
mod rope;

use std::path::Path;

use fields::Fields;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::architecture::{Architecture, Biases};
use crate::backend::Heads;
use crate::error::Result;
use crate::files::read_json;

/// What sets a family apart, with the values that `transformers` gives to absent fields.
struct Family {
    name: &'static str,
    class: &'static str,
    /// Whether q, k and v have biases whatever the config says.
    qkv_bias: bool,
    qk_norm: bool,
    windows: Windows,
    default_key_heads: Option<usize>,
    default_head_width: Option<usize>,
    default_positions: usize,
}

enum Windows {
    Never,
    EveryLayer,
    /// By `layer_types`, or else from `max_window_layers` on, and only with `use_sliding_window`.
    ChosenLayers,
}

const LLAMA: Family = Family {
    name: "llama",
    class: "LlamaForCausalLM",
    qkv_bias: false,
    qk_norm: false,
    windows: Windows::Never,
    default_key_heads: None,
    default_head_width: None,
    default_positions: 2048,
};
const MISTRAL: Family = Family {
    name: "mistral",
    class: "MistralForCausalLM",
    windows: Windows::EveryLayer,
    default_key_heads: Some(8),
    default_positions: 131_072,
    ..LLAMA
};
const QWEN2: Family = Family {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    qkv_bias: true,
    windows: Windows::ChosenLayers,
    default_key_heads: Some(32),
    default_positions: 32_768,
    ..LLAMA
};
const QWEN3: Family = Family {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    qkv_bias: false,
    qk_norm: true,
    default_head_width: Some(128),
    ..QWEN2
};
const FAMILIES: [Family; 4] = [LLAMA, MISTRAL, QWEN2, QWEN3];

const MOST_LAYERS: usize = 4096;

/// Fields that cannot change what a frozen model computes.
fn is_inert(name: &str) -> bool {
    const PROVENANCE: &str = "is_llama_config name_or_path tokenizer_class transformers.js_config auto_map dtype torch_dtype \
        id2label label2id num_labels problem_type task_specific_params finetuning_task prefix";
    const PRETRAINING: &str = "initializer_range attention_dropout pretraining_tp gradient_checkpointing";
    const PYTHON_RUNTIME: &str = "use_cache return_dict torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward \
        output_attentions output_hidden_states output_scores output_past attn_implementation use_flash_attention_2 is_decoder";
    const DECODING_DEFAULTS: &str = "max_length min_length max_sequence_length do_sample temperature top_k top_p typical_p \
        early_stopping num_beams num_beam_groups diversity_penalty repetition_penalty length_penalty no_repeat_ngram_size \
        encoder_no_repeat_ngram_size num_return_sequences return_dict_in_generate remove_invalid_values";
    [PROVENANCE, PRETRAINING, PYTHON_RUNTIME, DECODING_DEFAULTS]
        .iter()
        .flat_map(|list| list.split(' '))
        .any(|inert| inert == name)
        || name.starts_with('_')
        || name.starts_with("unsloth_")
        || name.ends_with("_version")
        || name.ends_with("_token_id")
}

impl Architecture {
    /// Reads `config.json`, and the end tokens of `generation_config.json`.
    pub fn read(config: &Path, generation_config: Option<&Path>) -> Result<Self> {
        let object = |path| {
            read_json::<Map<String, Value>>(path, "download or copy the file again").map(|map| Fields::new(path, map))
        };
        let mut architecture = Self::from_fields(object(config)?)?;
        if let Some(path) = generation_config {
            for token in end_tokens(&mut object(path)?)? {
                architecture.add_end_token(token);
            }
        }
        Ok(architecture)
    }

    pub fn add_end_token(&mut self, token: u32) {
        if (token as usize) < self.vocabulary && !self.end_tokens.contains(&token) {
            self.end_tokens.push(token);
        }
    }

    fn from_fields(mut config: Fields) -> Result<Self> {
        let name: String = config.required("model_type", Fields::take)?;
        let Some(family) = FAMILIES.iter().find(|family| family.name == name) else {
            let remedy =
                format!("use a model of one of the families {}", FAMILIES.map(|family| family.name).join(", "));
            return Err(config.refuse("model_type", format!("the architecture {name:?} is not supported"), &remedy));
        };
        config.only("architectures", &[json!([family.class]), json!(["LLaMAForCausalLM"])])?;
        config.only("hidden_act", &[json!("silu"), json!("swish")])?;
        config.only("pruned_heads", &[json!({})])?;
        for switch in ["use_mrope", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"] {
            config.only(switch, &[json!(false)])?;
        }
        if config.take::<Value>("quantization_config")?.is_some() {
            let remedy = "use the model's original weights, in f32, f16 or bf16";
            return Err(config.refuse("quantization_config", "quantised checkpoints are not supported", remedy));
        }

        let hidden = config.required("hidden_size", Fields::size)?;
        let layers = config.required("num_hidden_layers", Fields::size)?;
        config.ensure("num_hidden_layers", layers <= MOST_LAYERS, &format!("at most {MOST_LAYERS}"))?;
        let heads = read_heads(&mut config, family, hidden)?;
        let positions = config.size("max_position_embeddings")?.unwrap_or(family.default_positions);
        let (rope, context) = rope::read(&mut config, heads.width, positions)?;
        let attention_bias = config.flag("attention_bias")?;
        let mut architecture = Self {
            family: name,
            vocabulary: config.required("vocab_size", Fields::size)?,
            hidden,
            intermediate: config.required("intermediate_size", Fields::size)?,
            heads,
            windows: read_windows(&mut config, family, layers)?,
            rope,
            norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            biases: Biases {
                qkv: attention_bias || family.qkv_bias,
                attention_output: attention_bias && !family.qkv_bias,
                mlp: config.flag("mlp_bias")?,
            },
            qk_norm: family.qk_norm,
            tied_head: config.flag("tie_word_embeddings")?,
            context,
            end_tokens: Vec::new(),
        };
        end_tokens(&mut config)?.into_iter().for_each(|token| architecture.add_end_token(token));
        config.finish(is_inert)?;
        Ok(architecture)
    }
}

fn read_heads(config: &mut Fields, family: &Family, hidden: usize) -> Result<Heads> {
    let queries = config.required("num_attention_heads", Fields::size)?;
    // An absent field has the family's default, but a null one means no grouping.
    let default_keys = family.default_key_heads.filter(|_| !config.contains("num_key_value_heads"));
    let keys = config.size("num_key_value_heads")?.or(default_keys).unwrap_or(queries);
    config.ensure("num_key_value_heads", queries.is_multiple_of(keys), "a divisor of `num_attention_heads`")?;
    let width = config.size("head_dim")?.or(family.default_head_width).unwrap_or(hidden / queries);
    config.ensure("head_dim", width > 0 && width.is_multiple_of(2), "even and above 0")?;
    Ok(Heads { queries, keys, width })
}

fn read_windows(config: &mut Fields, family: &Family, layers: usize) -> Result<Vec<Option<usize>>> {
    #[derive(Clone, Copy, PartialEq, Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum LayerType {
        FullAttention,
        SlidingAttention,
    }

    let read_window = |config: &mut Fields| {
        if config.contains("sliding_window") { config.size("sliding_window") } else { Ok(Some(4096)) }
    };
    match family.windows {
        Windows::Never => Ok(vec![None; layers]),
        Windows::EveryLayer => Ok(vec![read_window(config)?; layers]),
        Windows::ChosenLayers => {
            let (window, enabled) = (read_window(config)?, config.flag("use_sliding_window")?);
            let window = window.filter(|_| enabled);
            let first = config.take::<usize>("max_window_layers")?.unwrap_or(28);
            let Some(types) = config.take::<Vec<LayerType>>("layer_types")? else {
                return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
            };
            config.ensure("layer_types", types.len() == layers, "as long as `num_hidden_layers`")?;
            let has_window = window.is_some() || !types.contains(&LayerType::SlidingAttention);
            config.ensure("layer_types", has_window, "all `full_attention` when there is no sliding window")?;
            Ok(types.into_iter().map(|kind| window.filter(|_| kind == LayerType::SlidingAttention)).collect())
        }
    }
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
