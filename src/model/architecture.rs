//! Everything about a model that is not a weight.

use super::rope::Rope;
use crate::adapter::Site;
use crate::backend::Heads;

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: String,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: Heads,
    /// One entry for each layer: how many positions its attention sees, if not all.
    pub windows: Vec<Option<usize>>,
    pub rope: Rope,
    pub norm_epsilon: f32,
    pub biases: Biases,
    pub qk_norm: bool,
    pub tied_head: bool,
    /// The longest sequence, in tokens.
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

impl Architecture {
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// A block's matrices in the order q, k, v, o, gate, up, down, each with whether it has a bias.
    pub(super) fn projections(&self, layer: usize) -> [(Site, bool); 7] {
        let Self { hidden, intermediate, heads, biases, .. } = *self;
        let (queries, keys) = (heads.queries * heads.width, heads.keys * heads.width);
        [
            ("self_attn.q_proj", queries, hidden, biases.qkv),
            ("self_attn.k_proj", keys, hidden, biases.qkv),
            ("self_attn.v_proj", keys, hidden, biases.qkv),
            ("self_attn.o_proj", hidden, queries, biases.attention_output),
            ("mlp.gate_proj", intermediate, hidden, biases.mlp),
            ("mlp.up_proj", intermediate, hidden, biases.mlp),
            ("mlp.down_proj", hidden, intermediate, biases.mlp),
        ]
        .map(|(part, outputs, inputs, bias)| {
            (
                Site {
                    name: format!("model.layers.{layer}.{part}"),
                    layer,
                    in_mlp: part.starts_with("mlp"),
                    outputs,
                    inputs,
                },
                bias,
            )
        })
    }

    /// Every matrix that can be adapted, layer by layer.
    pub fn sites(&self) -> impl Iterator<Item = Site> {
        (0..self.layers()).flat_map(|layer| self.projections(layer).map(|(site, _)| site))
    }

    pub fn parameters(&self) -> f64 {
        self.tensors().iter().map(|slot| slot.shape.iter().map(|&size| size as f64).product::<f64>()).sum()
    }

    /// Bytes of cached keys and values for one token.
    pub fn cache_bytes_per_token(&self) -> f64 {
        (2 * self.layers() * size_of::<f32>()) as f64 * (self.heads.keys * self.heads.width) as f64
    }
}
