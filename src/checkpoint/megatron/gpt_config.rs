//! The hyperparameters of a Megatron GPT. Any setting that would make it other than a GPT-2 is refused by name.

use serde_json::json;

use super::yaml::{NemoYaml, ORIGINAL_YAML_HELP};
use crate::util::error::Result;

pub struct GptConfig {
    pub num_layers: usize,
    pub hidden_size: usize,
    pub ffn_hidden_size: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub layernorm_epsilon: f64,
    /// Whether GELU is the tanh approximation.
    pub approximate_gelu: bool,
    pub tie_word_embeddings: bool,
    /// Each rank's part of the vocabulary is padded to a multiple of this. It is `None` if `override_vocab_size` is
    /// set.
    pub make_vocab_size_divisible_by: Option<usize>,
}

impl GptConfig {
    /// Reads the config, with NeMo's defaults for the keys that are absent.
    pub fn from_yaml(yaml: &NemoYaml) -> Result<Self> {
        let hidden_size = yaml.required_size("hidden_size")?;
        let num_attention_heads = yaml.required_size("num_attention_heads")?;
        if !hidden_size.is_multiple_of(num_attention_heads) {
            return Err(yaml.key_error("num_attention_heads", "it does not divide `hidden_size`", ORIGINAL_YAML_HELP));
        }
        check_is_gpt2(yaml, num_attention_heads, hidden_size / num_attention_heads)?;

        // The fused kernel computes the approximate GELU.
        let is_gelu_fused = yaml.flag("bias_activation_fusion")?.or(yaml.flag("bias_gelu_fusion")?).unwrap_or(true);
        let vocab_multiple = yaml.size("make_vocab_size_divisible_by")?.unwrap_or(128);
        Ok(Self {
            num_layers: yaml.required_size("num_layers")?,
            hidden_size,
            ffn_hidden_size: yaml.size("ffn_hidden_size")?.unwrap_or(4 * hidden_size),
            num_attention_heads,
            max_position_embeddings: match yaml.size("max_position_embeddings")? {
                Some(positions) => positions,
                None => yaml.required_size("encoder_seq_length")?,
            },
            layernorm_epsilon: layernorm_epsilon(yaml)?,
            approximate_gelu: is_gelu_fused || yaml.flag("openai_gelu")? == Some(true),
            tie_word_embeddings: yaml.flag("share_embeddings_and_output_weights")?.unwrap_or(true),
            make_vocab_size_divisible_by: match yaml.size("override_vocab_size")? {
                Some(_) => None,
                None => Some(vocab_multiple),
            },
        })
    }
}

fn layernorm_epsilon(yaml: &NemoYaml) -> Result<f64> {
    let Some(value) = yaml.value("layernorm_epsilon")? else { return Ok(1e-5) };
    match value.as_f64() {
        Some(epsilon) if epsilon > 0.0 => Ok(epsilon),
        _ => Err(yaml.key_error("layernorm_epsilon", "it must be above 0", ORIGINAL_YAML_HELP)),
    }
}

/// Checks that every key that selects an architecture is absent or has the value that it has in GPT-2.
fn check_is_gpt2(yaml: &NemoYaml, num_heads: usize, head_dim: usize) -> Result<()> {
    for (key, supported) in [
        ("position_embedding_type", json!("learned_absolute")),
        ("normalization", json!("layernorm")),
        ("activation", json!("gelu")),
        ("transformer_block_type", json!("pre_ln")),
        ("attention_type", json!("multihead")),
        ("bias", json!(true)),
        ("normalize_attention_scores", json!(true)),
        ("headscale", json!(false)),
        ("megatron_legacy", json!(false)),
        ("mcore_gpt", json!(false)),
        ("transformer_engine", json!(false)),
        ("virtual_pipeline_model_parallel_size", json!(1)),
        ("num_moe_experts", json!(1)),
        ("num_query_groups", json!(num_heads)),
        ("kv_channels", json!(head_dim)),
    ] {
        let Some(value) = yaml.value(key)? else { continue };
        // An interpolation yields a float even where the value is whole.
        let is_same_number = value.is_number() && value.as_f64() == supported.as_f64();
        if value != supported && !is_same_number {
            let help = format!(
                "use a model in which it is {supported}; only GPTs of GPT-2's shape are read from Megatron shards"
            );
            return Err(yaml.key_error(key, format!("the variant {value} is not supported"), &help));
        }
    }
    Ok(())
}
