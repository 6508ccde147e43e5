//! GPT-2 and GPT-NeoX.

use serde_json::json;

use super::fields::Fields;
use super::{common, read_layers, rope};
use crate::backend::{Activation, HeadConfig};
use crate::model::architecture::{Biases, ModelConfig};
use crate::model::design::{GPT2, NEOX};
use crate::util::error::Result;

pub fn read_gpt2(config: &mut Fields) -> Result<ModelConfig> {
    config.only("architectures", &[json!(["GPT2LMHeadModel"]), json!(["GPT2Model"])])?;
    config.only("scale_attn_weights", &[json!(true)])?;
    config.only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    config.only("n_special", &[json!(0)])?;
    config.only("predict_special_tokens", &[json!(true), json!(false)])?;
    // `transformers` takes the other families' names for these too.
    let spelling = |own, other| if config.contains(other) && !config.contains(own) { other } else { own };
    let [hidden, heads, layers, positions] = [
        spelling("n_embd", "hidden_size"),
        spelling("n_head", "num_attention_heads"),
        spelling("n_layer", "num_hidden_layers"),
        spelling("n_positions", "max_position_embeddings"),
    ];
    let (hidden, context) = (config.size(hidden)?.unwrap_or(768), config.size(positions)?.unwrap_or(1024));
    let (heads, layers) = (read_heads(config, heads, 12, hidden)?, read_layers(config, layers, Some(12))?);
    Ok(ModelConfig {
        vocab_size: config.size("vocab_size")?.unwrap_or(50_257),
        intermediate_size: config.size("n_inner")?.unwrap_or(4 * hidden),
        activation: Some(read_activation(config, "activation_function")?.unwrap_or(Activation::GeluTanh)),
        norm_eps: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
        tie_word_embeddings: config.take("tie_word_embeddings")?.unwrap_or(true),
        ..common(&GPT2, hidden, heads, layers, context)
    })
}

pub fn read_neox(config: &mut Fields) -> Result<ModelConfig> {
    config.only("architectures", &[json!(["GPTNeoXForCausalLM"])])?;
    let hidden = config.required("hidden_size", Fields::size)?;
    let heads = read_heads(config, "num_attention_heads", 64, hidden)?;
    let layers = read_layers(config, "num_hidden_layers", None)?;
    let (share, theta) =
        (config.positive("rotary_pct")?.unwrap_or(0.25), config.positive("rotary_emb_base")?.unwrap_or(1e4));
    let positions = config.size("max_position_embeddings")?.unwrap_or(2048);
    let (rope, context) = rope::read(config, heads.head_dim, positions, theta, Some(share))?;
    let attention_bias = config.take("attention_bias")?.unwrap_or(true);
    Ok(ModelConfig {
        vocab_size: config.size("vocab_size")?.unwrap_or(50_432),
        intermediate_size: config.size("intermediate_size")?.unwrap_or(24_576),
        rope: Some(rope),
        activation: Some(read_activation(config, "hidden_act")?.unwrap_or(Activation::Gelu)),
        parallel_residual: config.take("use_parallel_residual")?.unwrap_or(true),
        norm_eps: config.positive("layer_norm_eps")?.unwrap_or(1e-5) as f32,
        biases: Biases { qkv: attention_bias, attention_output: attention_bias, mlp: true },
        tie_word_embeddings: config.flag("tie_word_embeddings")?,
        ..common(&NEOX, hidden, heads, layers, context)
    })
}

fn read_heads(config: &mut Fields, name: &str, default: usize, hidden: usize) -> Result<HeadConfig> {
    let count = config.size(name)?.unwrap_or(default);
    config.ensure(name, hidden.is_multiple_of(count), "a divisor of the hidden size")?;
    Ok(HeadConfig { num_heads: count, num_kv_heads: count, head_dim: hidden / count })
}

fn read_activation(config: &mut Fields, name: &str) -> Result<Option<Activation>> {
    let known = |activation: String| match &activation[..] {
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_accurate" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        _ => Err(activation),
    };
    config.take(name)?.map(known).transpose().map_err(|activation| {
        config.refuse(name, format!("{activation:?} is not supported"), "use a model with gelu, gelu_new or relu")
    })
}
