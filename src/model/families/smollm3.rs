//! SmolLM3: Llama with some layers that have no position embedding.

use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant, read_attention_types};
use crate::model::config::{LayerType, ModelConfig};
use crate::util::error::Result;

const SMOLLM3: LlamaVariant = LlamaVariant {
    class: "SmolLM3ForCausalLM",
    default_num_kv_heads: Some(4),
    default_max_positions: 32_768,
    default_rope_theta: 2e6,
    ..LLAMA
};

pub fn read(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    reader.ignore("max_window_layers");
    reader.set_default("tie_word_embeddings", true);
    let mut config = llama::read(reader, &SMOLLM3)?;
    let num_layers = config.num_layers();

    // Despite the field's name, a 1 marks a layer that has RoPE.
    let interval = reader.size("no_rope_layer_interval")?.unwrap_or(4);
    let layer_has_rope: Vec<bool> = match reader.take::<Vec<u8>>("no_rope_layers")? {
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => (1..=num_layers).map(|count| !count.is_multiple_of(interval)).collect(),
    };
    reader.ensure("no_rope_layers", layer_has_rope.len() >= num_layers, "as long as `num_hidden_layers`")?;

    let use_sliding_window = reader.flag("use_sliding_window")?;
    let window = reader.size("sliding_window")?;
    let types = read_attention_types(reader, num_layers, window, |layer| use_sliding_window && !layer_has_rope[layer])?;
    for (layer, layer_type) in types.into_iter().enumerate() {
        config.layer_types[layer] =
            LayerType::Attention { sliding_window: layer_type.sliding_window(), has_rope: layer_has_rope[layer] };
    }
    Ok(config)
}
