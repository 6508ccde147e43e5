//! OLMo 2 and OLMo 3, which normalise the output of each block and not its input.

use super::hf_config::HfConfigReader;
use super::llama::{self, LLAMA, LlamaVariant, SlidingLayers};
use super::rope::read_sliding_rope_theta;
use crate::model::config::{ModelConfig, QkNorm};
use crate::model::rope::{Rope, RopeScaling};
use crate::model::weight_names::{self, LayerNormNames, WeightNames};
use crate::util::error::Result;

const NAMES: WeightNames = WeightNames {
    norms: LayerNormNames {
        before_attention: None,
        after_attention: Some("post_attention_layernorm"),
        before_mlp: None,
        after_mlp: Some("post_feedforward_layernorm"),
    },
    ..weight_names::LLAMA
};

pub const OLMO2: LlamaVariant = LlamaVariant {
    class: "Olmo2ForCausalLM",
    names: &NAMES,
    qk_norm: Some(QkNorm::AcrossHeads),
    default_norm_eps: 1e-5,
    ..LLAMA
};

const OLMO3: LlamaVariant = LlamaVariant {
    class: "Olmo3ForCausalLM",
    sliding_layers: SlidingLayers::AllButEvery(4),
    default_rope_theta: 5e5,
    ..OLMO2
};

/// In OLMo 3, any scaling of RoPE applies only to the layers with full attention.
pub fn read_olmo3(reader: &mut HfConfigReader) -> Result<ModelConfig> {
    let sliding_theta = read_sliding_rope_theta(reader)?;
    let mut config = llama::read(reader, &OLMO3)?;
    let unscaled = |rope: &Rope| Rope::new(sliding_theta.unwrap_or(rope.theta), rope.rotary_dim(), RopeScaling::None);
    config.sliding_rope = config.rope.as_ref().map(unscaled);
    Ok(config)
}
