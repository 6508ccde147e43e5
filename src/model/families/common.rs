//! What the readers of all families share.

use super::hf_config::HfConfigReader;
use crate::backend::HeadConfig;
use crate::model::config::{Biases, ModelConfig, Multipliers};
use crate::model::weight_names::WeightNames;
use crate::util::error::Result;

const MAX_LAYERS: usize = 4096;

/// Returns the config that each family starts from: dense layers with biases and full attention, and as yet neither a
/// vocabulary nor a context.
pub fn base_config(
    weight_names: &'static WeightNames,
    hidden_size: usize,
    heads: HeadConfig,
    num_layers: usize,
) -> ModelConfig {
    ModelConfig {
        model_type: String::new(),
        weight_names,
        vocab_size: 0,
        hidden_size,
        intermediate_size: 4 * hidden_size,
        heads,
        sliding_windows: vec![None; num_layers],
        rope: None,
        activation: None,
        parallel_residual: false,
        initializer_range: 0.02,
        norm_eps: 1e-5,
        biases: Biases { qkv: true, o_proj: true, mlp: true },
        qk_norm: None,
        clip_qkv: None,
        mla: None,
        moe: None,
        multipliers: Multipliers { embedding: 1.0, attention: 1.0, residual: 1.0, logits: 1.0 },
        tie_word_embeddings: false,
        max_position_embeddings: 0,
        eos_token_ids: Vec::new(),
    }
}

/// Reads the number of layers from `field`, which is required unless there is a `default`.
pub fn read_num_layers(reader: &mut HfConfigReader, field: &str, default: Option<usize>) -> Result<usize> {
    let num_layers = reader.required(field, |reader, field| Ok(reader.size(field)?.or(default)))?;
    reader.ensure(field, num_layers <= MAX_LAYERS, &format!("at most {MAX_LAYERS}"))?;
    Ok(num_layers)
}
