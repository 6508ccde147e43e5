//! What the readers of all families share.

use super::hf_config::HfConfigReader;
use crate::backend::{Activation, HeadConfig};
use crate::model::config::{Biases, LayerType, ModelConfig, Multipliers};
use crate::model::weight_names::WeightNames;
use crate::util::error::Result;

const MAX_LAYERS: usize = 4096;
const MAX_KERNEL_SIZE: usize = 64;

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
        layer_types: vec![LayerType::FULL_ATTENTION; num_layers],
        rope: None,
        sliding_rope: None,
        activation: Activation::Silu,
        parallel_residual: false,
        initializer_range: 0.02,
        norm_eps: 1e-5,
        biases: Biases { qkv: true, o_proj: true, mlp: true },
        qk_norm: None,
        clip_qkv: None,
        attn_output_gate: false,
        attn_logit_softcapping: None,
        final_logit_softcapping: None,
        mla: None,
        moe: None,
        multipliers: Multipliers { embedding: 1.0, attention: 1.0, residual: 1.0, logits: 1.0 },
        tie_word_embeddings: false,
        max_position_embeddings: 0,
        eos_token_ids: Vec::new(),
        multimodal: None,
    }
}

/// Reads the number of layers from `field`, which is required unless there is a `default`.
pub fn read_num_layers(reader: &mut HfConfigReader, field: &str, default: Option<usize>) -> Result<usize> {
    let num_layers = reader.required(field, |reader, field| Ok(reader.size(field)?.or(default)))?;
    reader.ensure(field, num_layers <= MAX_LAYERS, &format!("at most {MAX_LAYERS}"))?;
    Ok(num_layers)
}

pub fn read_activation(reader: &mut HfConfigReader, field: &str, default: Activation) -> Result<Activation> {
    match reader.take::<String>(field)?.as_deref() {
        None => Ok(default),
        Some("gelu" | "gelu_python") => Ok(Activation::Gelu),
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_accurate") => Ok(Activation::GeluTanh),
        Some("relu") => Ok(Activation::Relu),
        Some(other) => {
            Err(reader.error(field, format!("{other:?} is not supported"), "use a model with gelu, gelu_new or relu"))
        }
    }
}

/// Reads `layer_types`, each of whose entries is the name of one of the `known` types. Without that field, `default`
/// gives each layer's type by its index.
pub fn read_layer_types(
    reader: &mut HfConfigReader,
    num_layers: usize,
    known: &[(&str, LayerType)],
    default: impl Fn(usize) -> LayerType,
) -> Result<Vec<LayerType>> {
    let Some(names) = reader.take::<Vec<String>>("layer_types")? else {
        return Ok((0..num_layers).map(default).collect());
    };
    reader.ensure("layer_types", names.len() == num_layers, "as long as `num_hidden_layers`")?;
    let mut layer_types = Vec::new();
    for name in names {
        let Some(&(_, layer_type)) = known.iter().find(|(known_name, _)| *known_name == name) else {
            let known_names: Vec<&str> = known.iter().map(|&(name, _)| name).collect();
            let help = format!("use a model whose layers are all {}", known_names.join(" or "));
            return Err(reader.error("layer_types", format!("{name:?} is not supported in this model"), &help));
        };
        layer_types.push(layer_type);
    }
    Ok(layer_types)
}

/// Reads the kernel size of a convolution.
pub fn read_kernel_size(reader: &mut HfConfigReader, field: &str, default: usize) -> Result<usize> {
    let kernel_size = reader.size(field)?.unwrap_or(default);
    reader.ensure(field, (2..=MAX_KERNEL_SIZE).contains(&kernel_size), &format!("from 2 to {MAX_KERNEL_SIZE}"))?;
    Ok(kernel_size)
}
